"""The causal convolution for windows of drafts.

    run(pool, x, weight, windows, bias=None) -> (pool, out)

The arguments are `causal_conv`'s, with [R, 2W] for T, as `Windows` explains. The accepted tokens have
outputs too, since the recurrence that follows has yet to fold them in.
"""

from typing import Any

import numpy as np

from hybridserve.pallas_kernels.common.examples import Scenario
from hybridserve.pallas_kernels.common.op import Op, Work
from hybridserve.pallas_kernels.common.shapes import ConvShape


def _example(shape: ConvShape, scenario: Scenario) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    pool, slots = scenario.states(rng, shape.state, shape.dtype, shape.page)
    x = rng.standard_normal((scenario.window_mask().size, shape.channels), np.float32)
    weight = rng.standard_normal((shape.width, shape.channels), np.float32)
    bias = [rng.standard_normal(shape.channels, np.float32)] * shape.bias
    return pool, scenario.window_activations(x, shape.dtype), weight, scenario.windows(slots), *bias


def _work(shape: ConvShape, scenario: Scenario) -> Work:
    tokens = int(scenario.window_mask().sum())
    vectors = 2 * tokens + 2 * len(scenario.of_kind("window")) * (shape.width - 1)
    return Work(
        2 * tokens * shape.width * shape.channels, vectors * shape.channels * np.dtype(shape.dtype).itemsize
    )


OP = Op("causal_conv_verify", _example, _work, serves=("window",), live_outputs=Scenario.window_mask)
