"""A router: it scores the experts for each token, chooses the best, and says how much each counts.

    run(kernel, bias, x, live, router) -> routing

    kernel   [experts, hidden], and one more row for the shared expert if that has a gate
    bias     float32 [experts] for a sigmoid router, and otherwise None
    x        [T, hidden]
    live     int32 [T], which is 0 for padding
    router   a `RouterShape`
    routing  a `Routing`, with the best expert first. Of equals, the lower number is the better.

Logits are float32. Padding chooses `experts`, which is no expert, and its weights are arbitrary.
"""

from typing import Any

import numpy as np

from hybridserve.pallas_kernels.common.examples import MIXED, Scenario, padded
from hybridserve.pallas_kernels.common.gpus import Gpu
from hybridserve.pallas_kernels.common.op import Op, Work
from hybridserve.pallas_kernels.common.shapes import RouterShape


def _example(shape: RouterShape, scenario: Scenario) -> tuple[Any, ...]:
    """Logits lie on a grid, so they are exact in any order of summing, and a softmax router meets ties."""
    rng, step = np.random.default_rng(0), 2.0 ** -(shape.hidden.bit_length() // 2)
    kernel = step * rng.integers(-1, 2, (shape.experts + shape.shared_gate, shape.hidden))
    bias = rng.uniform(-0.2, 0.2, shape.experts).astype(np.float32) if shape.sigmoid else None
    x = scenario.activations(rng.integers(-2, 3, (scenario.padded_tokens, shape.hidden)), shape.weight_dtype)
    live = scenario.mask("decode", "window", "prefill").astype(np.int32)
    return kernel.astype(shape.weight_dtype), bias, x, live, shape


def _work(shape: RouterShape, scenario: Scenario) -> Work:
    tokens, itemsize = scenario.padded_tokens, np.dtype(shape.weight_dtype).itemsize
    return Work(2 * tokens * shape.experts * shape.hidden, (tokens + shape.experts) * shape.hidden * itemsize)


def _gpu_checks(shape: RouterShape, gpu: Gpu) -> list[tuple[RouterShape, Scenario]]:
    """A block takes one, two or four tokens."""
    return [(shape, scenario) for scenario in (padded(1), padded(2), MIXED)]


OP = Op(
    "select_experts",
    _example,
    _work,
    serves=("decode", "window", "prefill"),
    gpu_only=True,
    gpu_checks=_gpu_checks,
)
