"""Multiplies each run of rows by its own group's weights: routed experts, or with one group a dense layer.

    run(weights, scales, x, sizes) -> out

    weights  [groups, outputs, inputs], in x's type, float8_e4m3fn or int8
    scales   None, or float32 [groups, outputs // block[0], inputs // block[1]]
    x        [M, inputs], sorted by group
    sizes    int32 [groups], the rows of each group, which add up to at most M
    out      [M, outputs], in x's type, accumulated in float32

A weight stands for its stored value times its block's scale. Only groups that have rows are read. Rows
past the last group's may hold anything in `x`, and are arbitrary in `out`.
"""

from typing import Any

import numpy as np

from hybridserve.pallas_kernels.common.examples import Scenario
from hybridserve.pallas_kernels.common.op import Op, Work
from hybridserve.pallas_kernels.common.shapes import MatmulShape

_EXAMPLE_WEIGHTS = 1 << 25
"""An example has fewer groups than its shape if it would otherwise hold more weights than this."""


def _sizes(shape: MatmulShape, scenario: Scenario) -> np.ndarray:
    """The scenario's rows take every other group in turn, so the first group and some later ones are idle."""
    groups = min(shape.groups, max(4, _EXAMPLE_WEIGHTS // (shape.outputs * shape.inputs)))
    sizes = np.zeros(groups, np.int32)
    for index, row in enumerate(scenario.rows):
        sizes[(2 * index + 1) % groups] += row.length
    return sizes


def _live_outputs(scenario: Scenario) -> np.ndarray:
    return np.arange(scenario.padded_tokens) < sum(row.length for row in scenario.rows)


def _example(shape: MatmulShape, scenario: Scenario) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    sizes = _sizes(shape, scenario)
    is_integer = shape.weight_dtype == "int8"
    weights = np.full(
        (len(sizes), shape.outputs, shape.inputs), 0 if is_integer else np.nan, shape.weight_dtype
    )
    for group in np.flatnonzero(sizes):
        weights[group] = rng.integers(-128, 128, weights.shape[1:], np.int8) / np.float32(
            1 if is_integer else 99
        )
    scales = None
    if shape.block:
        blocks = len(sizes), shape.outputs // shape.block[0], shape.inputs // shape.block[1]
        scales = rng.uniform(0.002, 0.02, blocks).astype(np.float32)
        scales[sizes == 0] = np.nan
    x = rng.standard_normal((scenario.padded_tokens, shape.inputs), np.float32).astype(shape.dtype)
    x[~_live_outputs(scenario)] = np.nan
    return weights, scales, x, sizes


def _work(shape: MatmulShape, scenario: Scenario) -> Work:
    sizes = _sizes(shape, scenario)
    rows, matrix = int(sizes.sum()), shape.outputs * shape.inputs
    weights = int(np.count_nonzero(sizes)) * matrix * np.dtype(shape.weight_dtype).itemsize
    return Work(
        2 * rows * matrix, weights + rows * (shape.inputs + shape.outputs) * np.dtype(shape.dtype).itemsize
    )


OP = Op("grouped_matmul", _example, _work, serves=("decode", "window", "prefill"), live_outputs=_live_outputs)
