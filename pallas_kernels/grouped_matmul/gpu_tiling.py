"""How the GPU's matmul divides its work into tiles, and a tile among warpgroups."""

import dataclasses
import math
from typing import NamedTuple

import jax

from hybridserve.pallas_kernels.common.mosaic_gpu import core_count
from hybridserve.pallas_kernels.grouped_matmul.blocks import block_of
from hybridserve.pallas_kernels.grouped_matmul.operands import Fp8Activations, Matrix, Nonlinearity

WGMMA_ROWS = 64
"""Of `wgmma`'s left operand."""
FEWEST_ROWS = 8
"""Of its right operand."""
MOST_ROWS, MOST_OUTPUTS = 128, 256
_WIDEST = 128
_NARROWEST_COPY = 16
"""The 16-bit columns that the smallest swizzle spans."""
_FEWEST_STEPS = 4
"""A shorter share of the inputs would not repay the cost of storing and adding its sum."""
_FEWEST_GATED_SPLITS = 4
"""Fewer would not repay the launches that the nonlinearity then takes."""


class Launch(NamedTuple):
    """What all the matmuls of an op share."""

    rows: int
    """Of a tile."""
    most_outputs: int
    dtype: jax.typing.DTypeLike
    """The model's."""
    interpret: bool

    @property
    def cores(self) -> int:
        """The interpreter runs blocks one after another, so more would only cost time."""
        return 1 if self.interpret else core_count()


@dataclasses.dataclass(frozen=True)
class Tiling:
    rows: int
    width: int
    """The outputs of one part."""
    parts: int
    """A gate and what it gates, or else neighbouring outputs. Each has a sum of its own."""
    inputs: int
    """Of one step, which lies within one block of scales."""
    splits: int
    """How many blocks share a tile's steps, each writing a sum of its own."""
    rows_on_left: bool
    """Whether the rows are `wgmma`'s left operand, and so what the warpgroups divide. Otherwise the weights
    are. Only the right operand may have as few as 8 rows, and only the left may be widened in registers.
    """
    nonlinearity: Nonlinearity | None = None
    quantises: bool = False
    """Whether a tile's results are stored in FP8, as one block of the next matmul's inputs."""
    margin: int = 0
    """The output's columns before the product's."""

    def with_margin(self, margin: int) -> "Tiling":
        """Unchanged if the results would then start inside one of the copy engine's tiles."""
        return self if margin % _NARROWEST_COPY else dataclasses.replace(self, margin=margin)

    @property
    def gated(self) -> bool:
        return bool(self.nonlinearity and self.nonlinearity.gated)

    @property
    def results(self) -> int:
        """The parts that a tile stores."""
        return 1 if self.gated else self.parts

    @property
    def consumers(self) -> int:
        if self.rows_on_left:
            return self.rows // WGMMA_ROWS
        return 1 if self.quantises else self.width // WGMMA_ROWS  # one must see all of a block to scale it

    @property
    def share(self) -> tuple[int, int]:
        """A warpgroup's rows and outputs of one part."""
        return (WGMMA_ROWS, self.width) if self.rows_on_left else (self.rows, self.width // self.consumers)


def choose_tiling(
    matrix: Matrix,
    visits: int,
    launch: Launch,
    nonlinearity: Nonlinearity | None,
    then: Fp8Activations | None,
) -> Tiling:
    """The tiling has the nonlinearity, and quantises for the next matmul, only where that is the faster."""
    if nonlinearity:
        fused = _tiling(matrix, visits, launch, nonlinearity)
        # Widened weights take the registers that a second sum would need.
        crowded = fused.gated and not fused.rows_on_left and launch.rows > WGMMA_ROWS
        if fused.splits < _FEWEST_GATED_SPLITS and not crowded:
            quantises = bool(then and matrix.activations) and then == Fp8Activations(fused.width)
            return dataclasses.replace(fused, splits=1, quantises=quantises)
    return _tiling(matrix, visits, launch, None)


def _tiling(matrix: Matrix, visits: int, launch: Launch, nonlinearity: Nonlinearity | None) -> Tiling:
    weights, scales, activations = matrix.weights, matrix.scales, matrix.activations
    parts = nonlinearity.parts if nonlinearity else 1
    outputs, inputs = weights.shape[1] // parts, weights.shape[2]
    rows_on_left = launch.rows >= WGMMA_ROWS and (scales is None or activations is not None)
    if scales is not None:
        width, step = (math.gcd(side, _WIDEST) for side in block_of(weights, scales))
    elif rows_on_left:
        width, step = math.gcd(outputs, _WIDEST), WGMMA_ROWS
    else:
        width, step = math.gcd(outputs, _WIDEST // parts), math.gcd(inputs, _WIDEST)

    tiles = visits * (outputs // width)
    # A tile twice as wide reads its rows half as often, which pays once every core has several.
    if rows_on_left and parts == 1 and 2 * width <= launch.most_outputs and outputs % (2 * width) == 0:
        parts += tiles >= 4 * launch.cores
    # A small batch has too few tiles to fill the device, so its inputs are split between cores.
    steps = inputs // step
    most_splits = max(1, min(launch.cores // tiles, steps // _FEWEST_STEPS))
    splits = max(count for count in range(1, most_splits + 1) if steps % count == 0)
    return Tiling(launch.rows, width, parts, step, splits, rows_on_left, nonlinearity)
