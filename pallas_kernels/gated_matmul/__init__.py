"""An MLP's two input projections and its activation, for a long prefill.

    run(weight, x) -> out

    weight  [2 * width, inputs], in x's type: the gate's rows, and then the other projection's
    x       [T, inputs]
    out     [T, width], which is silu(x @ gate.T) * (x @ up.T), accumulated in float32

The two products never reach memory. They would be the most bytes that a prefill moves outside its matmuls.
"""

from typing import Any

import numpy as np

from hybridserve.pallas_kernels.common.examples import Scenario, prefill, random_weights
from hybridserve.pallas_kernels.common.gpus import Gpu
from hybridserve.pallas_kernels.common.op import Op, Work
from hybridserve.pallas_kernels.common.shapes import ProjectionShape

TILE = 128
"""The tokens, and the outputs, that a block computes at a time."""
_FEWEST_TILES = 1024
"""About eight for each core, so that few cores are idle during the last."""


def suits(shape: ProjectionShape) -> bool:
    return shape.gated and shape.dtype != "float32" and shape.width % TILE == 0 and shape.inputs % 64 == 0


def fills_a_gpu(shape: ProjectionShape, tokens: int) -> bool:
    """Otherwise a library's matmul, which has tiles of many sizes, is the better choice."""
    return tokens % (2 * TILE) == 0 and (tokens // TILE) * (shape.width // TILE) >= _FEWEST_TILES


def _tokens(scenario: Scenario) -> int:
    """At least a tile for both blocks that share a copy."""
    return max(scenario.padded_tokens, 2 * TILE)


def _example(shape: ProjectionShape, scenario: Scenario) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((_tokens(scenario), shape.inputs), np.float32).astype(shape.dtype)
    return random_weights(rng, shape.outputs, shape.inputs, shape.dtype), x


def _work(shape: ProjectionShape, scenario: Scenario) -> Work:
    tokens, weights = _tokens(scenario), shape.outputs * shape.inputs
    moved = weights + tokens * (shape.inputs + shape.width)
    return Work(2 * tokens * weights, moved * np.dtype(shape.dtype).itemsize)


def _live_outputs(scenario: Scenario) -> np.ndarray:
    return np.ones(_tokens(scenario), bool)


def _gpu_checks(shape: ProjectionShape, gpu: Gpu) -> list[tuple[ProjectionShape, Scenario]]:
    """Enough tiles that blocks go on to a second, with the ring and the barriers as the first left them."""
    return [(shape, prefill(6 * TILE))]


OP = Op(
    "gated_matmul",
    _example,
    _work,
    serves=("prefill",),
    live_outputs=_live_outputs,
    gpu_only=True,
    hopper_only=True,
    gpu_checks=_gpu_checks,
)
