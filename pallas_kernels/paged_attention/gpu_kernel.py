"""Flash attention over pages, for Hopper: a persistent block on each core works through planned pieces.

One warpgroup copies pages with TMA into a ring of buffers, keys and values in turn, and runs ahead into
the next piece. Each of the others holds 64 lines of the tile and multiplies them with `wgmma`.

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

from hybridserve.pallas_kernels.mosaic_gpu import Ref, interpret_params, load, store, unravel
from hybridserve.pallas_kernels.paged_attention.gpu_plan import LINE_ALIGNMENT, Pieces, Plan, Tiling
from hybridserve.pallas_kernels.paged_attention.gpu_softmax import (
    Softmax,
    across,
    empty_softmax,
    strip_layout,
)
from hybridserve.pallas_kernels.rows import PageTable

WARPGROUP_LINES = 64
_MATRIX = plgpu.Layout.WGMMA
_BUFFER_BYTES = 224 * 1024
"""A block's 227 KiB of shared memory, less room for barriers and alignment."""
_MAX_SLOTS = 12
_CONVERTED_SLOTS = 2
"""Keys are converted while values are multiplied, and the reverse. The other ring hides the latency."""
_CONVERTED_AT_ONCE = 4096
"""Numbers. Beside two consumers, the producer has few registers."""


@dataclasses.dataclass(frozen=True)
class _Config:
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
    def consumers(self) -> int:
        return pl.cdiv(self.tiling.lines, WARPGROUP_LINES)

    @property
    def lines_per_consumer(self) -> int:
        return min(self.tiling.lines, WARPGROUP_LINES)

    @property
    def keys_per_copy(self) -> int:
        return min(self.page_size, self.tiling.keys)


class _Refs(NamedTuple):
    total: Ref
    pieces: Pieces
    table: Ref
    pool: Ref
    queries: Ref
    out: Ref
    log_weights: Ref
    tile: Ref
    """Each consumer's queries, and then its output."""
    ring: Ref
    tile_loaded: Ref
    slot_filled: Ref
    slot_freed: Ref
    values_cleared: Ref
    raw_ring: Ref = None
    raw_filled: Ref = None


def attend(
    pages: Array,
    queries: Float[Array, "kv_heads lines head_dim"],
    table: PageTable,
    plan: Plan,
    tiling: Tiling,
    *,
    cores: int,
    interpret: bool,
) -> tuple[Float[Array, "kv_heads pieces tile head_dim"], Float[Array, "kv_heads pieces padded_tile"]]:
    """Each live piece's output and, if tiles are split, the base-2 log of its softmax's denominator."""
    _, kv_heads, page_size, _ = pages.shape
    head_dim = queries.shape[-1]
    results = len(plan.pieces.result)
    padded_tile = pl.cdiv(tiling.lines, WARPGROUP_LINES) * WARPGROUP_LINES
    converts = pages.dtype != queries.dtype
    other_lines = padded_tile + converts * _CONVERTED_SLOTS * tiling.keys
    room = _BUFFER_BYTES // head_dim - other_lines * queries.dtype.itemsize
    # The interpreter has no latency to hide and pays for each barrier, and a short ring wraps sooner.
    arriving = 3 if interpret else min(room // (tiling.keys * pages.dtype.itemsize), _MAX_SLOTS)
    slots, raw_slots = (_CONVERTED_SLOTS, arriving) if converts else (arriving, 0)
    blocks = min(cores, kv_heads * results)
    config = _Config(tiling, kv_heads, head_dim, page_size, table.first, blocks, slots, raw_slots, interpret)

    def paged_attention(total_ref: Ref, pieces_ref: Ref, *refs: Ref) -> None:
        fields = Pieces._make(pieces_ref.at[field] for field in range(len(Pieces._fields)))
        _run_block(config, _Refs(total_ref, fields, *refs))

    return plgpu.kernel(
        paged_attention,
        out_type=(
            jax.ShapeDtypeStruct((kv_heads, results, tiling.lines, head_dim), queries.dtype),
            jax.ShapeDtypeStruct((kv_heads, results, padded_tile), jnp.float32),
        ),
        scratch_types=_scratch(config, queries.dtype, pages.dtype),
        grid=(config.blocks,),
        grid_names=("block",),
        num_threads=config.consumers + 1,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
        interpret=interpret_params(interpret),
    )(plan.total, jnp.stack(plan.pieces), table.pages, pages.reshape(-1, 2 * head_dim), queries)


def _scratch(config: _Config, dtype: jnp.dtype, pool_dtype: jnp.dtype) -> tuple[Any, ...]:
    swizzle = math.gcd(config.head_dim * dtype.itemsize, 128)
    transforms = (
        plgpu.TilingTransform((8, swizzle // dtype.itemsize)),  # type: ignore[abstract]
        plgpu.SwizzleTransform(swizzle),  # type: ignore[abstract]
    )
    buffers = functools.partial(plgpu.SMEM, dtype=dtype, transforms=transforms if swizzle >= 32 else ())
    copies = config.tiling.keys // config.keys_per_copy
    scratch = (
        buffers((config.consumers, WARPGROUP_LINES, config.head_dim)),
        buffers((config.slots, config.tiling.keys, config.head_dim)),
        plgpu.Barrier(num_barriers=config.consumers),
        plgpu.Barrier(num_barriers=config.slots, num_arrivals=1 if config.raw_slots else copies),
        plgpu.Barrier(num_barriers=config.slots, num_arrivals=config.consumers),
        plgpu.Barrier(num_arrivals=config.consumers),
    )
    if not config.raw_slots:
        return scratch
    raw_ring = plgpu.SMEM((config.raw_slots, config.tiling.keys, config.head_dim), pool_dtype)
    return *scratch, raw_ring, plgpu.Barrier(num_barriers=config.raw_slots, num_arrivals=copies)


def _run_block(config: _Config, refs: _Refs) -> None:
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
        _for_each_piece(config, refs, _attend_piece)
        plgpu.wait_smem_to_gmem(0)

    lax.cond(is_producer, produce, consume)


def _for_each_piece(
    config: _Config, refs: _Refs, visit: Callable[[_Config, _Refs, Array, Array, Array], Array]
) -> Array:
    """Deals pieces to the blocks back and forth, which evens out their lengths, since they are sorted.

    `visit` takes and returns the *turn*: how many buffers have passed through the ring.
    """
    forward = lax.axis_index("block")
    count = refs.total[0] * config.kv_heads

    def dealt(deal: Array) -> Array:
        return deal * config.blocks + jnp.where(deal & 1 == 0, forward, config.blocks - 1 - forward)

    def take(deal: Array, turn: Array) -> Array:
        index, head = unravel(dealt(deal), (config.kv_heads,))
        return visit(config, refs, index, head, turn)

    whole_deals = lax.div(count, config.blocks)
    deals = whole_deals + (dealt(whole_deals) < count).astype(jnp.int32)
    return lax.fori_loop(0, deals, take, jnp.int32(0))


def _fetch_piece(config: _Config, refs: _Refs, index: Array, head: Array, turn: Array) -> Array:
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

        @pl.loop(0, 2)
        def fetch_keys_or_values(half: Array) -> None:
            buffer, filled = _vacate(config, refs, turn + half)
            for copy, offset in enumerate(offsets):
                plgpu.copy_gmem_to_smem(
                    refs.pool.at[pl.ds(offset, size), pl.ds(half * config.head_dim, config.head_dim)],
                    buffer.at[pl.ds(copy * size, size)],
                    filled,
                )

        return turn + 2

    return lax.fori_loop(refs.pieces.first_step[index], refs.pieces.end_step[index], fetch_step, turn)


def _vacate(config: _Config, refs: _Refs, turn: Array) -> tuple[Ref, Ref]:
    """The buffer that this turn's copies may now fill, and the barrier that counts them."""
    if not config.raw_slots:
        return _await_slot(config, refs, turn)
    pl.when(turn >= config.raw_slots)(lambda: _convert(config, refs, turn - config.raw_slots))
    slot = lax.rem(turn, config.raw_slots)
    return refs.raw_ring.at[slot], refs.raw_filled.at[slot]


def _await_slot(config: _Config, refs: _Refs, turn: Array) -> tuple[Ref, Ref]:
    slot = lax.rem(turn, config.slots)
    pl.when(turn >= config.slots)(lambda: plgpu.barrier_wait(refs.slot_freed.at[slot]))
    return refs.ring.at[slot], refs.slot_filled.at[slot]


def _convert(config: _Config, refs: _Refs, turn: Array) -> None:
    """Hands the consumers one turn's keys or values, in the queries' type."""
    raw_slot, keys = lax.rem(turn, config.raw_slots), config.tiling.keys
    buffer, filled = _await_slot(config, refs, turn)
    plgpu.barrier_wait(refs.raw_filled.at[raw_slot])
    at_once = math.gcd(keys, pl.next_power_of_2(_CONVERTED_AT_ONCE // config.head_dim))

    @pl.loop(0, keys // at_once)
    def convert_strip(index: Array) -> None:
        strip = pl.ds(index * at_once, at_once)
        raw = load(refs.raw_ring.at[raw_slot, strip], strip_layout(config.head_dim))
        # Hopper cannot convert FP8 straight to bfloat16.
        store(buffer.at[strip], raw.astype(jnp.float32).astype(buffer.dtype), swizzled=True)

    plgpu.commit_smem()  # `wgmma` and the next copy reach these two buffers through the async proxy
    plgpu.barrier_arrive(filled)


def _attend_piece(config: _Config, refs: _Refs, index: Array, head: Array, turn: Array) -> Array:
    consumer = lax.axis_index("warpgroup")
    piece = Pieces._make(field[index] for field in refs.pieces)
    diagonal = piece.diagonal + consumer * WARPGROUP_LINES
    _load_queries(config, refs, head, piece.first_line + consumer * WARPGROUP_LINES)

    def attend_step(step: Array, carry: tuple[Softmax, Array]) -> tuple[Softmax, Array]:
        softmax, turn = carry
        first_key = step * config.tiling.keys
        key_slot, value_slot = lax.rem(turn, config.slots), lax.rem(turn + 1, config.slots)

        plgpu.barrier_wait(refs.slot_filled.at[key_slot])
        scores = _multiply_keys(refs.tile.at[consumer], refs.ring.at[key_slot])
        plgpu.barrier_arrive(refs.slot_freed.at[key_slot])
        scores = _mask(scores, diagonal - first_key * config.tiling.group, config.tiling.group)
        if config.first_position:
            scores = _mask_position_zero(scores, step, diagonal, config.tiling.group)
        softmax, weights = _weigh(softmax, scores, config.head_dim)
        weights = weights.astype(refs.ring.dtype)

        plgpu.barrier_wait(refs.slot_filled.at[value_slot])
        _clear_values(config, refs, value_slot, live=piece.row_end - first_key)
        out = _add_values(softmax.out, weights, refs.ring.at[value_slot], config.interpret)
        plgpu.barrier_arrive(refs.slot_freed.at[value_slot])
        return softmax._replace(out=out), turn + 2

    start = empty_softmax(WARPGROUP_LINES, config.head_dim, _MATRIX), turn
    softmax, turn = lax.fori_loop(piece.first_step, piece.end_step, attend_step, start)
    _store_result(config, refs, softmax, head, piece.result)
    return turn


def _load_queries(config: _Config, refs: _Refs, head: Array, first_line: Array) -> None:
    """Lines of other rows, or of none, come along. Each line's result depends on that line alone."""
    consumer, lines = lax.axis_index("warpgroup"), config.lines_per_consumer
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # the last result is still leaving this buffer
    plgpu.copy_gmem_to_smem(
        refs.queries.at[head, pl.ds(pl.multiple_of(first_line, LINE_ALIGNMENT), lines)],
        refs.tile.at[consumer, pl.ds(0, lines)],
        refs.tile_loaded.at[consumer],
    )
    plgpu.barrier_wait(refs.tile_loaded.at[consumer])


def _store_result(config: _Config, refs: _Refs, softmax: Softmax, head: Array, result: Array) -> None:
    consumer, lines = lax.axis_index("warpgroup"), config.lines_per_consumer
    refs.tile[consumer] = softmax.normalized().astype(refs.tile.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(
        refs.tile.at[consumer, pl.ds(0, lines)], refs.out.at[head, result, pl.ds(consumer * lines, lines)]
    )
    if config.tiling.splits > 1:
        own_lines = pl.ds(consumer * WARPGROUP_LINES, WARPGROUP_LINES)
        refs.log_weights[head, result, own_lines] = softmax.log_weight()


def _multiply_keys(queries_ref: Ref, keys_ref: Ref) -> Array:
    def multiply(scores_ref: Ref) -> Array:
        plgpu.wgmma(scores_ref, queries_ref, keys_ref.transpose((1, 0)))
        return scores_ref[...]

    return pl.run_scoped(multiply, plgpu.ACC((WARPGROUP_LINES, keys_ref.shape[0]), jnp.float32))


def _mask(scores: Array, diagonal: Array, group: int) -> Array:
    """Hides later keys from each line. Only the steps that cross the diagonal pay for it."""

    def hide() -> Array:
        line, key = (plgpu.broadcasted_iota(jnp.int32, scores.shape, axis, layout=_MATRIX) for axis in (0, 1))
        return jnp.where(key * group <= diagonal + line, scores, -jnp.inf)

    return lax.cond((scores.shape[1] - 1) * group > diagonal, hide, lambda: scores)


def _mask_position_zero(scores: Array, step: Array, diagonal: Array, group: int) -> Array:
    """Hides the row's first key from each line that sees the second. Only the first step pays for it."""

    def hide() -> Array:
        line, key = (plgpu.broadcasted_iota(jnp.int32, scores.shape, axis, layout=_MATRIX) for axis in (0, 1))
        return jnp.where((key > 0) | (diagonal + line < group), scores, -jnp.inf)

    return lax.cond(step == 0, hide, lambda: scores)


def _weigh(softmax: Softmax, scores: Array, head_dim: int) -> tuple[Softmax, Array]:
    scale = math.log2(math.e) / math.sqrt(head_dim)
    softmax = softmax.raised_to(scores.max(axis=1) * scale)
    weights = jnp.exp2(scores * scale - across(softmax.peak, scores))  # scaled here, in one multiply-add
    return softmax._replace(total=softmax.total + weights.sum(axis=1)), weights


def _clear_values(config: _Config, refs: _Refs, slot: Array, live: Array) -> None:
    """Zeroes the values from `live` on, past the row's end: a weight of zero does not cancel a NaN."""

    @pl.when(live < config.tiling.keys)
    def clear_and_meet() -> None:
        pl.when(lax.axis_index("warpgroup") == 0)(lambda: _zero_from(refs.ring.at[slot], live))
        if config.consumers > 1:
            plgpu.barrier_arrive(refs.values_cleared)
            plgpu.barrier_wait(refs.values_cleared)


def _zero_from(values_ref: Ref, live: Array) -> None:
    keys, head_dim = values_ref.shape
    width = math.gcd(head_dim, 64)  # a strip at a time, since the running output fills most registers
    for first_key in range(0, keys, WARPGROUP_LINES):
        for channel in range(0, head_dim, width):
            strip_ref = values_ref.at[pl.ds(first_key, WARPGROUP_LINES), pl.ds(channel, width)]
            strip = plgpu.load(strip_ref, layout=_MATRIX)
            key = plgpu.broadcasted_iota(jnp.int32, strip.shape, 0, layout=_MATRIX)
            strip_ref[...] = jnp.where(key < live - first_key, strip, 0)
    plgpu.commit_smem()  # `wgmma` and the next copy reach this buffer through the async proxy


def _add_values(out: Array, weights: Array, values_ref: Ref, interpret: bool) -> Array:
    if interpret and jax.__version_info__ < (0, 12):  # that interpreter cannot give `wgmma` registers
        values = values_ref[...]
        plgpu.commit_smem()
        return out + jnp.dot(weights, values, preferred_element_type=jnp.float32)
    return pl.run_state(lambda out_ref: plgpu.wgmma(out_ref, weights, values_ref))(plgpu.ACC.init(out))
