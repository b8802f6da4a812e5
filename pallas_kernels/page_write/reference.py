"""The page write, one token at a time."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from hybridserve.pallas_kernels.common.rows import BlockTable, Rows, locate_tokens
from hybridserve.pallas_kernels.page_write import entries_for


def run(pages: Array, k: Array, v: Array, rows: Rows, table: BlockTable) -> Array:
    tokens = locate_tokens(rows, len(k))
    entries = entries_for(pages, k, v)

    def write(token: Array, pages: Array) -> Array:
        row = tokens.row[token]
        index, offset = jnp.divmod(table.contexts[row] + tokens.offset[token], pages.shape[2])
        page = jnp.where(tokens.live[token], table.pages[table.owners[row], index], len(pages))
        return pages.at[page, :, offset].set(entries[token], mode="drop")

    return jax.lax.fori_loop(0, len(k), write, pages)
