"""What the GPU's two matmul kernels share: which tiles a block takes, and how a tile's sums are finished."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from hybridserve.pallas_kernels.common.mosaic_gpu import load, unravel
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.grouped_matmul.blocks import block_of
from hybridserve.pallas_kernels.grouped_matmul.gpu_fragments import shortfall
from hybridserve.pallas_kernels.grouped_matmul.gpu_rows import Inputs
from hybridserve.pallas_kernels.grouped_matmul.gpu_tiling import Tiling
from hybridserve.pallas_kernels.grouped_matmul.operands import Matrix

SUMS = plgpu.Layout.WGMMA
"""Both `wgmma` and `mma` hold their sums so."""
_BAND = 16
"""The blocks that run together cover this many tiles of rows, so that both operands come from the cache."""


class Plan(NamedTuple):
    """Which of the rows' tiles to visit, and the group of each. Without one, all are of the only group."""

    total: Int[Array, "1"]
    group: Int[Array, "visits"]


class Grid(NamedTuple):
    """How many tiles a call has each way."""

    visits: int
    """The most that a plan may have."""
    columns: int
    splits: int
    steps: int
    """Of each split. The last may have fewer."""

    @classmethod
    def of(cls, matrix: Matrix, x: Inputs, tiling: Tiling) -> "Grid":
        visits, steps = pl.cdiv(len(x.values), tiling.rows), pl.cdiv(matrix.inputs, tiling.inputs)
        columns = pl.cdiv(matrix.weights.shape[1], tiling.width * tiling.parts)
        return cls(visits, columns, tiling.splits, pl.cdiv(steps, tiling.splits))

    @property
    def tiles(self) -> int:
        return self.visits * self.columns * self.splits


def room_for_results(matrix: Matrix, grid: Grid, tiling: Tiling, dtype: DTypeLike) -> Inputs:
    """The values are [splits, rows, outputs]."""
    rows, outputs = grid.visits * tiling.rows, matrix.weights.shape[1] // (1 + tiling.gated)
    return Inputs(
        jax.ShapeDtypeStruct((tiling.splits, rows, tiling.margin + outputs), dtype),
        jax.ShapeDtypeStruct((outputs // tiling.width, rows), jnp.float32) if tiling.quantises else None,
    )


def room_for_a_part(matrix: Matrix, tiling: Tiling) -> Matrix:
    """The shapes of what a step copies of the matrix, for each part."""
    columns = tiling.inputs * matrix.weights.shape[2] // matrix.inputs
    weights = jax.ShapeDtypeStruct((tiling.width, columns), matrix.weights.dtype)
    if not matrix.nibbles:
        return Matrix(weights)
    shape = pl.cdiv(tiling.inputs, matrix.group_size), tiling.width
    scales, zeros = jax.tree.map(
        lambda each: jax.ShapeDtypeStruct(shape, each.dtype), (matrix.scales, matrix.zeros)
    )
    return Matrix(weights, scales, zeros=zeros, nibbles=matrix.nibbles)


class Refs(NamedTuple):
    """The arrays in global memory."""

    plan: Plan | None
    matrix: Matrix
    shared: Matrix | None
    """One more group, numbered after the others."""
    x: Inputs
    out: Inputs


class Tile(NamedTuple):
    tiling: Tiling
    refs: Refs
    group: Array | int
    first_row: Array
    column: Array
    split: Array
    steps: int
    turn: Array | int
    """How many steps the block has taken before the tile's first."""

    def with_group[Result](self, use: Callable[[Matrix, Array | int], Result]) -> Result:
        """Calls `use` with the matrix that holds the tile's group, and the group's index in it."""
        matrix, shared = self.refs.matrix, self.refs.shared
        if shared is None:
            return use(matrix, self.group)
        is_shared = self.group == matrix.weights.shape[0]
        result: Result = lax.cond(is_shared, lambda: use(shared, 0), lambda: use(matrix, self.group))
        return result

    def first_input(self, step: Array | int) -> Array:
        first, overlap = (self.split * self.steps + step) * self.tiling.inputs, self.input_overlap(step)
        return first if overlap is None else first - overlap

    def input_overlap(self, step: Array | int) -> Array | None:
        """If the inputs do not divide into steps, the last step starts early, by this many."""
        inputs, each = self.refs.matrix.inputs, self.tiling.inputs
        return jnp.maximum((self.split * self.steps + step + 1) * each - inputs, 0) if inputs % each else None

    def first_output(self, part: int) -> Array:
        """As a row of the weights."""
        first, overlap = self._unshifted(part), self.output_overlap(part)
        first = first if overlap is None else first - overlap
        return first + part * self._outputs if self.tiling.gated else first

    def output_overlap(self, part: int) -> Array | None:
        """If the outputs do not divide into tiles, the last tile starts early, by this many."""
        width, is_ragged = self.tiling.width, self._outputs % (self.tiling.width * self.tiling.results)
        return jnp.maximum(self._unshifted(part) + width - self._outputs, 0) if is_ragged else None

    @property
    def _outputs(self) -> int:
        return int(self.refs.matrix.weights.shape[1]) // (1 + self.tiling.gated)

    def _unshifted(self, part: int) -> Array:
        return (
            self.column if self.tiling.gated else self.column * self.tiling.parts + part
        ) * self.tiling.width

    def copies(
        self, matrix: Matrix, group: Array | int, step: Array, part: int, room: Matrix
    ) -> list[tuple[Ref, Ref]]:
        """The (source, target) of what a step reads of the matrix for a part. `room` holds the targets."""
        first, outputs = self.first_input(step), pl.ds(self.first_output(part), self.tiling.width)
        columns = pl.ds(lax.div(first, 2) if matrix.nibbles else first, room.weights.shape[1])
        copies = [(matrix.weights.at[group, outputs, columns], room.weights)]
        for source, target in (matrix.scales, room.scales), (matrix.zeros, room.zeros):
            if target is not None:
                groups = pl.ds(lax.div(first, matrix.group_size), target.shape[0])
                copies.append((source.at[group, groups, outputs], target))
        return copies

    def block_scales(self, step: Array | int) -> list[Array]:
        """For each part, the scale that a step's eight-bit weights share."""
        outputs, inputs = block_of(self.refs.matrix.weights, self.refs.matrix.scales)
        block = lax.div(self.first_input(step), inputs)

        def of_parts(matrix: Matrix, group: Array | int) -> list[Array]:
            firsts = map(self.first_output, range(self.tiling.parts))
            return [matrix.scales[group, lax.div(first, outputs), block] for first in firsts]

        return self.with_group(of_parts)

    def row_scales(self, offset: Array | int, count: int) -> list[Array] | None:
        """For each part, those of `count` outputs from `offset` on."""

        def of_parts(matrix: Matrix, group: Array | int) -> list[Array]:
            outputs = (pl.ds(self.first_output(part) + offset, count) for part in range(self.tiling.parts))
            return [load(matrix.row_scales.at[group, each], SUMS.reduce(1)) for each in outputs]

        return None if self.refs.matrix.row_scales is None else self.with_group(of_parts)

    def results(self, sums: list[Array], row_scales: list[Array] | None) -> list[Array]:
        """What is to be stored, from each part's sums. If they have scales, the outputs are their rows."""
        if (factor := shortfall(self.refs.matrix)) != 1:
            sums = [each * factor for each in sums]
        if row_scales:
            spread = (lax.broadcast_in_dim(each, sums[0].shape, (0,)) for each in row_scales)
            sums = [each * plgpu.layout_cast(scales, SUMS) for each, scales in zip(sums, spread, strict=True)]
        if (nonlinearity := self.tiling.nonlinearity) is None:
            return sums
        return (
            [nonlinearity.of_parts(*sums)] if nonlinearity.gated else list(map(nonlinearity.of_parts, sums))
        )


def for_each_tile(tiling: Tiling, refs: Refs, grid: Grid, blocks: int, work: Callable[[Tile], None]) -> Array:
    """Gives `work` this block's tiles, and returns how many steps they had."""
    block, visits = lax.axis_index("block"), refs.plan.total[0] if refs.plan else jnp.int32(grid.visits)
    per_visit = grid.columns * grid.splits
    tiles = visits * per_visit

    def take(number: Array, turn: Array | int) -> None:
        band, within = unravel(number, (_BAND * per_visit,))
        height = jnp.minimum(visits - band * _BAND, _BAND)
        visit = band * _BAND + lax.rem(within, height)
        column, split = unravel(lax.div(within, height), (grid.splits,))
        group = refs.plan.group[visit] if refs.plan else jnp.int32(0)
        work(Tile(tiling, refs, group, visit * tiling.rows, column, split, grid.steps, turn * grid.steps))

    if blocks == grid.tiles and not tiling.wgmma:  # a loop would hold its constants in registers
        pl.when(block < tiles)(lambda: take(block, 0))
        return jnp.where(block < tiles, grid.steps, 0)
    # Every round has as many tiles, since a last round of only a few could not use the memory's bandwidth.
    rounds = jnp.maximum(pl.cdiv(tiles, blocks), 1)
    busy = jnp.maximum(pl.cdiv(tiles, rounds), 1)
    own_tiles = jnp.where(block < busy, pl.cdiv(tiles - block, busy), 0)
    pl.loop(0, own_tiles)(lambda turn: take(turn * busy + block, turn))
    return own_tiles * grid.steps


def turned(result: Array, dtype: jnp.dtype) -> Array:
    """In the layout for a transposed store. Lanes can trade only numbers of two or four bytes."""
    turn = functools.partial(plgpu.layout_cast, new_layout=plgpu.Layout.WGMMA_TRANSPOSED)
    return turn(result).astype(dtype) if dtype.itemsize == 1 else turn(result.astype(dtype))
