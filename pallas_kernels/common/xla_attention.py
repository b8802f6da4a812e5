"""Attention as XLA loops over the live rows and the pages in use.

A tile is several decode rows with a window of queries each, or one prefill row with many.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from hybridserve.pallas_kernels.common.rows import NULL_SLOT, BlockTable, Rows, split_into_chunks
from hybridserve.pallas_kernels.common.xla_support import gather, product

DECODE_TILE = 8
QUERY_TILE = 128
KEY_TILE = 128
_LONE_KEY_TILE = 512
"""For one row's decode, where a turn of the loop would otherwise cost as much as its work."""


class QueryTile(NamedTuple):
    tokens: Int[Array, "rows queries"]
    owners: Int[Array, "rows"]
    positions: Int[Array, "rows queries"]
    """-1 where there is no token."""


def by_tiles(
    compute: Callable[[QueryTile], Array],
    out: Array,
    rows: Rows,
    table: BlockTable,
    query_tile: int = QUERY_TILE,
) -> Array:
    """Fills `out` at every live token, from results that are [rows, queries, ...]."""
    num_tokens, offset = len(out), jnp.arange(rows.window)

    def fill(out: Array, token: Array, live: Array, owners: Array, positions: Array) -> Array:
        computed = compute(QueryTile(token, owners, jnp.where(live, positions, -1)))
        return out.at[jnp.where(live, token, num_tokens)].set(computed, mode="drop")

    decodes = min(DECODE_TILE, rows.max_decodes(num_tokens), max(query_tile // rows.window, 1))

    def decode_tile(index: Array, out: Array) -> Array:
        row = index * decodes + jnp.arange(decodes)[:, None]
        live = (row < rows.num_decodes) & (offset < rows.lengths[row])
        token = row * rows.window + offset
        return fill(out, token, live, table.owners[row[:, 0]], table.contexts[row] + offset)

    out = jax.lax.fori_loop(0, -(-rows.num_decodes // decodes), decode_tile, out)
    if rows.decode_only:
        return out

    size = min(query_tile, num_tokens)
    chunks = split_into_chunks(rows, jnp.full(num_tokens, NULL_SLOT), size)

    def prefill_tile(index: Array, out: Array) -> Array:
        row, token = chunks.rows[index], chunks.starts[index] + jnp.arange(size)[None]
        live = jnp.arange(size)[None] < chunks.lengths[index]
        return fill(out, token, live, table.owners[row][None], table.contexts[row] + token - rows.starts[row])

    return jax.lax.fori_loop(0, chunks.count, prefill_tile, out)


class EntryLayout(NamedTuple):
    """Where a page's entry holds its value. Its key is its first channels, as many as a query has."""

    value_start: int
    value_dim: int

    def values(self, entries: Array) -> Array:
        return entries[..., self.value_start : self.value_start + self.value_dim]


def attend(
    pages: Array,
    q: Float[Array, "T heads dim"],
    rows: Rows,
    table: BlockTable,
    entry: EntryLayout,
    scale: float,
) -> Float[Array, "T heads value_dim"]:
    out = jnp.zeros((*q.shape[:2], entry.value_dim), q.dtype)
    return by_tiles(lambda tile: _flash(pages, q[tile.tokens], table, tile, entry, scale), out, rows, table)


def _flash(
    pages: Array,
    q: Float[Array, "rows queries heads dim"],
    table: BlockTable,
    tile: QueryTile,
    entry: EntryLayout,
    scale: float,
) -> Float[Array, "rows queries heads value_dim"]:
    num_rows, queries, heads, dim = q.shape
    _, kv_heads, page_size, _ = pages.shape
    is_lone = num_rows == 1 and queries <= DECODE_TILE
    pages_per_step = max(1, (_LONE_KEY_TILE if is_lone else KEY_TILE) // page_size)
    keys_per_step = pages_per_step * page_size
    grouped = q.reshape(num_rows, queries, kv_heads, -1, dim).transpose(0, 2, 3, 1, 4)
    row_end = tile.positions.max(axis=1, keepdims=True)

    def accumulate(step: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, out = carry
        index = step * pages_per_step + jnp.arange(pages_per_step)
        ids = jnp.where(index * page_size <= row_end, table.pages[tile.owners[:, None], index], 0)
        entries = gather(pages, ids).swapaxes(1, 2).reshape(num_rows, kv_heads, keys_per_step, -1)
        position = step * keys_per_step + jnp.arange(keys_per_step)
        keys = entries[..., :dim].astype(q.dtype)
        values = jnp.where((position <= row_end)[:, None, :, None], entry.values(entries), 0).astype(q.dtype)
        scores = product("rhgqd,rhkd->rhgqk", grouped, keys) * scale
        last = tile.positions[:, None, None, :, None]
        scores = jnp.where(
            (position >= jnp.minimum(table.first, last)) & (position <= last), scores, -jnp.inf
        )
        new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        weights, rescale = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        total = total * rescale + weights.sum(axis=-1, keepdims=True)
        return new_peak, total, out * rescale + product("rhgqk,rhkd->rhgqd", weights.astype(q.dtype), values)

    column = jnp.zeros((*grouped.shape[:-1], 1), jnp.float32)
    start = column + jnp.finfo(jnp.float32).min, column, jnp.repeat(column, entry.value_dim, axis=-1)
    _, total, out = jax.lax.fori_loop(0, row_end.max() // keys_per_step + 1, accumulate, start)
    return (out / total).transpose(0, 3, 1, 2, 4).reshape(num_rows, queries, heads, -1).astype(q.dtype)
