"""Ragged rows as segments: runs of one row's tokens that lie within one tile of the token axis.

A TPU copies only aligned tiles, and rows start anywhere. So a kernel visits a tile once for each
segment in it, and selects that segment's tokens. Consecutive visits keep the tile on the chip.
Nothing here depends on a layer, so XLA computes it once per step.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Bool, Int

from hybridserve.pallas_kernels.common.mosaic_tpu import Scalar, quotient, remainder
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.common.rows import NULL_SLOT, Rows, StateSlots, locate_tokens
from hybridserve.pallas_kernels.common.tpu_ring import Ring, Transfer, read_state, write_state

_STATE_BUFFERS = 3  # the next row's, this row's and the last row's


class Segments(NamedTuple):
    """Entries from `total` on have length 0, and start at token 0."""

    total: Int[Array, ""]
    starts: Int[Array, "capacity"]
    lengths: Int[Array, "capacity"]

    @property
    def grid_steps(self) -> Array:
        """Never zero, because a pipeline always fetches its first blocks."""
        return jnp.maximum(self.total, 1)


def split(live: Bool[Array, "T"], opens: Bool[Array, "T"], capacity: int) -> Segments:
    """Cuts the live tokens before each one that `opens`. It compares, since a TPU scatters slowly."""
    opened = jnp.cumsum(live & opens, dtype=jnp.int32)
    segment = jnp.arange(capacity, dtype=jnp.int32)[:, None]
    starts = jnp.sum(opened <= segment, axis=1, dtype=jnp.int32)
    lengths = jnp.sum(live & (opened == segment + 1), axis=1, dtype=jnp.int32)
    return Segments(opened[-1], jnp.where(lengths > 0, starts, 0), lengths)


class Recurrence(NamedTuple):
    """The prefill rows of a recurrent op, cut at tiles and snapshots. Rows count from the first of them."""

    starts: Int[Array, "T+1"]
    lengths: Int[Array, "T+1"]
    rows: Int[Array, "T+1"]
    """-1 past the last segment."""
    snapshot: Int[Array, "T+1"]
    """The slot that receives the state at each segment's end."""
    num_rows: Int[Array, ""]
    read: Int[Array, "R"]
    write: Int[Array, "R"]

    def tile(self, segment: Scalar, tile_size: int) -> Array:
        return quotient(self.starts[segment], tile_size)


def plan_recurrence(rows: Rows, slots: StateSlots, tile_size: int) -> tuple[Recurrence, Array]:
    """The plan, and the number of grid steps that walk it."""
    num_tokens = len(slots.snapshot)
    tokens = locate_tokens(rows, num_tokens)
    opens_tile = jnp.arange(num_tokens) % tile_size == 0
    opens = opens_tile | (tokens.offset == 0) | (jnp.roll(slots.snapshot, 1) != NULL_SLOT)
    segments = split(tokens.live & (tokens.row >= rows.num_decodes), opens, num_tokens + 1)
    plan = Recurrence(
        starts=segments.starts,
        lengths=segments.lengths,
        rows=jnp.where(segments.lengths > 0, tokens.row[segments.starts] - rows.num_decodes, -1),
        snapshot=slots.snapshot[segments.starts + segments.lengths - 1],
        num_rows=rows.num_rows - rows.num_decodes,
        read=jnp.roll(slots.read, -rows.num_decodes),
        write=jnp.roll(slots.write, -rows.num_decodes),
    )
    return plan, segments.grid_steps


def state_scratch(shape: tuple[int, ...], dtype: Any) -> list[Any]:
    """The `states` and `semaphores` that `visit_segment` takes."""
    return [pltpu.VMEM((_STATE_BUFFERS, *shape), dtype), pltpu.SemaphoreType.DMA((_STATE_BUFFERS,))]


def visit_segment(
    plan: Recurrence,
    pool: Ref,
    states: Ref,
    semaphores: Ref,
    tile_size: int,
    advance: Callable[[Ref, Array, Array], None],
    unrounded: Ref | None = None,
) -> None:
    """One step of a grid of (parts of the state's first axis, segments).

    `advance(state, start, stop)` takes the state, in place, over those tokens of the current tile.
    It stays on the chip from a row's first segment to its last, while its neighbours' are copied.
    Given `unrounded`, it stays there, in a wider type than the pool's.
    """
    part_size = states.shape[1]
    part, segment = pl.program_id(0), pl.program_id(1)
    num_rows, row = plan.num_rows[0], plan.rows[segment]

    def part_of(item: Array) -> Any:
        return pl.ds(quotient(item, num_rows) * part_size, part_size)

    def load(item: Array, buffer: Array) -> list[Transfer]:
        return [read_state(pool, plan.read[remainder(item, num_rows)], part_of(item), states.at[buffer])]

    def store(item: Array, buffer: Array) -> list[Transfer]:
        return [write_state(states.at[buffer], pool, plan.write[remainder(item, num_rows)], part_of(item))]

    @pl.when(row >= 0)
    def _() -> None:
        ring = Ring(pool.shape[1] // part_size * num_rows, load, store, semaphores)
        item = part * num_rows + row
        state, semaphore = states.at[ring.buffer(item)], semaphores.at[ring.buffer(item)]

        @pl.when((segment == 0) | (plan.rows[jnp.maximum(segment - 1, 0)] != row))
        def open_row() -> None:
            ring.acquire(item)
            if unrounded is not None:
                unrounded[...] = state[...].astype(unrounded.dtype)

        start = remainder(plan.starts[segment], tile_size)
        advance(state if unrounded is None else unrounded, start, start + plan.lengths[segment])
        if unrounded is not None:
            state[...] = unrounded[...].astype(state.dtype)
        snapshot = write_state(state, pool, plan.snapshot[segment], part_of(item))
        snapshot.start(semaphore)
        snapshot.wait(semaphore)
        pl.when(plan.rows[segment + 1] != row)(lambda: ring.release(item))
