"""Carries each prefill row's state through its segments on a TPU, and writes its snapshots.

The grid is (parts of the state, segments). A part stays on the chip from a row's first segment to its last,
while its neighbours' are copied.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Int

from hybridserve.pallas_kernels.common import mosaic_tpu, tpu_segments
from hybridserve.pallas_kernels.common.mosaic_tpu import IN_HBM, LANES, Scalar, quotient, remainder
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.common.rows import NULL_SLOT, Rows, StateSlots, locate_tokens
from hybridserve.pallas_kernels.common.states import StatePool
from hybridserve.pallas_kernels.common.tpu_ring import Copy, Ring, Transfer
from hybridserve.pallas_kernels.common.tpu_states import PageList, RowPages, StateParts

_BUFFERS = 3  # the next row's, this row's and the last row's


class ScanPlan(NamedTuple):
    """The prefill rows of a recurrent op, cut at tiles and snapshots. Rows count from the first of them."""

    starts: Int[Array, "T+1"]
    lengths: Int[Array, "T+1"]
    rows: Int[Array, "T+1"]
    """-1 past the last segment."""
    snapshot: Int[Array, "T+1"]
    """The slot that receives the state at each segment's end."""
    num_rows: Int[Array, ""]
    row_pages: RowPages
    first: Int[Array, ""]
    """As in `StatePool`."""

    @classmethod
    def of(cls, pool: StatePool, rows: Rows, slots: StateSlots, tile_size: int) -> tuple[Self, Array]:
        """The plan, and the number of grid steps that walk it."""
        num_tokens = len(slots.snapshot)
        tokens = locate_tokens(rows, num_tokens)
        opens_tile = jnp.arange(num_tokens) % tile_size == 0
        opens = opens_tile | (tokens.offset == 0) | (jnp.roll(slots.snapshot, 1) != NULL_SLOT)
        segments = tpu_segments.split(tokens.live & (tokens.row >= rows.num_decodes), opens, num_tokens + 1)
        plan = cls(
            starts=segments.starts,
            lengths=segments.lengths,
            rows=jnp.where(segments.lengths > 0, tokens.row[segments.starts] - rows.num_decodes, -1),
            snapshot=slots.snapshot[segments.starts + segments.lengths - 1],
            num_rows=rows.num_rows - rows.num_decodes,
            row_pages=RowPages.of(pool, *(jnp.roll(x, -rows.num_decodes) for x in (slots.read, slots.write))),
            first=jnp.asarray(pool.first),
        )
        return plan, segments.grid_steps

    def tile(self, segment: Scalar, tile_size: int) -> Array:
        return quotient(self.starts[segment], tile_size)


class _Scratch(NamedTuple):
    state: Ref
    buffers: Ref
    semaphores: Ref
    table_row: Ref
    """A snapshot's row of the table. Any token may have a snapshot, so the plan cannot list their pages."""
    table_semaphore: Ref


def scan(
    advance: Callable[..., None],
    *,
    name: str,
    pool: StatePool,
    rows: Rows,
    slots: StateSlots,
    part: tuple[int, ...],
    dtype: Any,
    tile_size: int,
    inputs: Sequence[tuple[Array, pl.BlockSpec]],
    out: tuple[jax.ShapeDtypeStruct, pl.BlockSpec],
    interpret: bool,
) -> tuple[StatePool, Array]:
    """Runs `advance(state, start, stop, *inputs, out)` for each part of the state and each segment.

    It takes the part, in place and in `dtype`, over those tokens of the current tile. The index maps get
    the part, the segment and the `ScanPlan`.
    """
    parts, (plan, steps) = StateParts.of(pool, part), ScanPlan.of(pool, rows, slots, tile_size)
    table = jnp.arange(len(pool.pages), dtype=jnp.int32)[:, None] if pool.table is None else pool.table
    table = mosaic_tpu.pad_axis(table, 1, LANES)

    def kernel(plan: ScanPlan, table: Ref, *refs: Any) -> None:
        *inputs, pages, out, scratch = refs
        segment = pl.program_id(1)
        start = remainder(plan.starts[segment], tile_size)

        def step() -> None:
            advance(scratch.state, start, start + plan.lengths[segment], *inputs, out)

        part = pl.program_id(0)
        pl.when(plan.rows[segment] >= 0)(
            lambda: _visit(step, plan, part, segment, parts, table, pages, scratch)
        )

    pages, result = mosaic_tpu.launch(
        kernel,
        name=name,
        plan=plan,
        grid=(parts.count, steps),
        pool=parts.pages_in(pool),
        inputs=[(table, IN_HBM), *inputs],
        outputs=[out],
        scratch=[
            _Scratch(
                pltpu.VMEM(part, dtype),
                parts.buffers(_BUFFERS),
                pltpu.SemaphoreType.DMA((_BUFFERS,)),
                pltpu.SMEM((1, table.shape[1]), jnp.int32),
                pltpu.SemaphoreType.DMA(()),
            )
        ],
        interpret=interpret,
    )
    return pool.with_pages(pages.reshape(pool.pages.shape)), result


def _visit(
    advance: Callable[[], None],
    plan: ScanPlan,
    part: Array,
    segment: Array,
    parts: StateParts,
    table: Ref,
    pages: Ref,
    scratch: _Scratch,
) -> None:
    num_rows, row, snapshot = plan.num_rows[0], plan.rows[segment], plan.snapshot[segment]

    def locate(item: Array, row_pages: Array) -> tuple[PageList, Array]:
        return parts.of_row(row_pages, remainder(item, num_rows)), quotient(item, num_rows)

    def load(item: Array, buffer: Array) -> list[Transfer]:
        return [parts.read(pages, *locate(item, plan.row_pages.read), scratch.buffers.at[buffer])]

    def store(item: Array, buffer: Array) -> list[Transfer]:
        return [parts.write(pages, *locate(item, plan.row_pages.write), scratch.buffers.at[buffer])]

    ring, item = Ring(parts.count * num_rows, load, store, scratch.semaphores), part * num_rows + row
    buffer, semaphore = scratch.buffers.at[ring.buffer(item)], scratch.semaphores.at[ring.buffer(item)]
    takes_snapshot, ends_row = snapshot != NULL_SLOT, plan.rows[segment + 1] != row
    lookup = Copy(table.at[pl.ds(snapshot, 1)], scratch.table_row, takes_snapshot)

    @pl.when((segment == 0) | (plan.rows[jnp.maximum(segment - 1, 0)] != row))
    def open_row() -> None:
        ring.acquire(item)
        scratch.state[...] = parts.unpack(buffer).astype(scratch.state.dtype)

    lookup.start(scratch.table_semaphore)
    advance()
    lookup.wait(scratch.table_semaphore)
    pl.when(takes_snapshot | ends_row)(lambda: parts.pack(scratch.state[...], buffer))

    @pl.when(takes_snapshot)
    def write_snapshot() -> None:
        transfer = parts.write(pages, lambda index: scratch.table_row[0, plan.first[0] + index], part, buffer)
        transfer.start(semaphore)
        transfer.wait(semaphore)

    pl.when(ends_row)(lambda: ring.release(item))
