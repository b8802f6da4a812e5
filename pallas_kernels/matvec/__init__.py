"""Projects a few tokens, with the norm before the product, and the activation or the residual after it.

    run(weight, x, norm, residual, activation) -> out

    weight      [outputs, inputs], in x's type
    x           [T, inputs], with T at most MOST_TOKENS
    norm        None, or the `Norm` that x passes through first
    residual    None, or [T, width] to add to the result
    activation  None, or `SwiGlu()`: the first half of the outputs gates the second
    out         [T, width], in x's type, accumulated in float32. With an activation, width is outputs // 2.

So few tokens are bound by reading the weights, and each step beside the product would cost a launch.
"""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from hybridserve.pallas_kernels.common.examples import Scenario, random_weights
from hybridserve.pallas_kernels.common.op import Op, Work
from hybridserve.pallas_kernels.common.shapes import ProjectionShape

MOST_TOKENS = 4
"""One request's verify window. With more, the arithmetic needs a matrix unit."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Norm:
    """An RMS norm, which multiplies by `offset + scale`."""

    scale: Float[Array, "inputs"]
    eps: float = dataclasses.field(metadata={"static": True})
    offset: float = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class SwiGlu:
    """`silu(gate) * up`."""


def suits(shape: ProjectionShape) -> bool:
    """Whether the weights divide into runs of 1,024, each made of whole 128-byte lines of 2 to 16 rows."""
    return shape.inputs % 64 == 0 and shape.width * math.gcd(shape.inputs, 512) % 1024 == 0


def _tokens(scenario: Scenario) -> int:
    """A mixed scenario stands for a lone decode, so that the start-up check covers both ends."""
    return 1 if scenario.of_kind("prefill") else min(scenario.padded_tokens, MOST_TOKENS)


def _example(shape: ProjectionShape, scenario: Scenario) -> tuple[Any, ...]:
    rng, tokens = np.random.default_rng(0), _tokens(scenario)
    x, residual = (
        rng.standard_normal((tokens, size), np.float32).astype(shape.dtype)
        for size in (shape.inputs, shape.width)
    )
    scale: Any = rng.uniform(-0.5, 0.5, shape.inputs).astype(np.float32)
    weight = random_weights(rng, shape.outputs, shape.inputs, shape.dtype)
    return weight, 3 * x, Norm(scale, eps=0.5, offset=1.0), residual, SwiGlu() if shape.gated else None


def _work(shape: ProjectionShape, scenario: Scenario) -> Work:
    weights = shape.outputs * shape.inputs
    return Work(2 * _tokens(scenario) * weights, weights * np.dtype(shape.dtype).itemsize)


def _live_outputs(scenario: Scenario) -> np.ndarray:
    return np.ones(_tokens(scenario), bool)


OP = Op("matvec", _example, _work, serves=("decode", "window"), live_outputs=_live_outputs, gpu_only=True)
