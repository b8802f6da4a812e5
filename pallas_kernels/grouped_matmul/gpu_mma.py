"""The grouped matmul with `mma`, which every GPU from Ampere on has: a block for each tile of the output.

One warpgroup both copies and computes. It keeps a ring of buffers filling with `cp.async`, and a core holds
two or three blocks, so that one computes while another waits. Each warp unpacks its own outputs' weights
in registers, and multiplies them by all the rows.
"""

import dataclasses
import functools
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
from hybridserve.pallas_kernels.common.gpu_mma import mma
from hybridserve.pallas_kernels.common.mosaic_gpu import compiler_params, interpret_params, store
from hybridserve.pallas_kernels.common.op import Ref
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
    """Each array's first axis is the slot, and the matrix's second is the part."""

    matrix: Matrix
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
        copies = AsyncCopies(waits)
        refs = Refs._make((*operands, out))
        for_each_tile(
            tiling, refs, grid, blocks, lambda tile: _Block(tile, ring, copies, launch.interpret).run()
        )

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
    """The shapes of what one step reads."""
    packed = 2 if matrix.nibbles else 1
    weights = _padded(
        (tiling.parts, tiling.width), tiling.inputs // packed, SHARE // packed, matrix.weights.dtype
    )
    scales = zeros = None
    if matrix.nibbles:
        groups = pl.cdiv(tiling.inputs, matrix.group_size)
        # Lanes read four groups' scales at once, which the padding puts in different banks.
        scales, zeros = jax.tree.map(
            lambda each: jax.ShapeDtypeStruct((tiling.parts, groups, tiling.width + 16), each.dtype),
            (matrix.scales, matrix.zeros),
        )
    rows = _padded((tiling.rows,), tiling.inputs, SHARE, x.values.dtype)
    return _Ring(Matrix(weights, scales, zeros=zeros, nibbles=matrix.nibbles), rows)


def _padded(rows: tuple[int, ...], columns: int, share: int, dtype: jnp.dtype) -> jax.ShapeDtypeStruct:
    """Rows are spaced so that lanes, each loading `share` consecutive numbers, read different banks.

    Four lanes read a row. If each takes one load, the next row must start where they end, or an odd multiple
    of that on. If each takes two, the next row fills the gaps between their first loads.
    """
    own = share * dtype.itemsize
    spacing = (_LOAD_BYTES if own > _LOAD_BYTES else 4 * own) // dtype.itemsize
    return jax.ShapeDtypeStruct((*rows, (columns // spacing | 1) * spacing), dtype)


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
        for part, result in enumerate(tile.results(self._sums(), row_scales)):
            outputs = pl.ds(tiling.margin + tile.first_output(part), tiling.width)
            target = out.at[tile.split, pl.ds(tile.first_row, tiling.rows), outputs]
            store(target.transpose((1, 0)), turned(result, out.dtype))

    @property
    def _slots(self) -> int:
        return int(self.ring.rows.shape[0])

    @property
    def _steps(self) -> Array:
        tile = self.tile
        return jnp.minimum(
            tile.refs.matrix.inputs // tile.tiling.inputs - tile.split * tile.steps, tile.steps
        )

    def _fetch(self, step: Array) -> None:
        self.tile.with_group(lambda matrix, group: self.copies.start(*self._copies(matrix, group, step)))

    def _copies(self, matrix: Matrix, group: Array | int, step: Array) -> list[tuple[Ref, Ref]]:
        tile, tiling, ring, x = self.tile, self.tile.tiling, self.ring.matrix, self.tile.refs.x.values
        slot, first = lax.rem(step, self._slots), tile.first_input(step)
        rows, packed = min(tiling.rows, x.shape[0]), 2 if matrix.nibbles else 1
        columns = pl.ds(lax.div(first, packed), tiling.inputs // packed)
        copies = []
        for part in range(tiling.parts):
            outputs = pl.ds(tile.first_output(part), tiling.width)
            copies.append(
                (matrix.weights.at[group, outputs, columns], ring.weights.at[slot, part, :, : columns.size])
            )
            for source, target in (matrix.scales, ring.scales), (matrix.zeros, ring.zeros):
                if target is not None:
                    groups = pl.ds(lax.div(first, matrix.group_size), target.shape[2])
                    copies.append(
                        (source.at[group, groups, outputs], target.at[slot, part, :, : tiling.width])
                    )
        source = x.at[pl.ds(tile.first_row, rows), pl.ds(first, tiling.inputs)]
        return [*copies, (source, self.ring.rows.at[slot, :rows, : tiling.inputs])]

    def _sums(self) -> list[Array]:
        tiling, steps = self.tile.tiling, self._steps
        per_step = 1 + tiling.parts * len(jax.tree.leaves(self.ring.matrix))
        waits = [functools.partial(self.copies.wait, ahead * per_step) for ahead in range(self._slots)]
        type Carry = tuple[list[Array], list[Array] | None]

        def add_step(step: Array, carry: Carry) -> Carry:
            next_scales = self._block_scales(jnp.minimum(step + 1, steps - 1))  # they load during this step
            lax.switch(steps - 1 - step, waits)  # the count must be a constant
            sums = self._add_products(lax.rem(step, self._slots), *carry)
            pl.when(step + self._slots < steps)(lambda: self._fetch(step + self._slots))
            return sums, next_scales

        zeros = plgpu.layout_cast(jnp.zeros((tiling.width, tiling.rows), jnp.float32), SUMS)
        return lax.fori_loop(0, steps, add_step, ([zeros] * tiling.parts, self._block_scales(0)))[0]

    def _block_scales(self, step: Array | int) -> list[Array] | None:
        return self.tile.block_scales(step) if self.tile.refs.matrix.has_block_scales else None

    def _add_products(self, slot: Array, sums: list[Array], block_scales: list[Array] | None) -> list[Array]:
        tiling, ring, sums = self.tile.tiling, self.ring.matrix, list(sums)
        for run in range(tiling.inputs // RUN):
            rows = row_fragments(
                self.ring.rows.at[slot, :, pl.ds(run * RUN, RUN)], ring.nibbles, self.interpret
            )
            for part in range(tiling.parts):
                scales, zeros = (
                    ref if ref is None else ref.at[slot, part, :, : tiling.width]
                    for ref in (ring.scales, ring.zeros)
                )
                scales = block_scales[part] if block_scales else scales
                stored = ring._replace(weights=ring.weights.at[slot, part], scales=scales, zeros=zeros)
                weights = weight_fragments(stored, run, tiling.inputs, rows.dtype, self.interpret)
                sums[part] = mma(sums[part], weights, rows, self.interpret)
        return sums
