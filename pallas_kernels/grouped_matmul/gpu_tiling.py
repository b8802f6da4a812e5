"""How the GPU's matmul divides its work into tiles, and a tile among warpgroups."""

import dataclasses
import math
from typing import NamedTuple

import jax

from hybridserve.pallas_kernels.common.gpus import Gpu
from hybridserve.pallas_kernels.grouped_matmul.blocks import block_of
from hybridserve.pallas_kernels.grouped_matmul.gpu_fragments import RUN
from hybridserve.pallas_kernels.grouped_matmul.operands import Fp8Activations, Matrix, Nonlinearity

WGMMA_ROWS = 64
"""Of `wgmma`'s left operand."""
FEWEST_ROWS = 8
"""Of its right operand."""
MOST_ROWS, MOST_OUTPUTS = 128, 256
_MOST_MMA_ROWS = 64
"""A warp's 64 outputs of so many rows fill half of its registers."""
_FEW_ROWS = 16
"""A tile of no more is bound by reading and unpacking its weights."""
_WIDEST = 128
_NARROWEST_COPY = 16
"""The 16-bit columns that the smallest swizzle spans."""
_FEWEST_STEPS = 4
"""A shorter share of the inputs would not repay the cost of storing and adding its sum."""
_FEWEST_GATED_SPLITS = {True: 4, False: 8}
"""With `wgmma` and without. Fewer would not repay the launches that the nonlinearity then takes."""


class Launch(NamedTuple):
    """What all the matmuls of an op share."""

    rows: int
    """Of a tile."""
    most_outputs: int
    dtype: jax.typing.DTypeLike
    """Of the results."""
    gpu: Gpu
    interpret: bool

    @property
    def cores(self) -> int:
        """The interpreter runs blocks one after another, so more would only cost time."""
        return 1 if self.interpret else self.gpu.cores


@dataclasses.dataclass(frozen=True)
class Tiling:
    rows: int
    width: int
    """The outputs of one part."""
    parts: int
    """A gate and what it gates, or else neighbouring outputs. Each has a sum of its own."""
    inputs: int
    """Of one step. For eight-bit weights it lies within one block of scales."""
    splits: int
    """How many blocks share a tile's steps, each writing a sum of its own."""
    rows_on_left: bool
    """Whether the rows are `wgmma`'s left operand, and so what the warpgroups divide. Otherwise the weights
    are. Only the right operand may have as few as 8 rows, and only the left may be widened in registers.
    """
    wgmma: bool = True
    """Whether Hopper's kernel multiplies. Otherwise `mma` does, with the weights on the left."""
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


def takes_wgmma(matrix: Matrix, gpu: Gpu, rows: int, parts: int = 1) -> bool:
    """For tiles of so many rows. With scales by output, `mma` is as good until the product is the bound."""
    outputs = matrix.weights.shape[1] // parts
    if not gpu.wgmma or outputs % WGMMA_ROWS or matrix.inputs % WGMMA_ROWS:
        return False
    return not matrix.has_scales_by_output or (rows > _MOST_MMA_ROWS and outputs >= _WIDEST)


def tallest_tile(matrix: Matrix, gpu: Gpu, parts: int = 1) -> int:
    return MOST_ROWS if takes_wgmma(matrix, gpu, MOST_ROWS, parts) else _MOST_MMA_ROWS


def blocks_per_core(rows: int) -> int:
    """Of the `mma` kernel, whose registers allow this many."""
    return 3 if rows <= _FEW_ROWS else 2


def choose_tiling(
    matrix: Matrix,
    visits: int,
    launch: Launch,
    nonlinearity: Nonlinearity | None,
    then: Fp8Activations | None,
) -> Tiling:
    """The tiling has the nonlinearity, and quantises for the next matmul, only where that is the faster."""
    wgmma = takes_wgmma(matrix, launch.gpu, launch.rows, nonlinearity.parts if nonlinearity else 1)
    tiling_with = _wgmma_tiling if wgmma else _mma_tiling
    if nonlinearity:
        fused = tiling_with(matrix, visits, launch, nonlinearity)
        # Widened weights, and a product that awaits its scale, take the registers of a second sum.
        crowded = (
            fused.gated and matrix.has_block_scales and not fused.rows_on_left and launch.rows > WGMMA_ROWS
        )
        if fused.splits < _FEWEST_GATED_SPLITS[wgmma] and not crowded:
            quantises = bool(then and matrix.activations) and then == Fp8Activations(fused.width)
            return dataclasses.replace(fused, splits=1, quantises=quantises)
    return tiling_with(matrix, visits, launch, None)


def _wgmma_tiling(matrix: Matrix, visits: int, launch: Launch, nonlinearity: Nonlinearity | None) -> Tiling:
    parts = nonlinearity.parts if nonlinearity else 1
    outputs, inputs = matrix.weights.shape[1] // parts, matrix.inputs
    rows_on_left = launch.rows >= WGMMA_ROWS and (matrix.is_plain or matrix.activations is not None)
    if matrix.has_scales_by_output:
        width, step = _WIDEST, _shortest_step(matrix)
    elif matrix.has_block_scales:
        width, step = (math.gcd(side, _WIDEST) for side in block_of(matrix.weights, matrix.scales))
    elif rows_on_left:
        width, step = math.gcd(outputs, _WIDEST), WGMMA_ROWS
    else:
        width, step = math.gcd(outputs, _WIDEST // parts), math.gcd(inputs, _WIDEST)

    tiles, steps = visits * -(-outputs // width), inputs // step
    # A tile twice as wide reads its rows half as often, which pays once every core has several.
    has_room = (
        outputs >= 2 * width if matrix.has_scales_by_output else rows_on_left and not outputs % (2 * width)
    )
    if has_room and parts == 1 and 2 * width <= launch.most_outputs:
        parts += tiles >= 4 * launch.cores
    most_splits = _most_splits(launch.cores, tiles, steps)
    splits = max(count for count in range(1, most_splits + 1) if steps % count == 0)
    return Tiling(launch.rows, width, parts, step, splits, rows_on_left, nonlinearity=nonlinearity)


def _mma_tiling(matrix: Matrix, visits: int, launch: Launch, nonlinearity: Nonlinearity | None) -> Tiling:
    parts, is_short = nonlinearity.parts if nonlinearity else 1, launch.rows <= _FEW_ROWS
    outputs, blocks = matrix.weights.shape[1] // parts, launch.cores * blocks_per_core(launch.rows)
    widest = _WIDEST if outputs >= _WIDEST else WGMMA_ROWS
    if matrix.has_block_scales:
        widest = math.gcd(block_of(matrix.weights, matrix.scales)[0], widest)
    width = min(widest, _WIDEST // parts)
    tiles = visits * -(-outputs // width)
    # A tile twice as wide reads its rows half as often, which pays if it leaves no core short of blocks.
    # Experts that have so many rows are many.
    are_many = tiles >= 2 * blocks or matrix.weights.shape[0] > 1
    can_widen = outputs >= 2 * width and 2 * width * parts <= launch.most_outputs
    # A B200's assembler needs more registers than there are for a wide gate of four-bit weights.
    would_spill = launch.gpu.capability[0] == 10 and parts == 2 and matrix.nibbles is not None
    if are_many and can_widen and not would_spill and launch.rows == _MOST_MMA_ROWS:
        width, parts, tiles = min(parts * width, widest), 2, tiles // 2
    step = _shortest_step(matrix) if is_short else RUN  # taller tiles have no room for more
    steps = -(-matrix.inputs // step)
    steps_each = -(-steps // _most_splits(blocks, tiles, steps))
    return Tiling(launch.rows, width, parts, step, -(-steps // steps_each), False, False, nonlinearity)


def _shortest_step(matrix: Matrix) -> int:
    """If it can, it reads 64 bytes of each output's weights, which is what memory delivers at a time."""
    return 2 * RUN if matrix.nibbles and matrix.inputs % (2 * RUN) == 0 else RUN


def _most_splits(blocks: int, tiles: int, steps: int) -> int:
    """A small batch has too few tiles to fill the device, so its inputs are split between blocks."""
    return max(1, min(blocks // tiles, steps // _FEWEST_STEPS))
