"""The grouped matmul for Hopper: a persistent block on each core works through tiles of the output.

One warpgroup copies weights and rows with TMA into a ring of buffers, and runs ahead into the next tile.
The others compute. Rows come in whole tiles, each of one group, so no copy needs a mask.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from hybridserve.pallas_kernels.common.mosaic_gpu import compiler_params, interpret_params, unravel
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.grouped_matmul.gpu_consumers import BlockRefs, Consumer, Tile
from hybridserve.pallas_kernels.grouped_matmul.gpu_rows import Inputs
from hybridserve.pallas_kernels.grouped_matmul.gpu_tiling import FEWEST_ROWS, WGMMA_ROWS, Launch, Tiling
from hybridserve.pallas_kernels.grouped_matmul.operands import Matrix

_BUFFER_BYTES = 224 * 1024
"""A block's 227 KiB of shared memory, less room for barriers, alignment and reductions."""
_REDUCTION_BYTES = 2048
_MAX_SLOTS = 8
_BAND = 16
"""The blocks that run together cover this many tiles of rows, so that both operands come from the cache."""


class Plan(NamedTuple):
    """Which of the rows' tiles to visit, and the group of each. Without one, all are of the only group."""

    total: Int[Array, "1"]
    group: Int[Array, "visits"]


def run_kernel(
    matrix: Matrix,
    shared: Matrix | None,
    x: Inputs,
    plan: Plan | None,
    tiling: Tiling,
    launch: Launch,
    dtype: DTypeLike,
) -> Inputs:
    """The result's values are [splits, rows, outputs]."""
    (_, outputs, inputs), rows = matrix.weights.shape, len(x.values)
    columns, steps = outputs // (tiling.width * tiling.parts), inputs // tiling.inputs // tiling.splits
    blocks = min(launch.cores, rows // tiling.rows * columns * tiling.splits)
    stored = columns * tiling.results
    out = Inputs(
        jax.ShapeDtypeStruct((tiling.splits, rows, tiling.margin + stored * tiling.width), dtype),
        jax.ShapeDtypeStruct((stored, rows), jnp.float32) if tiling.quantises else None,
    )

    weight_slot, row_slot = (tiling.parts, tiling.width, tiling.inputs), (tiling.rows, tiling.inputs)
    results = tiling.consumers, *tiling.share
    room = _BUFFER_BYTES - math.prod(results) * out.values.dtype.itemsize
    slot_bytes = math.prod(weight_slot) * matrix.weights.dtype.itemsize
    slot_bytes += math.prod(row_slot) * x.values.dtype.itemsize
    # The interpreter has no latency to hide and pays for each barrier, and a short ring wraps sooner.
    slots = 2 if launch.interpret else min(room // slot_bytes, _MAX_SLOTS)

    def grouped_matmul(
        plan_ref: Plan | None, operands: tuple[Any, ...], out_refs: Inputs, *scratch: Ref
    ) -> None:
        block_refs = BlockRefs._make((*operands, out_refs, *scratch))
        each_tile = functools.partial(_for_each_tile, tiling, plan_ref, rows, columns, steps, blocks)
        _run_block(tiling, block_refs, each_tile, launch.interpret)

    written: Inputs
    (written,) = plgpu.kernel(
        grouped_matmul,
        out_type=(out,),
        scratch_types=(
            _swizzled((slots, *weight_slot), matrix.weights.dtype),
            _swizzled((slots, *row_slot), x.values.dtype),
            _swizzled(results, out.values.dtype, tiling.margin)
            if tiling.rows_on_left
            else plgpu.SMEM(results, dtype),
            [plgpu.Barrier(num_barriers=slots, num_arrivals=copies) for copies in (2, 1)[: tiling.parts]],
            plgpu.Barrier(num_barriers=slots, num_arrivals=tiling.consumers),
        ),
        grid=(blocks,),
        grid_names=("block",),
        num_threads=tiling.consumers + 1,
        thread_name="warpgroup",
        compiler_params=compiler_params(
            reduction_scratch_bytes=_REDUCTION_BYTES * (tiling.quantises and not tiling.rows_on_left)
        ),
        interpret=interpret_params(launch.interpret),
    )(plan, (matrix, shared, x))
    return written


def _swizzled(shape: tuple[int, ...], dtype: jnp.dtype, offset: int = 0) -> Any:
    """`offset` is where its copies' columns start, which must be at the start of a tile."""
    swizzle = math.gcd(shape[-1] * dtype.itemsize, offset * dtype.itemsize, 128)
    tiling = plgpu.TilingTransform((FEWEST_ROWS, swizzle // dtype.itemsize))  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(swizzle)))  # type: ignore[abstract]


def _run_block(
    tiling: Tiling, refs: BlockRefs, each_tile: Callable[[Callable[[Tile], None]], Array], interpret: bool
) -> None:
    warpgroup = lax.axis_index("warpgroup")
    # Two warpgroups get all the registers they can address. Three must share them unevenly.
    short_of_registers = tiling.consumers > 1 and tiling.rows * tiling.parts > WGMMA_ROWS

    def produce() -> None:
        if short_of_registers:
            plgpu.set_max_registers(40, action="decrease")
        turn = each_tile(
            lambda tile: refs.with_group(tile.group, functools.partial(_fetch, tiling, refs, tile))
        )

        @pl.loop(0, jnp.minimum(turn, refs.row_ring.shape[0]))
        def drain(slot: Array) -> None:  # Pallas wants a thread that waits on a barrier to see every phase
            plgpu.barrier_wait(refs.slot_freed.at[slot])

    def consume() -> None:
        if short_of_registers:
            plgpu.set_max_registers(232, action="increase")
        each_tile(lambda tile: Consumer(tiling, refs, tile, warpgroup, interpret).run())
        plgpu.wait_smem_to_gmem(0)

    lax.cond(warpgroup == tiling.consumers, produce, consume)


def _for_each_tile(
    tiling: Tiling,
    plan: Plan | None,
    rows: int,
    columns: int,
    steps: int,
    blocks: int,
    work: Callable[[Tile], None],
) -> Array:
    """Returns how many buffers have passed through the ring."""
    block, visits = lax.axis_index("block"), plan.total[0] if plan else jnp.int32(rows // tiling.rows)
    per_visit = columns * tiling.splits
    tiles = visits * per_visit
    # Every round has as many tiles, since a last round of only a few could not use the memory's bandwidth.
    rounds = jnp.maximum(pl.cdiv(tiles, blocks), 1)
    busy = jnp.maximum(pl.cdiv(tiles, rounds), 1)
    own_tiles = jnp.where(block < busy, pl.cdiv(tiles - block, busy), 0)

    @pl.loop(0, own_tiles)
    def take(index: Array) -> None:
        band, within = unravel(index * busy + block, (_BAND * per_visit,))
        height = jnp.minimum(visits - band * _BAND, _BAND)
        visit = band * _BAND + lax.rem(within, height)
        column, split = unravel(lax.div(within, height), (tiling.splits,))
        group = plan.group[visit] if plan else jnp.int32(0)
        work(Tile(group, visit * tiling.rows, column, split, steps, index * steps))

    return own_tiles * steps


def _fetch(tiling: Tiling, refs: BlockRefs, tile: Tile, matrix: Matrix, group: Array | int) -> None:
    @pl.loop(0, tile.steps)
    def fetch_step(step: Array) -> None:
        slot, inputs = tile.slot(refs, step), pl.ds(tile.first_input(tiling, step), tiling.inputs)
        has_wrapped = tile.turn + step >= refs.row_ring.shape[0]
        pl.when(has_wrapped)(lambda: plgpu.barrier_wait(refs.slot_freed.at[slot]))
        rows = pl.ds(tile.first_row, tiling.rows)
        filled = [barriers.at[slot] for barriers in refs.slot_filled]
        plgpu.copy_gmem_to_smem(refs.x.values.at[rows, inputs], refs.row_ring.at[slot], filled[0])
        for part in range(tiling.parts):
            outputs = pl.ds(tile.first_output(tiling, refs, part), tiling.width)
            source = matrix.weights.at[group, outputs, inputs]
            plgpu.copy_gmem_to_smem(source, refs.weight_ring.at[slot, part], filled[part])
