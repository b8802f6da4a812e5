"""Flash attention as XLA loops over the live rows and the pages in use.

A tile is several decode rows with a window of queries each, or one prefill row with many.
"""

import operator

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from hybridserve.pallas_kernels.rows import NULL_SLOT, PageTable, Rows, split_into_chunks
from hybridserve.pallas_kernels.xla_support import product

DECODE_TILE = 8
QUERY_TILE = 128
KEY_TILE = 128


def run(pages: Array, q: Array, rows: Rows, table: PageTable) -> Array:
    num_tokens, offset = len(q), jnp.arange(rows.window)

    def decode_tile(index: Array, out: Array) -> Array:
        size = min(DECODE_TILE, rows.max_decodes(num_tokens))
        row = index * size + jnp.arange(size)[:, None]
        token = row * rows.window + offset
        live = (row < rows.num_decodes) & (offset < rows.lengths[row])
        last_visible = jnp.where(live, table.contexts[row] + offset, -1)
        tile = _attend(pages, q[token], table, table.owners[row[:, 0]], last_visible)
        return out.at[jnp.where(live, token, num_tokens)].set(tile, mode="drop")

    out = jax.lax.fori_loop(0, -(-rows.num_decodes // DECODE_TILE), decode_tile, jnp.zeros_like(q))
    if rows.decode_only:
        return out

    size = min(QUERY_TILE, num_tokens)
    chunks = split_into_chunks(rows, jnp.full(num_tokens, NULL_SLOT), size)

    def prefill_tile(index: Array, out: Array) -> Array:
        row, token = chunks.rows[index], chunks.starts[index] + jnp.arange(size)
        live = jnp.arange(size) < chunks.lengths[index]
        last_visible = jnp.where(live, table.contexts[row] + token - rows.starts[row], -1)[None]
        tile = _attend(pages, q[token][None], table, table.owners[row][None], last_visible)
        return out.at[jnp.where(live, token, num_tokens)].set(tile[0], mode="drop")

    return jax.lax.fori_loop(0, chunks.count, prefill_tile, out)


def _attend(
    pages: Array,
    q: Float[Array, "rows queries heads dim"],
    table: PageTable,
    owners: Int[Array, "rows"],
    last_visible: Int[Array, "rows queries"],
) -> Float[Array, "rows queries heads dim"]:
    num_rows, queries, _, dim = q.shape
    _, kv_heads, page_size, _ = pages.shape
    pages_per_tile = max(1, KEY_TILE // page_size)
    keys_per_tile = pages_per_tile * page_size
    grouped = q.reshape(num_rows, queries, kv_heads, -1, dim).transpose(0, 2, 3, 1, 4)
    row_end = last_visible.max(axis=1, keepdims=True)

    def accumulate(tile: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, out = carry
        index = tile * pages_per_tile + jnp.arange(pages_per_tile)
        ids = jnp.where(index * page_size <= row_end, table.pages[owners[:, None], index], 0)
        entries = _gather(pages, ids).swapaxes(1, 2).reshape(num_rows, kv_heads, keys_per_tile, 2 * dim)
        position = tile * keys_per_tile + jnp.arange(keys_per_tile)
        keys = entries[..., :dim].astype(q.dtype)
        values = jnp.where((position <= row_end)[:, None, :, None], entries[..., dim:], 0).astype(q.dtype)
        scores = product("rhgqd,rhkd->rhgqk", grouped, keys) * dim**-0.5
        last = last_visible[:, None, None, :, None]
        scores = jnp.where(
            (position >= jnp.minimum(table.first, last)) & (position <= last), scores, -jnp.inf
        )
        new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        weights, rescale = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        total = total * rescale + weights.sum(axis=-1, keepdims=True)
        return new_peak, total, out * rescale + product("rhgqk,rhkd->rhgqd", weights.astype(q.dtype), values)

    column = jnp.zeros((*grouped.shape[:-1], 1), jnp.float32)
    start = column + jnp.finfo(jnp.float32).min, column, jnp.zeros(grouped.shape, jnp.float32)
    _, total, out = jax.lax.fori_loop(0, row_end.max() // keys_per_tile + 1, accumulate, start)
    return (out / total).transpose(0, 3, 1, 2, 4).reshape(q.shape).astype(q.dtype)


def _gather(pages: Array, ids: Array) -> Array:
    if pages.dtype.itemsize == 1:  # on a CPU, XLA would widen a whole pool of FP8 to gather from it
        return jax.lax.platform_dependent(pages, ids, cpu=_gather_bytes, default=operator.getitem)
    return pages[ids]


def _gather_bytes(pages: Array, ids: Array) -> Array:
    pages, ids = jax.lax.optimization_barrier((pages, ids))  # or the view leaves the loop, as a copy
    return pages.view(jnp.uint8)[ids].view(pages.dtype)
