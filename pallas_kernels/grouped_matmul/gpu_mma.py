"""The grouped matmul with `mma`, which every GPU from Ampere on has: a block for each tile of the output.

One warpgroup both copies and computes. It keeps a ring of buffers filling with `cp.async`, and a core holds
two or three blocks, so that one computes while another waits. Each warp unpacks its own outputs' weights
in registers, and multiplies them by all the rows.
"""

import dataclasses
import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array

from hybridserve.pallas_kernels.common.gpu_copies import AsyncCopies
from hybridserve.pallas_kernels.common.gpu_mma import mma, mma_layouts
from hybridserve.pallas_kernels.common.mosaic_gpu import compiler_params, interpret_params, store
from hybridserve.pallas_kernels.grouped_matmul.gpu_fragments import (
    RUN,
    SHARE,
    row_fragments,
    weight_fragments,
)
from hybridserve.pallas_kernels.grouped_matmul.gpu_rows import Inputs
from hybridserve.pallas_kernels.grouped_matmul.gpu_tile import (
    SUMS,
    Grid,
    Plan,
    Refs,
    Tile,
    for_each_tile,
    room_for_a_part,
    room_for_results,
    turned,
)
from hybridserve.pallas_kernels.grouped_matmul.gpu_tiling import Launch, Tiling, blocks_per_core
from hybridserve.pallas_kernels.grouped_matmul.operands import Matrix

_RESERVED_BYTES = 2048
"""Of shared memory for each block: the driver's 1 KiB, and room for alignment."""
_MOST_SLOTS = 6
_LOAD_BYTES = 16


class _Ring(NamedTuple):
    """Each array's first axis is the slot."""

    parts: list[Matrix]
    rows: Any


def run_kernel(
    matrix: Matrix,
    shared: Matrix | None,
    x: Inputs,
    plan: Plan | None,
    tiling: Tiling,
    launch: Launch,
    dtype: DTypeLike,
) -> Inputs:
    """`x` has whole tiles of rows, or fewer than one."""
    grid, slot = Grid.of(matrix, x, tiling), _slot(matrix, x, tiling)
    blocks = min(launch.cores, grid.tiles) if launch.interpret else grid.tiles
    neighbours = min(blocks_per_core(tiling.rows), pl.cdiv(grid.tiles, launch.cores))
    room = launch.gpu.shared_memory // neighbours - _RESERVED_BYTES
    fitting = room // sum(math.prod(each.shape) * each.dtype.itemsize for each in jax.tree.leaves(slot))
    # The interpreter has no latency to hide, and a short ring wraps sooner.
    slots = min(2 if launch.interpret else max(fitting, 2), _MOST_SLOTS, grid.steps)

    def grouped_matmul_mma(operands: tuple[Any, ...], out: Inputs, ring: _Ring, waits: Any) -> None:
        refs, copies = Refs._make((*operands, out)), AsyncCopies(waits)

        def work(tile: Tile, matrix: Matrix, group: Array | int) -> None:
            # The shared group has code of its own, since registers could not hold both matrices' addresses.
            tile = tile._replace(refs=refs._replace(matrix=matrix, shared=None), group=group)
            _Block(tile, ring, copies, launch.interpret).run()

        for_each_tile(tiling, refs, grid, blocks, lambda tile: tile.with_group(functools.partial(work, tile)))

    written: Inputs
    (written,) = plgpu.kernel(
        grouped_matmul_mma,
        out_type=(room_for_results(matrix, grid, tiling, dtype),),
        scratch_types=(
            jax.tree.map(lambda each: plgpu.SMEM((slots, *each.shape), each.dtype), slot),
            AsyncCopies.scratch(launch.interpret),
        ),
        grid=(blocks,),
        grid_names=("block",),
        # The copies bring their own barriers, and no thread reads a result.
        compiler_params=compiler_params(unsafe_no_auto_barriers=True),
        interpret=interpret_params(launch.interpret),
    )((plan, matrix, shared, x))
    return written


def _slot(matrix: Matrix, x: Inputs, tiling: Tiling) -> _Ring:
    """The shapes of what one step reads, with gaps between their rows."""
    part = room_for_a_part(matrix, tiling)
    # Lanes read four groups' scales at once, which a gap puts in different banks.
    spaced = jax.tree.map(lambda each: each.update(shape=(len(each), each.shape[1] + 16)), part)
    spaced = spaced._replace(weights=_spaced(part.weights, SHARE // 2 if matrix.nibbles else SHARE))
    rows = jax.ShapeDtypeStruct((tiling.rows, tiling.inputs), x.values.dtype)
    return _Ring([spaced] * tiling.parts, _spaced(rows, SHARE))


def _spaced(matrix: jax.ShapeDtypeStruct, share: int) -> jax.ShapeDtypeStruct:
    """Rows are spaced so that lanes, each loading `share` consecutive numbers, read different banks.

    Four lanes read a row. If each takes one load, the next row must start where they end, or an odd multiple
    of that on. If each takes two, the next row fills the gaps between their first loads.
    """
    (rows, columns), dtype = matrix.shape, matrix.dtype
    own = share * dtype.itemsize
    spacing = (_LOAD_BYTES if own > _LOAD_BYTES else 4 * own) // dtype.itemsize
    return jax.ShapeDtypeStruct((rows, (columns // spacing | 1) * spacing), dtype)


@dataclasses.dataclass(frozen=True)
class _Block:
    """A block at work on a tile. Its sums are [outputs, rows]."""

    tile: Tile
    ring: _Ring
    copies: AsyncCopies
    interpret: bool

    def run(self) -> None:
        tile, tiling, out = self.tile, self.tile.tiling, self.tile.refs.out.values
        pl.loop(0, jnp.minimum(self._slots, self._steps))(self._fetch)
        row_scales = tile.row_scales(0, tiling.width)  # they load while the ring fills
        # Tiles that overlap store the same numbers, so it does not matter which is the last.
        for part, result in enumerate(tile.results(self._sums(), row_scales)):
            outputs = pl.ds(tiling.margin + tile.first_output(part), tiling.width)
            target = out.at[tile.split, pl.ds(tile.first_row, tiling.rows), outputs]
            store(target.transpose((1, 0)), turned(result, out.dtype))

    @property
    def _slots(self) -> int:
        return int(self.ring.rows.shape[0])

    @property
    def _steps(self) -> Array:
        tile, in_all = self.tile, pl.cdiv(self.tile.refs.matrix.inputs, self.tile.tiling.inputs)
        return jnp.minimum(in_all - tile.split * tile.steps, tile.steps)

    def _buffers(self, step: Array) -> _Ring:
        """A step's slot, without the gaps."""
        tile, slot = self.tile, lax.rem(step, self._slots)
        room = room_for_a_part(tile.refs.matrix, tile.tiling)
        parts = [
            jax.tree.map(lambda ref, used: ref.at[slot, :, : used.shape[1]], part, room)
            for part in self.ring.parts
        ]
        return _Ring(parts, self.ring.rows.at[slot, :, : tile.tiling.inputs])

    def _fetch(self, step: Array) -> None:
        tile, tiling, x, buffers = self.tile, self.tile.tiling, self.tile.refs.x.values, self._buffers(step)
        height = min(tiling.rows, x.shape[0])
        rows = x.at[pl.ds(tile.first_row, height), pl.ds(tile.first_input(step), tiling.inputs)]
        of_parts = (
            tile.copies(tile.refs.matrix, tile.group, step, *part) for part in enumerate(buffers.parts)
        )
        self.copies.start(*itertools.chain(*of_parts), (rows, buffers.rows.at[:height]))

    def _sums(self) -> list[Array]:
        tiling, steps = self.tile.tiling, self._steps
        per_step = len(jax.tree.leaves(self.ring))
        waits = [functools.partial(self.copies.wait, ahead * per_step) for ahead in range(self._slots)]
        type Carry = tuple[list[Array], list[Array] | None]

        def add_step(step: Array, carry: Carry) -> Carry:
            next_scales = self._block_scales(jnp.minimum(step + 1, steps - 1))  # they load during this step
            lax.switch(steps - 1 - step, waits)  # the count must be a constant
            sums = self._add_products(step, *carry)
            pl.when(step + self._slots < steps)(lambda: self._fetch(step + self._slots))
            return sums, next_scales

        zeros = plgpu.layout_cast(jnp.zeros((tiling.width, tiling.rows), jnp.float32), SUMS)
        return lax.fori_loop(0, steps, add_step, ([zeros] * tiling.parts, self._block_scales(0)))[0]

    def _block_scales(self, step: Array | int) -> list[Array] | None:
        return self.tile.block_scales(step) if self.tile.refs.matrix.has_block_scales else None

    def _add_products(self, step: Array, sums: list[Array], block_scales: list[Array] | None) -> list[Array]:
        tile, (parts, rows_ref), sums = self.tile, self._buffers(step), list(sums)
        if block_scales:
            parts = [part._replace(scales=scale) for part, scale in zip(parts, block_scales, strict=True)]
        inputs, layout = tile.tiling.inputs, mma_layouts(rows_ref.dtype).lhs
        for run in range(inputs // RUN):
            rows = row_fragments(
                rows_ref.at[:, pl.ds(run * RUN, RUN)], tile.input_overlap(step), parts[0], self.interpret
            )
            for index, part in enumerate(parts):
                weights = weight_fragments(part, run, inputs, rows.dtype, layout, self.interpret)
                sums[index] = mma(sums[index], weights, rows, self.interpret)
        return sums
