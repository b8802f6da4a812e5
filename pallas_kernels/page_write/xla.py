"""The page write as one scatter."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from hybridserve.pallas_kernels.common.qkv import QkNorms, Qkv, Rotation
from hybridserve.pallas_kernels.common.rows import BlockTable, Rows, locate_tokens
from hybridserve.pallas_kernels.common.xla_support import overwrite
from hybridserve.pallas_kernels.page_write import Written, prepare


def run(
    pages: Array, qkv: Qkv, norms: QkNorms | None, rotation: Rotation | None, rows: Rows, table: BlockTable
) -> Written:
    entries, queries = prepare(pages, qkv, norms, rotation)
    num_pages, _, page_size, _ = pages.shape
    tokens = locate_tokens(rows, len(entries))
    index, offset = jnp.divmod(table.contexts[tokens.row] + tokens.offset, page_size)
    page = jnp.where(tokens.live, table.pages[table.owners[tokens.row], index], num_pages)
    args = pages, page, offset, entries
    if pages.dtype.itemsize == 1:  # on a CPU, XLA would widen a whole pool of FP8 to scatter into it
        return jax.lax.platform_dependent(*args, cpu=_write_in_turn, default=_scatter), queries
    return _scatter(*args), queries


def _scatter(pages: Array, page: Array, offset: Array, entries: Array) -> Array:
    # Indexing every leading axis leaves XLA no reason to transpose the pool.
    return pages.at[page[:, None], jnp.arange(pages.shape[1]), offset[:, None]].set(entries, mode="drop")


def _write_in_turn(pages: Array, page: Array, offset: Array, entries: Array) -> Array:
    live = page < len(pages)
    (tokens,) = jnp.nonzero(live, size=len(live))

    def write(index: Array, pages: Array) -> Array:
        token = tokens[index]
        return overwrite(pages, entries[token][None, :, None], (page[token], 0, offset[token], 0))

    return jax.lax.fori_loop(0, live.sum(), write, pages)
