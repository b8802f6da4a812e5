"""Multiplies each run of rows by its own group's weights: routed experts, or with one group a dense layer.

    run(weights, scales, x, sizes, activations=None, leading=None) -> out

    weights  [groups, outputs, inputs], in x's type, float8_e4m3fn or int8
    scales   None, or float32 [groups, outputs // block[0], inputs // block[1]]
    x        [M, inputs], sorted by group
    sizes    int32 [groups], the rows of each group, which add up to at most M
    out      [M, outputs], in x's type, accumulated in float32

A weight stands for its stored value times its block's scale. Only groups that have rows are read. Rows
past the last group's may hold anything in `x`, and are arbitrary in `out`.

With `activations`, an `Fp8Activations`, the rows are quantised too, and the GPU's kernel multiplies in FP8.
The other back ends would gain nothing by that, so they leave the rows as they are.

`leading`, [M, columns], comes before the product in `out`. It is for a projection that is partly quantised,
whose whole result would otherwise be copied to join its parts.
"""

import dataclasses
from typing import Any

import numpy as np

from hybridserve.pallas_kernels.common.examples import Scenario
from hybridserve.pallas_kernels.common.op import BackendName, Op, Work
from hybridserve.pallas_kernels.common.shapes import MatmulShape
from hybridserve.pallas_kernels.grouped_matmul.gpu_paths import path_of, steps_for
from hybridserve.pallas_kernels.grouped_matmul.gpu_tiling import FEWEST_ROWS, MOST_ROWS
from hybridserve.pallas_kernels.grouped_matmul.operands import Matrix, activations_of
from hybridserve.pallas_kernels.grouped_matmul.visits import row_tile

_EXAMPLE_WEIGHTS = 1 << 25
"""An example has fewer groups than its shape if it would otherwise hold more weights than this."""
_PERIOD = 65537
"""An example's weights repeat, so they are quick to make. It is a prime, so a misplaced tile still shows."""


def can_multiply_in_fp8(dtype: str, block: tuple[int, int] | None) -> bool:
    """A model in float32 stays exact. Only a tiny model has blocks that are finer than the matrix unit's."""
    return dtype != "float32" and block is not None and not any(side % 64 for side in block)


def as_served(shape: MatmulShape, backend: BackendName) -> MatmulShape:
    return shape if backend in ("gpu", "reference") else dataclasses.replace(shape, fp8_activations=False)


def example_groups(shape: MatmulShape) -> int:
    return min(shape.groups, max(4, _EXAMPLE_WEIGHTS // (shape.outputs * shape.inputs)))


def example_matrix(rng: np.random.Generator, shape: MatmulShape, used: np.ndarray) -> Matrix:
    """It has a group for each of `used`, NaN where that is false. Its products are about as large as x."""
    gain = 2 / np.sqrt(shape.inputs)
    # Hopper's sums of FP8 products keep about 14 bits, which is enough for small whole numbers.
    if shape.fp8_activations:
        values, peak = np.arange(256) % 9 - 4.0, 4
    else:
        values, peak = np.arange(-128.0, 128), 128
    if not shape.block:
        values *= gain / peak
    idle = 0 if shape.weight_dtype == "int8" else np.nan
    weights = np.full((len(used), shape.outputs, shape.inputs), idle, shape.weight_dtype)
    for group in np.flatnonzero(used):
        picks = rng.integers(0, 256, min(weights[group].size, _PERIOD), np.uint8)
        weights[group] = np.resize(values.astype(shape.weight_dtype)[picks], weights.shape[1:])
    scales: Any = None
    if shape.block:
        blocks = len(used), shape.outputs // shape.block[0], shape.inputs // shape.block[1]
        scales = (rng.uniform(0.15, 1.5, blocks) * gain / peak).astype(np.float32)
        scales[~used] = np.nan
    return Matrix(weights, scales, activations_of(shape))


def example_rows(rng: np.random.Generator, shape: MatmulShape, rows: int) -> np.ndarray:
    """FP8 holds them exactly if they are to be quantised, so that no back end breaks a tie its own way."""
    if (activations := activations_of(shape)) is None:
        return rng.standard_normal((rows, shape.inputs), np.float32)
    blocks = rng.integers(-14, 15, (rows, shape.inputs // activations.block, activations.block))
    blocks[..., 0] = 14  # which is 448 / 32
    return (blocks * rng.integers(2, 16, (*blocks.shape[:2], 1)) / 64).reshape(rows, -1)


def _sizes(shape: MatmulShape, scenario: Scenario) -> np.ndarray:
    """The scenario's rows take every other group in turn, so the first group and some later ones are idle."""
    sizes = np.zeros(example_groups(shape), np.int32)
    for index, row in enumerate(scenario.rows):
        sizes[(2 * index + 1) % len(sizes)] += row.length
    return sizes


def _live_outputs(scenario: Scenario) -> np.ndarray:
    return np.arange(scenario.padded_tokens) < sum(row.length for row in scenario.rows)


def _example(shape: MatmulShape, scenario: Scenario) -> tuple[Any, ...]:
    rng, sizes = np.random.default_rng(0), _sizes(shape, scenario)
    weights, scales, activations = example_matrix(rng, shape, sizes > 0)
    x = example_rows(rng, shape, scenario.padded_tokens).astype(shape.dtype)
    x[~_live_outputs(scenario)] = np.nan
    if shape.leading:
        return (
            weights,
            scales,
            x,
            sizes,
            activations,
            rng.normal(size=(len(x), shape.leading)).astype(x.dtype),
        )
    return (weights, scales, x, sizes) + ((activations,) if activations else ())


def _work(shape: MatmulShape, scenario: Scenario) -> Work:
    sizes = _sizes(shape, scenario)
    rows, matrix = int(sizes.sum()), shape.outputs * shape.inputs
    weights = int(np.count_nonzero(sizes)) * matrix * np.dtype(shape.weight_dtype).itemsize
    return Work(
        2 * rows * matrix, weights + rows * (shape.inputs + shape.outputs) * np.dtype(shape.dtype).itemsize
    )


def _gpu_checks(shape: MatmulShape) -> list[tuple[MatmulShape, Scenario]]:
    steps = steps_for(lambda rows: {path_of(shape, rows, row_tile(rows, 1, FEWEST_ROWS, MOST_ROWS))})
    return [(shape, step) for step in steps]


OP = Op(
    "grouped_matmul",
    _example,
    _work,
    serves=("decode", "window", "prefill"),
    live_outputs=_live_outputs,
    as_served=as_served,
    gpu_checks=_gpu_checks,
)
