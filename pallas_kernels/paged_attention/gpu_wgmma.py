"""Flash attention over pages, for Hopper: a persistent block on each core works through planned pieces.

One warpgroup copies pages with TMA into a ring of buffers, and runs ahead into the next piece. The others
consume the buffers with `wgmma`, in the way that the op's `Method` gives.

Pages of another type than the queries, such as FP8, arrive in a second ring. The copying warpgroup converts
each buffer into the first ring just before it is reused, so the others do the same work for any type.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from hybridserve.pallas_kernels.common.mosaic_gpu import interpret_params, load, store
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.common.rows import BlockTable
from hybridserve.pallas_kernels.paged_attention.gpu_plan import (
    LINE_ALIGNMENT,
    Results,
    Tile,
    Tiling,
    WorkPieces,
    WorkPlan,
    for_each_piece,
)
from hybridserve.pallas_kernels.paged_attention.gpu_softmax import strip_layout

WARPGROUP_LINES = 64
_BUFFER_BYTES = 224 * 1024
"""A block's 227 KiB of shared memory, less room for barriers and alignment."""
_MAX_SLOTS = 12
_CONVERTED_SLOTS = 2
"""One buffer is converted while the other is multiplied. The other ring hides the latency."""
_CONVERTED_AT_ONCE = 4096
"""Numbers. Beside two consumers, the producer has few registers."""
TILE_WIDTH = 64
"""Tiled shared memory can be sliced at multiples of this many channels."""


@dataclasses.dataclass(frozen=True)
class Method:
    """How an op's consumers attend to its entries."""

    name: str
    attend_piece: "Visit"
    value_dim: int
    parts: int
    """The buffers that a step fills, from successive runs of each entry's channels as wide as a query."""
    keys: int
    """Per step."""
    max_lines: int
    sharers: int = 1
    """The consumers that work on the same 64 lines."""
    scratch: tuple[Any, ...] = ()
    scratch_bytes: int = 0


@dataclasses.dataclass(frozen=True)
class Config:
    method: Method
    tiling: Tiling
    kv_heads: int
    head_dim: int
    page_size: int
    first_position: int
    blocks: int
    slots: int
    raw_slots: int
    """Buffers in the pool's type, or 0 if that is the queries' type."""
    interpret: bool

    @property
    def bands(self) -> int:
        """A tile's runs of 64 lines."""
        return pl.cdiv(self.tiling.lines, WARPGROUP_LINES)

    @property
    def consumers(self) -> int:
        return self.bands * self.method.sharers

    @property
    def lines_per_band(self) -> int:
        return min(self.tiling.lines, WARPGROUP_LINES)

    @property
    def keys_per_copy(self) -> int:
        return min(self.page_size, self.tiling.keys)

    @property
    def short_steps(self) -> bool:
        """Of entries too wide for TMA to copy untiled. They are converted a run of channels at a time."""
        return self.tiling.keys < WARPGROUP_LINES


class Refs(NamedTuple):
    total: Ref
    pieces: WorkPieces
    table: Ref
    pool: Ref
    queries: Ref
    out: Ref
    log_weights: Ref
    tile: Ref
    """Each band's queries, and then its output."""
    ring: Ref
    tile_loaded: Ref
    slot_filled: Ref
    slot_freed: Ref
    consumers_met: Ref
    scratch: tuple[Ref, ...]
    """The method's own."""
    raw_ring: Ref = None
    raw_filled: Ref = None


type Visit = Callable[[Config, Refs, Array, Array, Array], Array]
"""Takes a piece's index, a KV head and the *turn*: how many buffers have passed through the ring.

It returns the turn after that piece.
"""


@dataclasses.dataclass(frozen=True)
class WgmmaKernel:
    method: Method

    def tile(self, lines: int) -> Tile:
        """If one band cannot hold the lines, it is as tall as can be."""
        lines = self.method.max_lines if lines > WARPGROUP_LINES else lines + -lines % LINE_ALIGNMENT
        return Tile(lines, self.method.keys, blocks_per_core=1)

    def launch(
        self,
        pages: Array,
        queries: Float[Array, "kv_heads lines head_dim"],
        table: BlockTable,
        plan: WorkPlan,
        tiling: Tiling,
        *,
        blocks: int,
        interpret: bool,
    ) -> Results:
        method = self.method
        _, kv_heads, page_size, width = pages.shape
        head_dim = queries.shape[-1]
        results = len(plan.pieces.result)
        padded_tile = pl.cdiv(tiling.lines, WARPGROUP_LINES) * WARPGROUP_LINES
        converts = pages.dtype != queries.dtype
        other_lines = padded_tile + converts * _CONVERTED_SLOTS * tiling.keys
        room = (_BUFFER_BYTES - method.scratch_bytes) // head_dim - other_lines * queries.dtype.itemsize
        # The interpreter has no latency to hide and pays for each barrier, and a short ring wraps sooner.
        arriving = 3 if interpret else min(room // (tiling.keys * pages.dtype.itemsize), _MAX_SLOTS)
        slots, raw_slots = (_CONVERTED_SLOTS, arriving) if converts else (arriving, 0)
        config = Config(
            method, tiling, kv_heads, head_dim, page_size, table.first, blocks, slots, raw_slots, interpret
        )

        def body(total_ref: Ref, pieces_ref: Ref, *refs: Ref) -> None:
            fields = WorkPieces._make(pieces_ref.at[field] for field in range(len(WorkPieces._fields)))
            _run_block(config, Refs(total_ref, fields, *refs))

        body.__name__ = method.name  # what a profile shows
        return plgpu.kernel(
            body,
            out_type=(
                jax.ShapeDtypeStruct((kv_heads, results, tiling.lines, method.value_dim), queries.dtype),
                jax.ShapeDtypeStruct((kv_heads, results, padded_tile), jnp.float32),
            ),
            scratch_types=_scratch(config, queries.dtype, pages.dtype),
            grid=(config.blocks,),
            grid_names=("block",),
            num_threads=config.consumers + 1,
            thread_name="warpgroup",
            compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
            interpret=interpret_params(interpret),
        )(plan.total, jnp.stack(plan.pieces), table.pages, pages.reshape(-1, width), queries)


def swizzled(shape: tuple[int, ...], dtype: jnp.dtype, channels: int) -> Any:
    """Shared memory as `wgmma` reads it, in tiles whose width divides `channels`."""
    swizzle = math.gcd(channels * dtype.itemsize, 128)
    transforms = (
        plgpu.TilingTransform((8, swizzle // dtype.itemsize)),  # type: ignore[abstract]
        plgpu.SwizzleTransform(swizzle),  # type: ignore[abstract]
    )
    return plgpu.SMEM(shape, dtype, transforms=transforms if swizzle >= 32 else ())


def _scratch(config: Config, dtype: jnp.dtype, pool_dtype: jnp.dtype) -> tuple[Any, ...]:
    # `wgmma` sums over whole tiles' widths, of channels in one product and of keys in the other.
    channels = math.gcd(config.head_dim, config.tiling.keys)
    buffers = functools.partial(swizzled, dtype=dtype, channels=channels)
    copies = config.tiling.keys // config.keys_per_copy
    scratch = (
        buffers((config.bands, WARPGROUP_LINES, config.head_dim)),
        buffers((config.slots, config.tiling.keys, config.head_dim)),
        plgpu.Barrier(num_barriers=config.bands),
        plgpu.Barrier(num_barriers=config.slots, num_arrivals=1 if config.raw_slots else copies),
        plgpu.Barrier(num_barriers=config.slots, num_arrivals=config.consumers),
        plgpu.Barrier(num_arrivals=config.consumers),
        config.method.scratch,
    )
    if not config.raw_slots:
        return scratch
    shape = config.raw_slots, config.tiling.keys, config.head_dim
    raw_ring = (
        swizzled(shape, pool_dtype, TILE_WIDTH) if config.short_steps else plgpu.SMEM(shape, pool_dtype)
    )
    return *scratch, raw_ring, plgpu.Barrier(num_barriers=config.raw_slots, num_arrivals=copies)


def _run_block(config: Config, refs: Refs) -> None:
    is_producer = lax.axis_index("warpgroup") == config.consumers
    # Two warpgroups get all the registers they can address. Three must share them unevenly.
    short_of_registers = config.consumers > 1

    def produce() -> None:
        if short_of_registers:
            plgpu.set_max_registers(40, action="decrease")
        turn = _for_each_piece(config, refs, _fetch_piece)
        if config.raw_slots:
            pl.loop(jnp.maximum(turn - config.raw_slots, 0), turn)(functools.partial(_convert, config, refs))

        @pl.loop(0, jnp.minimum(turn, config.slots))
        def drain(slot: Array) -> None:  # Pallas wants a thread that waits on a barrier to see every phase
            plgpu.barrier_wait(refs.slot_freed.at[slot])

    def consume() -> None:
        if short_of_registers:
            plgpu.set_max_registers(232, action="increase")
        _for_each_piece(config, refs, config.method.attend_piece)
        plgpu.wait_smem_to_gmem(0)

    lax.cond(is_producer, produce, consume)


def _for_each_piece(config: Config, refs: Refs, visit: Visit) -> Array:
    visit_here = functools.partial(visit, config, refs)
    return for_each_piece(refs.total, config.kv_heads, config.blocks, visit_here, jnp.int32(0))


def _fetch_piece(config: Config, refs: Refs, index: Array, head: Array, turn: Array) -> Array:
    owner, row_end = refs.pieces.owner[index], refs.pieces.row_end[index]
    size = config.keys_per_copy
    last_copy = lax.div(row_end - 1, size) * size

    def pool_offset(position: Array) -> Array:
        # A barrier expects a fixed number of copies, so those past the row's end repeat its last.
        position = jnp.minimum(position, last_copy)
        page = refs.table[owner, lax.div(position, config.page_size)]
        offset = (page * config.kv_heads + head) * config.page_size + lax.rem(position, config.page_size)
        return pl.multiple_of(offset, size)

    def fetch_step(step: Array, turn: Array) -> Array:
        # The table is read before any wait, which then hides its latency.
        offsets = [pool_offset(step * config.tiling.keys + key) for key in range(0, config.tiling.keys, size)]

        @pl.loop(0, config.method.parts)
        def fetch_part(part: Array) -> None:
            buffer, filled = _vacate(config, refs, turn + part)
            for copy, offset in enumerate(offsets):
                plgpu.copy_gmem_to_smem(
                    refs.pool.at[pl.ds(offset, size), pl.ds(part * config.head_dim, config.head_dim)],
                    buffer.at[pl.ds(copy * size, size)],
                    filled,
                )

        return turn + config.method.parts

    return lax.fori_loop(refs.pieces.first_step[index], refs.pieces.end_step[index], fetch_step, turn)


def _vacate(config: Config, refs: Refs, turn: Array) -> tuple[Ref, Ref]:
    """The buffer that this turn's copies may now fill, and the barrier that counts them."""
    if not config.raw_slots:
        return _await_slot(config, refs, turn)
    pl.when(turn >= config.raw_slots)(lambda: _convert(config, refs, turn - config.raw_slots))
    slot = lax.rem(turn, config.raw_slots)
    return refs.raw_ring.at[slot], refs.raw_filled.at[slot]


def _await_slot(config: Config, refs: Refs, turn: Array) -> tuple[Ref, Ref]:
    slot = lax.rem(turn, config.slots)
    pl.when(turn >= config.slots)(lambda: plgpu.barrier_wait(refs.slot_freed.at[slot]))
    return refs.ring.at[slot], refs.slot_filled.at[slot]


def _convert(config: Config, refs: Refs, turn: Array) -> None:
    """Hands the consumers one turn's buffer, in the queries' type."""
    raw_slot, keys = lax.rem(turn, config.raw_slots), config.tiling.keys
    buffer, filled = _await_slot(config, refs, turn)
    plgpu.barrier_wait(refs.raw_filled.at[raw_slot])
    at_once = math.gcd(keys, pl.next_power_of_2(_CONVERTED_AT_ONCE // config.head_dim))
    strips, layout = keys // at_once, strip_layout(config.head_dim)
    if config.short_steps:
        strips, layout = config.head_dim // TILE_WIDTH, strip_layout(TILE_WIDTH, keys)

    @pl.loop(0, strips)
    def convert_strip(index: Array) -> None:
        strip = (
            (slice(None), pl.ds(index * TILE_WIDTH, TILE_WIDTH))
            if config.short_steps
            else (pl.ds(index * at_once, at_once),)
        )
        raw = load(refs.raw_ring.at[raw_slot, *strip], layout)
        # Hopper cannot convert FP8 straight to bfloat16.
        store(buffer.at[strip], raw.astype(jnp.float32).astype(buffer.dtype), swizzled=True)

    plgpu.commit_smem()  # `wgmma` and the next copy reach these two buffers through the async proxy
    plgpu.barrier_arrive(filled)
