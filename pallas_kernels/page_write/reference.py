"""The page write, one token at a time."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from hybridserve.pallas_kernels.common.qkv import QkNorms, Qkv, Rotation
from hybridserve.pallas_kernels.common.rows import BlockTable, Rows, locate_tokens
from hybridserve.pallas_kernels.page_write import Written, prepare


def run(
    pages: Array, qkv: Qkv, norms: QkNorms | None, rotation: Rotation | None, rows: Rows, table: BlockTable
) -> Written:
    entries, queries = prepare(pages, qkv, norms, rotation)
    tokens = locate_tokens(rows, len(entries))

    def write(token: Array, pages: Array) -> Array:
        row = tokens.row[token]
        index, offset = jnp.divmod(table.contexts[row] + tokens.offset[token], pages.shape[2])
        page = jnp.where(tokens.live[token], table.pages[table.owners[row], index], len(pages))
        return pages.at[page, :, offset].set(entries[token], mode="drop")

    return jax.lax.fori_loop(0, len(entries), write, pages), queries
