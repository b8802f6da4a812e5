"""The warpgroups of Hopper's matmul that compute: each sums its share of a tile, and stores it."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from hybridserve.pallas_kernels.common.mosaic_gpu import load, store
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.grouped_matmul.blocks import block_of
from hybridserve.pallas_kernels.grouped_matmul.gpu_fragments import RUN, weight_fragments
from hybridserve.pallas_kernels.grouped_matmul.gpu_tile import SUMS, Tile, turned
from hybridserve.pallas_kernels.grouped_matmul.gpu_tiling import Tiling
from hybridserve.pallas_kernels.grouped_matmul.operands import Matrix, scaled_for_fp8


class Buffers(NamedTuple):
    """A block's shared memory."""

    matrix_ring: Matrix
    """By slot and part."""
    row_ring: Ref
    results: Ref
    slot_filled: list[Ref]
    """For each part, the first with the rows. The second wait also keeps NVIDIA's assembler from starting
    a product before the last has left its registers, which would spill.
    """
    slot_freed: Ref

    @property
    def slots(self) -> int:
        return int(self.row_ring.shape[0])

    def slot(self, tile: Tile, step: Array) -> Array:
        return lax.rem(tile.turn + step, self.slots)

    def part(self, slot: Array, part: int) -> Matrix:
        buffers: Matrix = jax.tree.map(lambda ring: ring.at[slot, part], self.matrix_ring)
        return buffers


@dataclasses.dataclass(frozen=True)
class Consumer:
    """A warpgroup at work on a tile. Its sums are [rows, outputs] if the rows are on the left."""

    buffers: Buffers
    tile: Tile
    warpgroup: Array
    interpret: bool

    def run(self) -> None:
        row_scales = self.tile.row_scales(self._offsets[1], self.tiling.share[1])
        matrix = self.tile.refs.matrix
        by_step = matrix.has_block_scales or (self._lacks_registers and not matrix.is_plain)
        sums = self._scaled_sums() if by_step else self._plain_sums()
        for part, result in enumerate(self.tile.results(sums, row_scales)):
            overlap = self.tile.output_overlap(part)  # which another tile stores
            pl.when(overlap is None or self._offsets[1] >= overlap)(
                functools.partial(self._store, result, part)
            )

    @property
    def tiling(self) -> Tiling:
        return self.tile.tiling

    @property
    def _lacks_registers(self) -> bool:
        """JAX 0.11's interpreter cannot give `wgmma` an operand in registers."""
        return self.interpret and jax.__version_info__ < (0, 12)

    @property
    def _row_axis(self) -> int:
        return 0 if self.tiling.rows_on_left else 1

    @property
    def _shape(self) -> tuple[int, int]:
        rows, outputs = self.tiling.share
        return (rows, outputs) if self.tiling.rows_on_left else (outputs, rows)

    @property
    def _offsets(self) -> tuple[Array | int, Array | int]:
        """Of its rows and outputs, within the tile's."""
        offset = self.warpgroup * self._shape[0]
        return (offset, 0) if self.tiling.rows_on_left else (0, offset)

    @property
    def _rows(self) -> pl.Slice:
        return pl.ds(self.tile.first_row + self._offsets[0], self.tiling.share[0])

    def _plain_sums(self) -> list[Array]:
        buffers = self.buffers

        def accumulate(*sum_refs: Ref) -> list[Array]:
            @pl.loop(0, self.tile.steps)
            def add_step(step: Array) -> None:
                slot = buffers.slot(self.tile, step)
                for part, sum_ref in enumerate(sum_refs):
                    plgpu.barrier_wait(buffers.slot_filled[part].at[slot])
                    left, right = self._operands(slot, part)
                    plgpu.wgmma(sum_ref, left, right.transpose((1, 0)))
                plgpu.wgmma_wait(0)
                plgpu.barrier_arrive(buffers.slot_freed.at[slot])

            return [sum_ref[...] for sum_ref in sum_refs]

        return pl.run_scoped(accumulate, *[plgpu.ACC(self._shape, jnp.float32)] * self.tiling.parts)

    def _scaled_sums(self) -> list[Array]:
        """Each step's product is scaled and added in float32, since the matrix unit's FP8 sums are coarse."""
        buffers, steps = self.buffers, self.tile.steps
        type Carry = tuple[list[Array], tuple[list[Array], Array | None]]

        def add_step(step: Array, carry: Carry) -> Carry:
            (totals, (weight_scales, row_scales)), slot = carry, buffers.slot(self.tile, step)
            next_scales = self._scales(jnp.minimum(step + 1, steps - 1))  # they load during this step
            sums = []
            for part, (total, scale) in enumerate(zip(totals, weight_scales, strict=True)):
                plgpu.barrier_wait(buffers.slot_filled[part].at[slot])
                product = self._product(slot, part)
                if part == len(totals) - 1:
                    plgpu.barrier_arrive(buffers.slot_freed.at[slot])
                factor = scale if row_scales is None else self._for_each_row(row_scales * scale)
                sums.append(total + product * factor)
            return sums, next_scales

        zeros = [plgpu.layout_cast(jnp.zeros(self._shape, jnp.float32), SUMS)] * self.tiling.parts
        return lax.fori_loop(0, steps, add_step, (zeros, self._scales(0)))[0]

    def _scales(self, step: Array | int) -> tuple[list[Array], Array | None]:
        """One for each part's weights, and those of the rows if they have any."""
        refs, ones = self.tile.refs, [jnp.float32(1)] * self.tiling.parts
        weight_scales = self.tile.block_scales(step) if refs.matrix.has_block_scales else ones
        if refs.x.scales is None:
            return weight_scales, None
        block = lax.div(self.tile.first_input(step), block_of(refs.matrix.weights, refs.matrix.scales)[1])
        return weight_scales, load(refs.x.scales.at[block, self._rows], SUMS.reduce(1 - self._row_axis))

    def _for_each_row(self, values: Array) -> Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(values, self._shape, (self._row_axis,)), SUMS)

    def _operands(self, slot: Array, part: int) -> tuple[Ref | Array, Ref]:
        matrix, rows_ref = self.buffers.part(slot, part), self.buffers.row_ring.at[slot]
        left, right = (rows_ref, matrix.weights) if self.tiling.rows_on_left else (matrix.weights, rows_ref)
        own = pl.ds(self._offsets[self._row_axis], self._shape[0])
        left = left.at[own]
        if matrix.nibbles:
            scales, zeros = (ref if ref is None else ref.at[:, own] for ref in (matrix.scales, matrix.zeros))
            left = self._unpacked(matrix._replace(weights=left, scales=scales, zeros=zeros), right.dtype)
        elif left.dtype != right.dtype:
            left = _widened(left, right.dtype)
        return left, right

    def _unpacked(self, matrix: Matrix, dtype: jnp.dtype) -> Array:
        inputs = self.tiling.inputs
        runs = [
            weight_fragments(matrix, run, inputs, dtype, SUMS, self.interpret) for run in range(inputs // RUN)
        ]
        plgpu.commit_smem()  # the next copy reaches these buffers through the async proxy
        return jnp.concatenate(runs, axis=1)

    def _product(self, slot: Array, part: int) -> Array:
        left, right = self._operands(slot, part)
        if self._lacks_registers:
            product = jnp.dot(left[...], right[...].T, preferred_element_type=jnp.float32)
            plgpu.commit_smem()
            return product

        def multiply(product_ref: Ref) -> Array:
            plgpu.wgmma(product_ref, left, right.transpose((1, 0)))
            return product_ref[...]

        return pl.run_scoped(multiply, plgpu.ACC(self._shape, jnp.float32))

    def _store(self, result: Array, part: int) -> None:
        tiling, out = self.tiling, self.tile.refs.out
        if tiling.quantises:
            result, scales = scaled_for_fp8(result, 1 - self._row_axis, self._for_each_row)
            store(out.scales.at[self.tile.column * tiling.results + part, self._rows], scales)
        results_ref = self.buffers.results.at[self.warpgroup]
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # the last result is still leaving this buffer
        if tiling.rows_on_left:
            store(results_ref, result.astype(results_ref.dtype), swizzled=True)
        else:
            store(results_ref.transpose((1, 0)), turned(result, results_ref.dtype))
        plgpu.commit_smem()
        columns = pl.ds(tiling.margin + self.tile.first_output(part) + self._offsets[1], tiling.share[1])
        plgpu.copy_smem_to_gmem(results_ref, out.values.at[self.tile.split, self._rows, columns])


def _widened(weights_ref: Ref, dtype: jnp.dtype) -> Array:
    """Each lane reads four bytes at once, and trades two of them with its neighbour."""
    weights = plgpu.load(weights_ref, layout=plgpu.Layout.WGMMA_UPCAST_2X)
    plgpu.commit_smem()  # the next copy reaches this buffer through the async proxy
    weights = plgpu.layout_cast(weights, SUMS)
    if weights.dtype == jnp.float8_e4m3fn:  # the hardware widens it only to float16
        weights = weights.astype(jnp.float16)
        weights = weights if dtype == jnp.float16 else weights.astype(jnp.float32)
    return weights.astype(dtype)
