"""The grouped matmul with Hopper's `wgmma`: a persistent block on each core works through the tiles.

One warpgroup copies weights and rows with TMA into a ring of buffers, and runs ahead into the next tile.
The others compute. Rows come in whole tiles, each of one group, so no copy needs a mask.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array

from hybridserve.pallas_kernels.common.mosaic_gpu import compiler_params, interpret_params
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.grouped_matmul.gpu_consumers import Buffers, Consumer
from hybridserve.pallas_kernels.grouped_matmul.gpu_rows import Inputs
from hybridserve.pallas_kernels.grouped_matmul.gpu_tile import (
    Grid,
    Plan,
    Refs,
    Tile,
    for_each_tile,
    room_for_a_part,
    room_for_results,
)
from hybridserve.pallas_kernels.grouped_matmul.gpu_tiling import FEWEST_ROWS, WGMMA_ROWS, Launch, Tiling
from hybridserve.pallas_kernels.grouped_matmul.operands import Matrix

_BUFFER_BYTES = 224 * 1024
"""A block's 227 KiB of shared memory, less room for barriers, alignment and reductions."""
_REDUCTION_BYTES = 2048
_MAX_SLOTS = 8


def run_kernel(
    matrix: Matrix,
    shared: Matrix | None,
    x: Inputs,
    plan: Plan | None,
    tiling: Tiling,
    launch: Launch,
    dtype: DTypeLike,
) -> Inputs:
    """`x` has whole tiles of rows."""
    grid = Grid.of(matrix, x, tiling)
    blocks, out = min(launch.cores, grid.tiles), room_for_results(matrix, grid, tiling, dtype)

    part, row_slot = room_for_a_part(matrix, tiling), (tiling.rows, tiling.inputs)
    results, copies = (tiling.consumers, *tiling.share), jax.tree.leaves(part)
    room = _BUFFER_BYTES - math.prod(results) * out.values.dtype.itemsize
    slot_bytes = tiling.parts * sum(each.size * each.dtype.itemsize for each in copies)
    slot_bytes += math.prod(row_slot) * x.values.dtype.itemsize
    # The interpreter has no latency to hide and pays for each barrier, and a short ring wraps sooner.
    slots = 2 if launch.interpret else min(room // slot_bytes, _MAX_SLOTS)
    matrix_ring = jax.tree.map(lambda each: plgpu.SMEM((slots, tiling.parts, *each.shape), each.dtype), part)
    if not matrix.nibbles:  # those are read by runs, which are narrower than a swizzle
        matrix_ring = Matrix(_swizzled(matrix_ring.weights.shape, matrix.weights.dtype))
    arrivals = [len(copies) + (index == 0) for index in range(tiling.parts)]

    def grouped_matmul(operands: tuple[Any, ...], out_refs: Inputs, *scratch: Ref) -> None:
        each_tile = functools.partial(for_each_tile, tiling, Refs._make((*operands, out_refs)), grid, blocks)
        _run_block(tiling, Buffers._make(scratch), each_tile, launch.interpret)

    written: Inputs
    (written,) = plgpu.kernel(
        grouped_matmul,
        out_type=(out,),
        scratch_types=(
            matrix_ring,
            _swizzled((slots, *row_slot), x.values.dtype),
            _swizzled(results, out.values.dtype, tiling.margin)
            if tiling.rows_on_left
            else plgpu.SMEM(results, dtype),
            [plgpu.Barrier(num_barriers=slots, num_arrivals=count) for count in arrivals],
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
    )((plan, matrix, shared, x))
    return written


def _swizzled(shape: tuple[int, ...], dtype: jnp.dtype, offset: int = 0) -> Any:
    """`offset` is where its copies' columns start, which must be at the start of a tile."""
    swizzle = math.gcd(shape[-1] * dtype.itemsize, offset * dtype.itemsize, 128)
    tiling = plgpu.TilingTransform((FEWEST_ROWS, swizzle // dtype.itemsize))  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(swizzle)))  # type: ignore[abstract]


def _run_block(
    tiling: Tiling, buffers: Buffers, each_tile: Callable[[Callable[[Tile], None]], Array], interpret: bool
) -> None:
    warpgroup = lax.axis_index("warpgroup")
    # Two warpgroups get all the registers they can address. Three must share them unevenly.
    short_of_registers = tiling.consumers > 1 and tiling.rows * tiling.parts > WGMMA_ROWS

    def produce() -> None:
        if short_of_registers:
            plgpu.set_max_registers(40, action="decrease")
        turn = each_tile(lambda tile: tile.with_group(functools.partial(_fetch, buffers, tile)))

        @pl.loop(0, jnp.minimum(turn, buffers.slots))
        def drain(slot: Array) -> None:  # Pallas wants a thread that waits on a barrier to see every phase
            plgpu.barrier_wait(buffers.slot_freed.at[slot])

    def consume() -> None:
        if short_of_registers:
            plgpu.set_max_registers(232, action="increase")
        each_tile(lambda tile: Consumer(buffers, tile, warpgroup, interpret).run())
        plgpu.wait_smem_to_gmem(0)

    lax.cond(warpgroup == tiling.consumers, produce, consume)


def _fetch(buffers: Buffers, tile: Tile, matrix: Matrix, group: Array | int) -> None:
    tiling = tile.tiling

    @pl.loop(0, tile.steps)
    def fetch_step(step: Array) -> None:
        slot, inputs = buffers.slot(tile, step), pl.ds(tile.first_input(step), tiling.inputs)
        has_wrapped = tile.turn + step >= buffers.slots
        pl.when(has_wrapped)(lambda: plgpu.barrier_wait(buffers.slot_freed.at[slot]))
        rows = pl.ds(tile.first_row, tiling.rows)
        filled = [barriers.at[slot] for barriers in buffers.slot_filled]
        plgpu.copy_gmem_to_smem(tile.refs.x.values.at[rows, inputs], buffers.row_ring.at[slot], filled[0])
        for part in range(tiling.parts):
            for source, target in tile.copies(matrix, group, step, part, buffers.part(slot, part)):
                plgpu.copy_gmem_to_smem(source, target, filled[part])
