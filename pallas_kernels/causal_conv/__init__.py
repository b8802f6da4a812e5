"""A short depthwise causal convolution followed by SiLU, which keeps its last inputs by slot.

    run(pool, x, inputs, weight, rows, slots, bias=None) -> (pool, parts)

    pool    a `StatePool` of `ConvShape.state`, in x's type, updated in place
    x       [T, inputs.width], the whole result of the layer's input projection
    inputs  a `ConvInputs`, which says where the channels lie in x, and which are then L2-normalised
    weight  [width, channels], float32; its last row multiplies the current token
    bias    [channels], float32, added before the SiLU
    parts   [T, the part's channels], for each of `inputs.parts`

It serves decode and prefill rows, and takes snapshots as the recurrences do. Windows are
`causal_conv_verify`'s, and must come here empty.
"""

from typing import Any

import numpy as np

from hybridserve.pallas_kernels.common.examples import DECODES, Scenario, crowded
from hybridserve.pallas_kernels.common.gpus import Gpu
from hybridserve.pallas_kernels.common.op import Op, Work
from hybridserve.pallas_kernels.common.shapes import ConvShape


def _example(shape: ConvShape, scenario: Scenario) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    pool, slots = scenario.states(rng, shape.state, shape.dtype, shape.page)
    x = rng.standard_normal((scenario.padded_tokens, shape.inputs.width), np.float32)
    weight = rng.standard_normal((shape.width, shape.channels), np.float32)
    bias = [rng.standard_normal(shape.channels, np.float32)] * shape.bias
    return pool, scenario.activations(x, shape.dtype), shape.inputs, weight, scenario.layout(), slots, *bias


def _work(shape: ConvShape, scenario: Scenario) -> Work:
    rows = scenario.of_kind("decode", "prefill")
    tokens = sum(row.length for row in rows)
    vectors = 2 * tokens + 2 * len(rows) * (shape.width - 1)
    return Work(
        2 * tokens * shape.width * shape.channels, vectors * shape.channels * np.dtype(shape.dtype).itemsize
    )


def gpu_checks(shape: ConvShape, gpu: Gpu) -> list[tuple[ConvShape, Scenario]]:
    return [(shape, DECODES), (shape, crowded(256))]


OP = Op("causal_conv", _example, _work, serves=("decode", "prefill"), gpu_checks=gpu_checks)
