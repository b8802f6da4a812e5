"""The page write on a TPU.

Neighbouring positions of a page share words in HBM, so no copy can write just one. Instead, each
group of positions that gains tokens streams through a ring of buffers: read unless it is wholly
replaced, merged with the new entries, and written back.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Int

from hybridserve.pallas_kernels.common import mosaic_tpu, tpu_segments
from hybridserve.pallas_kernels.common.mosaic_tpu import PACKED_SUBLANES, iota, quotient, remainder
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.common.qkv import QkNorms, Qkv, Rotation
from hybridserve.pallas_kernels.common.rows import BlockTable, Rows, locate_tokens
from hybridserve.pallas_kernels.common.shapes import AttentionShape
from hybridserve.pallas_kernels.common.tpu_ring import Copy, Ring, Transfer
from hybridserve.pallas_kernels.page_write import Entries, Written, prepare

_TILE_ELEMENTS = 1 << 20
_BUFFERS = 32


class _WritePlan(NamedTuple):
    """The new tokens, cut into segments that each fall in one tile and one group of positions."""

    tile_bounds: Int[Array, "tiles+1"]
    """Tile `t` holds segments `tile_bounds[t]` up to `tile_bounds[t + 1]`."""
    starts: Int[Array, "segments"]
    lengths: Int[Array, "segments"]
    targets: Int[Array, "segments"]
    """Where each one's first token goes: its page times the page size, plus its entry in the page."""


def unsupported(shape: AttentionShape, device: jax.Device) -> str | None:
    return mosaic_tpu.unsupported_pages(shape, device)


def run(
    pages: Array,
    qkv: Qkv,
    norms: QkNorms | None,
    rotation: Rotation | None,
    rows: Rows,
    table: BlockTable,
    *,
    interpret: bool,
) -> Written:
    entries, queries = prepare(pages, qkv, norms, rotation)
    return _write(pages, entries, rows, table, interpret), queries


def _write(pages: Array, entries: Entries, rows: Rows, table: BlockTable, interpret: bool) -> Array:
    _, kv_heads, page_size, width = pages.shape
    group = min(page_size, PACKED_SUBLANES)
    tile = max(
        2 * _alignment(pages), mosaic_tpu.token_tile(len(entries), _TILE_ELEMENTS // (kv_heads * width))
    )
    plan = _plan(rows, table, len(entries), tile, page_size, group)
    live_tiles = jnp.sum(plan.tile_bounds < plan.tile_bounds[-1], dtype=jnp.int32)
    by_tile = pl.BlockSpec((kv_heads, tile, width), lambda index, _: (0, index, 0))
    (pages,) = mosaic_tpu.launch(
        _kernel,
        name="page_write",
        plan=plan,
        grid=(jnp.maximum(live_tiles, 1),),
        pool=pages,
        inputs=[(mosaic_tpu.pad_axis(entries.swapaxes(0, 1), 1, tile), by_tile)],
        scratch=[
            pltpu.VMEM((_BUFFERS, kv_heads, group, width), pages.dtype),
            pltpu.SemaphoreType.DMA((_BUFFERS,)),
        ],
        interpret=interpret,
    )
    return pages


def _plan(
    rows: Rows, table: BlockTable, num_tokens: int, tile: int, page_size: int, group: int
) -> _WritePlan:
    tiles = pl.cdiv(num_tokens, tile)
    tokens = locate_tokens(rows, num_tokens)
    positions = table.contexts[tokens.row] + tokens.offset
    opens = (tokens.offset == 0) | (positions % group == 0) | (jnp.arange(num_tokens) % tile == 0)
    capacity = min(num_tokens, num_tokens // group + 2 * len(rows.starts) + tiles)
    _, starts, lengths = tpu_segments.split(tokens.live, opens, capacity)
    index, entry = jnp.divmod(positions[starts], page_size)
    page = table.pages[table.owners[tokens.row[starts]], index]
    precedes_tile = (lengths > 0) & (starts < jnp.arange(tiles + 1)[:, None] * tile)
    return _WritePlan(
        jnp.sum(precedes_tile, axis=1, dtype=jnp.int32), starts, lengths, page * page_size + entry
    )


def _kernel(plan: _WritePlan, entries: Ref, pages: Ref, groups: Ref, semaphores: Ref) -> None:
    """The ring drains after each tile, because the next may write the rest of its last group."""
    tile, page_size, group = entries.shape[1], pages.shape[2], groups.shape[2]
    first = plan.tile_bounds[pl.program_id(0)]

    def in_pool(item: Array) -> Ref:
        target = plan.targets[first + item]
        entry = pl.multiple_of(quotient(remainder(target, page_size), group) * group, group)
        return pages.at[quotient(target, page_size), :, pl.ds(entry, group)]

    def load(item: Array, buffer: Array) -> list[Transfer]:
        return [Copy(in_pool(item), groups.at[buffer], wanted=plan.lengths[first + item] < group)]

    def store(item: Array, buffer: Array) -> list[Transfer]:
        return [Copy(groups.at[buffer], in_pool(item))]

    def merge(item: Array, buffer: Array) -> None:
        start = remainder(plan.starts[first + item], tile)
        offset = remainder(plan.targets[first + item], group)
        new = _read_shifted(entries, start, offset)[:, :group]
        entry = iota(new.shape, 1)
        is_new = (entry >= offset) & (entry < offset + plan.lengths[first + item])
        groups[buffer] = jnp.where(is_new, new.astype(groups.dtype), groups[buffer])

    Ring(plan.tile_bounds[pl.program_id(0) + 1] - first, load, store, semaphores).stream(merge)


def _read_shifted(entries: Ref, start: Array, offset: Array) -> Array:
    """A window of entries, rotated so that token `start` is in row `offset`. Only 32-bit rows rotate."""
    alignment = _alignment(entries)
    size = 2 * alignment  # an aligned run of this many tokens holds any segment
    aligned = jnp.minimum(quotient(start, alignment) * alignment, entries.shape[1] - size)
    window = entries[:, pl.ds(pl.multiple_of(aligned, alignment), size)].astype(jnp.float32)
    return pltpu.roll(window, remainder(offset + size - (start - aligned), size), 1)


def _alignment(entries: Ref) -> int:
    """A load starts at a whole register, which holds twice the rows in FP8."""
    return PACKED_SUBLANES * (2 if entries.dtype.itemsize == 1 else 1)
