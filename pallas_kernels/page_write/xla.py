"""The page write as one scatter."""

import jax.numpy as jnp
from jaxtyping import Array

from hybridserve.pallas_kernels.rows import PageTable, Rows, locate_tokens


def run(pages: Array, k: Array, v: Array, rows: Rows, table: PageTable) -> Array:
    num_pages, kv_heads, page_size, _ = pages.shape
    tokens = locate_tokens(rows, len(k))
    index, offset = jnp.divmod(table.contexts[tokens.row] + tokens.offset, page_size)
    page = jnp.where(tokens.live, table.pages[table.owners[tokens.row], index], num_pages)
    entries = jnp.concatenate([k, v], axis=-1).astype(pages.dtype)
    # Indexing every leading axis leaves XLA no reason to transpose the pool.
    return pages.at[page[:, None], jnp.arange(kv_heads), offset[:, None]].set(entries, mode="drop")
