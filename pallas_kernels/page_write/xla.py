"""The page write as one scatter."""

import jax.numpy as jnp
from jaxtyping import Array

from hybridserve.pallas_kernels.rows import PageTable, Rows, locate_tokens


def run(pages: Array, k: Array, v: Array, rows: Rows, table: PageTable) -> Array:
    num_pages, kv_heads, page_size, width = pages.shape
    tokens = locate_tokens(rows, len(k))
    index, offset = jnp.divmod(table.contexts[tokens.row] + tokens.offset, page_size)
    page = jnp.where(tokens.live, table.pages[table.owners[tokens.row], index], num_pages)
    # Scattering whole rows of a matrix leaves XLA no reason to transpose the pool.
    entry = (page[:, None] * kv_heads + jnp.arange(kv_heads)) * page_size + offset[:, None]
    entries = jnp.concatenate([k, v], axis=-1).astype(pages.dtype)
    return pages.reshape(-1, width).at[entry].set(entries, mode="drop").reshape(pages.shape)
