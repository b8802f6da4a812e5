"""The warpgroups of the GPU's matmul that compute: each sums its share of a tile, and stores it."""

import dataclasses
import functools
from collections.abc import Callable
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
from hybridserve.pallas_kernels.grouped_matmul.gpu_rows import Inputs
from hybridserve.pallas_kernels.grouped_matmul.gpu_tiling import Tiling
from hybridserve.pallas_kernels.grouped_matmul.operands import Matrix, scaled_for_fp8

_MATRIX = plgpu.Layout.WGMMA


class BlockRefs(NamedTuple):
    matrix: Matrix
    shared: Matrix | None
    """One more group, numbered after the others."""
    x: Inputs
    out: Inputs
    weight_ring: Ref
    row_ring: Ref
    results: Ref
    slot_filled: list[Ref]
    """For each part, the first with the rows. The second wait also keeps NVIDIA's assembler from starting
    a product before the last has left its registers, which would spill.
    """
    slot_freed: Ref

    def with_group[Result](self, group: Array, use: Callable[[Matrix, Array | int], Result]) -> Result:
        """Calls `use` with the matrix that holds a group, and the group's index in it."""
        if (shared := self.shared) is None:
            return use(self.matrix, group)
        is_shared = group == self.matrix.weights.shape[0]
        result: Result = lax.cond(is_shared, lambda: use(shared, 0), lambda: use(self.matrix, group))
        return result


class Tile(NamedTuple):
    group: Array
    first_row: Array
    column: Array
    split: Array
    steps: int
    turn: Array
    """How many buffers have passed through the ring before the tile's first."""

    def first_input(self, tiling: Tiling, step: Array | int) -> Array:
        return (self.split * self.steps + step) * tiling.inputs

    def first_output(self, tiling: Tiling, refs: BlockRefs, part: int) -> Array:
        """As a row of the weights."""
        if tiling.gated:
            return self.column * tiling.width + part * (refs.matrix.weights.shape[1] // 2)
        return (self.column * tiling.parts + part) * tiling.width

    def slot(self, refs: BlockRefs, step: Array) -> Array:
        return lax.rem(self.turn + step, refs.row_ring.shape[0])


@dataclasses.dataclass(frozen=True)
class Consumer:
    """A warpgroup at work on a tile. Its sums are [rows, outputs] if the rows are on the left."""

    tiling: Tiling
    refs: BlockRefs
    tile: Tile
    warpgroup: Array
    interpret: bool

    def run(self) -> None:
        sums = self._plain_sums() if self.refs.matrix.scales is None else self._scaled_sums()
        if nonlinearity := self.tiling.nonlinearity:
            sums = (
                [nonlinearity.of_parts(*sums)]
                if nonlinearity.gated
                else list(map(nonlinearity.of_parts, sums))
            )
        for part, result in enumerate(sums):
            self._store(result, self.tile.column * self.tiling.results + part)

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
        refs = self.refs

        def accumulate(*sum_refs: Ref) -> list[Array]:
            @pl.loop(0, self.tile.steps)
            def add_step(step: Array) -> None:
                slot = self.tile.slot(refs, step)
                for part, sum_ref in enumerate(sum_refs):
                    plgpu.barrier_wait(refs.slot_filled[part].at[slot])
                    left, right = self._operands(slot, part)
                    plgpu.wgmma(sum_ref, left, right.transpose((1, 0)))
                plgpu.wgmma_wait(0)
                plgpu.barrier_arrive(refs.slot_freed.at[slot])

            return [sum_ref[...] for sum_ref in sum_refs]

        return pl.run_scoped(accumulate, *[plgpu.ACC(self._shape, jnp.float32)] * self.tiling.parts)

    def _scaled_sums(self) -> list[Array]:
        """Each step's product is scaled and added in float32, since the matrix unit's FP8 sums are coarse."""
        refs, steps = self.refs, self.tile.steps
        type Carry = tuple[list[Array], tuple[list[Array], Array | None]]

        def add_step(step: Array, carry: Carry) -> Carry:
            (totals, (weight_scales, row_scales)), slot = carry, self.tile.slot(refs, step)
            next_scales = self._scales(jnp.minimum(step + 1, steps - 1))  # they load during this step
            sums = []
            for part, (total, scale) in enumerate(zip(totals, weight_scales, strict=True)):
                plgpu.barrier_wait(refs.slot_filled[part].at[slot])
                product = self._product(slot, part)
                if part == len(totals) - 1:
                    plgpu.barrier_arrive(refs.slot_freed.at[slot])
                factor = scale if row_scales is None else self._for_each_row(row_scales * scale)
                sums.append(total + product * factor)
            return sums, next_scales

        zeros = [plgpu.layout_cast(jnp.zeros(self._shape, jnp.float32), _MATRIX)] * self.tiling.parts
        return lax.fori_loop(0, steps, add_step, (zeros, self._scales(0)))[0]

    def _scales(self, step: Array | int) -> tuple[list[Array], Array | None]:
        """One for each part's weights, and those of the rows if they have any."""
        refs, tiling, tile = self.refs, self.tiling, self.tile
        outputs, inputs = block_of(refs.matrix.weights, refs.matrix.scales)
        block = lax.div(tile.first_input(tiling, step), inputs)

        def of_weights(matrix: Matrix, group: Array | int) -> list[Array]:
            firsts = (tile.first_output(tiling, refs, part) for part in range(tiling.parts))
            return [matrix.scales[group, lax.div(first, outputs), block] for first in firsts]

        weight_scales = refs.with_group(tile.group, of_weights)
        if refs.x.scales is None:
            return weight_scales, None
        return weight_scales, load(refs.x.scales.at[block, self._rows], _MATRIX.reduce(1 - self._row_axis))

    def _for_each_row(self, values: Array) -> Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(values, self._shape, (self._row_axis,)), _MATRIX)

    def _operands(self, slot: Array, part: int) -> tuple[Ref, Ref]:
        weights_ref, rows_ref = self.refs.weight_ring.at[slot, part], self.refs.row_ring.at[slot]
        left, right = (rows_ref, weights_ref) if self.tiling.rows_on_left else (weights_ref, rows_ref)
        return left.at[pl.ds(self._offsets[self._row_axis], self._shape[0])], right

    def _product(self, slot: Array, part: int) -> Array:
        left, right = self._operands(slot, part)
        if left.dtype != right.dtype:
            left = _widened(left, right.dtype)
        if self.interpret and jax.__version_info__ < (
            0,
            12,
        ):  # that interpreter cannot give `wgmma` registers
            product = jnp.dot(left[...], right[...].T, preferred_element_type=jnp.float32)
            plgpu.commit_smem()
            return product

        def multiply(product_ref: Ref) -> Array:
            plgpu.wgmma(product_ref, left, right.transpose((1, 0)))
            return product_ref[...]

        return pl.run_scoped(multiply, plgpu.ACC(self._shape, jnp.float32))

    def _store(self, result: Array, block: Array) -> None:
        """`block` counts the output's columns in parts."""
        tiling, out = self.tiling, self.refs.out
        if tiling.quantises:
            result, scales = scaled_for_fp8(result, 1 - self._row_axis, self._for_each_row)
            store(out.scales.at[block, self._rows], scales)
        results_ref = self.refs.results.at[self.warpgroup]
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # the last result is still leaving this buffer
        if tiling.rows_on_left:
            store(results_ref, result.astype(results_ref.dtype), swizzled=True)
        else:
            store(results_ref.transpose((1, 0)), _turned(result, results_ref.dtype))
        plgpu.commit_smem()
        columns = pl.ds(tiling.margin + block * tiling.width + self._offsets[1], tiling.share[1])
        plgpu.copy_smem_to_gmem(results_ref, out.values.at[self.tile.split, self._rows, columns])


def _widened(weights_ref: Ref, dtype: jnp.dtype) -> Array:
    """Each lane reads four bytes at once, and trades two of them with its neighbour."""
    weights = plgpu.load(weights_ref, layout=plgpu.Layout.WGMMA_UPCAST_2X)
    plgpu.commit_smem()  # the next copy reaches this buffer through the async proxy
    weights = plgpu.layout_cast(weights, _MATRIX)
    if weights.dtype == jnp.float8_e4m3fn:  # the hardware widens it only to float16
        weights = weights.astype(jnp.float16)
        weights = weights if dtype == jnp.float16 else weights.astype(jnp.float32)
    return weights.astype(dtype)


def _turned(result: Array, dtype: jnp.dtype) -> Array:
    """In the layout for a transposed store. Lanes can trade only numbers of two or four bytes."""
    turn = functools.partial(plgpu.layout_cast, new_layout=plgpu.Layout.WGMMA_TRANSPOSED)
    return turn(result).astype(dtype) if dtype.itemsize == 1 else turn(result.astype(dtype))
