"""Finds the steps that the start-up check needs, since the GPU's matmul is tiled by a step's size."""

import dataclasses
from collections.abc import Callable, Hashable

from hybridserve.pallas_kernels.common.examples import Scenario, padded
from hybridserve.pallas_kernels.common.gpus import Gpu
from hybridserve.pallas_kernels.common.shapes import MatmulShape
from hybridserve.pallas_kernels.grouped_matmul.gpu_tiling import MOST_OUTPUTS, Launch, Tiling, choose_tiling
from hybridserve.pallas_kernels.grouped_matmul.operands import (
    Fp8Activations,
    Nonlinearity,
    abstract_matrix,
)

_TOKENS = [1 << power for power in range(14)]


def path_of(
    shape: MatmulShape,
    rows: int,
    tile: int,
    gpu: Gpu,
    nonlinearity: Nonlinearity | None = None,
    then: Fp8Activations | None = None,
) -> Tiling:
    """The tiling for these rows. Any number of splits over one takes the same path, so all count as two."""
    matrix = abstract_matrix(shape)
    launch = Launch(tile, MOST_OUTPUTS, shape.dtype, gpu, interpret=False)
    tiling = choose_tiling(matrix, -(-rows // tile), launch, nonlinearity, then)
    return dataclasses.replace(tiling, splits=min(tiling.splits, 2))


def steps_for(paths: Callable[[int], set[Hashable]]) -> list[Scenario]:
    """The smallest step that takes each path. `paths` gives those that a number of tokens takes."""
    smallest = {path: tokens for tokens in reversed(_TOKENS) for path in paths(tokens)}
    return [padded(tokens) for tokens in sorted(set(smallest.values()))]
