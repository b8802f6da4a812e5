"""Ragged paged attention on a TPU: an online softmax on the MXU, over blocks of streamed pages.

A grid step serves one segment of a tile of queries. The tile's rows are its tokens for each head of a
group, so a group reads its keys once. One kernel runs twice: over the decode rows with tiles of one
window, and over the prefill rows with tiles large enough to keep the MXU busy.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Bool, Float, Int

from hybridserve.pallas_kernels.common import mosaic_tpu, tpu_segments
from hybridserve.pallas_kernels.common.mosaic_tpu import (
    IN_HBM,
    LANES,
    SUBLANES,
    iota,
    matmul,
    pad_axis,
    quotient,
    remainder,
    repeat,
)
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.common.qkv import Qkv, Queries
from hybridserve.pallas_kernels.common.rows import BlockTable, Rows, locate_tokens
from hybridserve.pallas_kernels.common.shapes import AttentionShape
from hybridserve.pallas_kernels.common.xla_attention import EntryLayout
from hybridserve.pallas_kernels.common.xla_support import with_decodes
from hybridserve.pallas_kernels.paged_attention import tpu_pages

_MOST_TILE_TOKENS = 512
_BLOCK_BYTES = 2 << 20
TILES = {"block_keys": (512, 256, 1024), "tile_rows": (1024, 512)}
"""Rows are queries per KV head. From about 1,024, a v6e computes for longer than it waits for pages."""
_TILE_BYTES = 2 << 20
_SCORES_AT_ONCE = 1 << 18
"""The compiler unrolls whole arrays, so past this many scores the KV heads take turns in a loop."""


class _Plan(NamedTuple):
    starts: Int[Array, "segments"]
    lengths: Int[Array, "segments"]
    owners: Int[Array, "segments"]
    horizons: Int[Array, "segments"]
    """How many positions each segment's last token sees."""
    blocks_before: Int[Array, "segments"]


class _Softmax(NamedTuple):
    """For each query so far: its highest score, and its sums of weights and of weighted values."""

    peak: Ref
    """The same in every lane."""
    weight: Ref
    """A partial sum in every lane, since sums across lanes are slow and can wait for the end."""
    total: Ref


def unsupported(shape: AttentionShape, device: jax.Device) -> str | None:
    return mosaic_tpu.unsupported_pages(shape, device) or mosaic_tpu.unsupported(device, shape.dtype)


def run(
    pages: Array,
    queries: Queries,
    gates: Qkv,
    rows: Rows,
    table: BlockTable,
    *,
    interpret: bool,
    **tiles: int,
) -> Array:
    q, dim = queries.by_token(), gates.head_dim
    entry = EntryLayout(dim, dim)
    return gates.gate(
        attend(pages, q, rows, table, entry, dim**-0.5, name="paged_attention", interpret=interpret, **tiles)
    )


def attend(
    pages: Array,
    q: Float[Array, "T heads dim"],
    rows: Rows,
    table: BlockTable,
    entry: EntryLayout,
    scale: float,
    *,
    name: str,
    interpret: bool,
    block_keys: int = TILES["block_keys"][0],
    tile_rows: int = TILES["tile_rows"][0],
) -> Float[Array, "T heads value_dim"]:
    num_tokens, heads, head_dim = q.shape
    # A table whose width is already a multiple of the window is not copied.
    table = dataclasses.replace(table, pages=pad_axis(table.pages, 1, tpu_pages.TABLE_WINDOW))
    launch = functools.partial(
        _launch,
        pages,
        rows=rows,
        table=table,
        entry=entry,
        scale=scale,
        name=name,
        block_keys=block_keys,
        interpret=interpret,
    )
    decoded = launch(q[: rows.max_decodes(num_tokens) * rows.window], decodes=True, tile=rows.window)
    if rows.decode_only:
        return jnp.pad(decoded, ((0, num_tokens - len(decoded)), (0, 0), (0, 0)))
    token_bytes = heads * mosaic_tpu.round_up(head_dim, LANES) * q.dtype.itemsize
    limit = min(tile_rows * pages.shape[1] // heads, _TILE_BYTES // token_bytes, _MOST_TILE_TOKENS)
    out = launch(q, decodes=False, tile=mosaic_tpu.token_tile(num_tokens, limit))
    return with_decodes(out, decoded, rows.num_decodes * rows.window)


def _launch(
    pages: Array,
    q: Array,
    *,
    rows: Rows,
    table: BlockTable,
    entry: EntryLayout,
    scale: float,
    name: str,
    decodes: bool,
    tile: int,
    block_keys: int,
    interpret: bool,
) -> Array:
    (num_tokens, heads, head_dim), (_, kv_heads, page_size, width) = q.shape, pages.shape
    entry_bytes = kv_heads * width * pages.dtype.itemsize
    block_size = mosaic_tpu.token_tile(block_keys, _BLOCK_BYTES // entry_bytes)
    block_size = max(block_size, page_size, LANES)
    serves = (jnp.arange(len(rows.starts)) < rows.num_decodes) == decodes
    plan, steps = _plan(rows, table, serves, num_tokens, tile, block_size)
    # Entries are only ever sliced at whole registers. Where a key or a value ends inside one, zeros in
    # the query cancel the rest, and the output's extra channels are dropped.
    key_width = min(mosaic_tpu.round_up(head_dim, LANES), width)
    queries = pad_axis(_to_tiles(q, kv_heads, tile), -1, key_width)
    skipped = entry.value_start % LANES
    value_start = entry.value_start - skipped
    value_lanes = EntryLayout(
        value_start, min(mosaic_tpu.round_up(skipped + entry.value_dim, LANES), width - value_start)
    )
    out_shape = *queries.shape[:3], value_lanes.value_dim

    def by_tile(shape: tuple[int, ...]) -> pl.BlockSpec:
        return pl.BlockSpec(
            (None, *shape[1:]), lambda segment, plan: (quotient(plan.starts[segment], tile), 0, 0, 0)
        )

    per_query = pltpu.VMEM((*queries.shape[1:3], LANES), jnp.float32)
    (out,) = mosaic_tpu.launch(
        functools.partial(
            _kernel,
            tile=tile,
            shares_tiles=not decodes,
            first=table.first,
            value_lanes=value_lanes,
            scale=scale,
        ),
        name=f"{name}_decode" if decodes else f"{name}_prefill",
        plan=plan,
        grid=(steps,),
        inputs=[(queries, by_tile(queries.shape)), (table.pages, IN_HBM), (pages, mosaic_tpu.PINNED_IN_HBM)],
        outputs=[(jax.ShapeDtypeStruct(out_shape, q.dtype), by_tile(out_shape))],
        scratch=[
            _Softmax(per_query, per_query, pltpu.VMEM(out_shape[1:], jnp.float32)),
            *tpu_pages.scratch(pages, block_size),
        ],
        check_bounds=False,  # with small pages, checking each copy would hold up the next
        interpret=interpret,
    )
    return _from_tiles(out[..., skipped : skipped + entry.value_dim], heads, tile)[:num_tokens]


def _to_tiles(q: Array, kv_heads: int, tile: int) -> Float[Array, "tiles kv_heads rows head_dim"]:
    _, heads, head_dim = q.shape
    tiles = pad_axis(q, 0, tile).reshape(-1, tile, heads, head_dim).swapaxes(1, 2)
    return pad_axis(tiles.reshape(len(tiles), kv_heads, -1, head_dim), 2, SUBLANES)


def _from_tiles(tiles: Array, heads: int, tile: int) -> Float[Array, "T heads head_dim"]:
    _, kv_heads, _, head_dim = tiles.shape
    tiles = tiles[:, :, : heads // kv_heads * tile].reshape(-1, heads, tile, head_dim)
    return tiles.swapaxes(1, 2).reshape(-1, heads, head_dim)


def _plan(
    rows: Rows, table: BlockTable, serves: Bool[Array, "R"], num_tokens: int, tile: int, block_size: int
) -> tuple[_Plan, Array]:
    tokens = locate_tokens(rows, num_tokens)
    opens = (tokens.offset == 0) | (jnp.arange(num_tokens) % tile == 0)
    capacity = min(num_tokens, len(serves) + num_tokens // tile) + tpu_pages.LOOKAHEAD
    segments = tpu_segments.split(tokens.live & serves[tokens.row], opens, capacity)
    _, starts, lengths = segments
    row = tokens.row[starts]
    horizons = jnp.where(lengths > 0, table.contexts[row] + tokens.offset[starts] + lengths, 0)
    blocks = quotient(horizons + block_size - 1, block_size)
    plan = _Plan(starts, lengths, table.owners[row], horizons, jnp.cumsum(blocks) - blocks)
    return plan, segments.grid_steps


def _kernel(
    plan: _Plan,
    q: Ref,
    table: Ref,
    pages: Ref,
    out: Ref,
    softmax: _Softmax,
    *scratch: Ref,
    tile: int,
    shares_tiles: bool,
    first: int,
    value_lanes: EntryLayout,
    scale: float,
) -> None:
    stream = tpu_pages.PageStream(plan.owners, plan.horizons, table, pages, *scratch)
    kv_heads, num_queries, _ = q.shape
    at_once = mosaic_tpu.largest_divisor(kv_heads, _SCORES_AT_ONCE // (num_queries * stream.block_size))
    segment = pl.program_id(0)
    horizon, blocks_before = plan.horizons[segment], plan.blocks_before[segment]
    start = remainder(plan.starts[segment], tile) if shares_tiles else 0
    stop = 1 if tile == 1 else start + plan.lengths[segment]

    def for_heads(step: Callable[[Any], None]) -> None:
        if at_once == kv_heads:
            return step(slice(None))
        return repeat(0, kv_heads // at_once, lambda index: step(pl.ds(index * at_once, at_once)))

    def token(width: int) -> Array:
        return _token_of(iota((1, num_queries, width), 1), tile)

    def reset(heads: Any) -> None:
        for ref, value in zip(softmax, (-jnp.inf, 0, 0), strict=True):
            ref[heads] = jnp.full((at_once, *ref.shape[1:]), value, jnp.float32)

    def attend_block(index: Array) -> None:
        block = tpu_pages.PageBlock(segment, index * stream.block_size, horizon)
        buffer = remainder(blocks_before + index, 2)
        stream.receive(block, buffer)

        def attend_heads(heads: Any) -> None:
            last_seen = token(LANES) + (horizon - stop - block.position)
            first_seen = jnp.minimum(first - block.position, last_seen) if first else None
            operands = q[heads], stream.buffers[buffer, :, heads]
            _accumulate(softmax, heads, *operands, first_seen, last_seen, value_lanes, scale)

        for_heads(attend_heads)

    def finish(heads: Any) -> None:
        weight = jnp.sum(softmax.weight[heads], axis=-1, keepdims=True)
        result = (softmax.total[heads] * (1 / weight)).astype(out.dtype)
        # Tokens from `stop` on are padding, or a later segment will write them again.
        out[heads] = jnp.where(token(out.shape[2]) < start, out[heads], result) if shares_tiles else result

    pl.when(segment == 0)(lambda: stream.open(tpu_pages.PageBlock(segment, jnp.int32(0), horizon)))
    for_heads(reset)
    repeat(0, quotient(horizon + stream.block_size - 1, stream.block_size), attend_block)
    for_heads(finish)


def _token_of(query: Array, tile: int) -> Array:
    """`query % tile`, without the division that a vector unit lacks. Exact while `query * tile < 2**20`."""
    if tile.bit_count() == 1:
        return query & (tile - 1)
    return query - tile * (query * pl.cdiv(1 << 20, tile) >> 20)


def _accumulate(
    softmax: _Softmax,
    heads: Any,
    q: Float[Array, "heads queries key_width"],
    pages: Float[Array, "pages heads page_size width"],
    first_seen: Int[Array, "1 queries lanes"] | None,
    last_seen: Int[Array, "1 queries lanes"],
    value_lanes: EntryLayout,
    scale: float,
) -> None:
    key_width, width = q.shape[-1], pages.shape[-1]
    entries = jnp.stack([pages[:, head].reshape(-1, width) for head in range(len(q))])
    block_size = entries.shape[1]
    scores = matmul("hqd,hkd->hqk", q, entries[..., :key_width], q.dtype)
    entry = iota((1, *scores.shape[1:]), 2)
    is_seen = entry <= _widen(last_seen, block_size)
    if first_seen is not None:
        is_seen &= entry >= _widen(first_seen, block_size)
    scores = jnp.where(is_seen, scores, -jnp.inf)
    old_peak = softmax.peak[heads]
    peak = jnp.maximum(old_peak, jnp.max(scores, axis=-1, keepdims=True))
    scale *= math.log2(math.e)
    weights = jnp.exp2((scores - _widen(peak, block_size)) * scale)
    kept = jnp.exp2((old_peak - peak) * scale)
    added = matmul("hqk,hkd->hqd", weights, value_lanes.values(entries), q.dtype)
    softmax.peak[heads] = peak
    weights_by_lane = sum(jnp.split(weights, block_size // LANES, axis=-1))
    softmax.weight[heads] = kept * softmax.weight[heads] + weights_by_lane
    softmax.total[heads] = _widen(kept, value_lanes.value_dim) * softmax.total[heads] + added


def _widen(same_in_every_lane: Array, width: int) -> Array:
    """A broadcast that moves no data."""
    return jnp.concatenate([same_in_every_lane] * pl.cdiv(width, LANES), axis=-1)[..., :width]
