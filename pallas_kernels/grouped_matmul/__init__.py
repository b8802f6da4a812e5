"""Multiplies each run of rows by its own group's weights: routed experts, or with one group a dense layer.

    run(matrix, x, sizes, leading=None, results=None) -> out

    matrix   `Matrix`, of G groups, N outputs and K inputs
    x        [M, K], sorted by group
    sizes    int32 [G], the rows of each group, which add up to at most M
    out      [M, N], accumulated in float32. It has x's type, unless `results` is `Float32Results()`.

Only groups that have rows are read. Rows past the last group's may hold anything in `x`, and are arbitrary
in `out`. A matrix has one of three forms:

    plain       weights [G, N, K] in x's type
    eight bits  weights [G, N, K] in float8_e4m3fn or int8
                scales  None, or float32 [G, N // block[0], K // block[1]], which multiply their blocks
    four bits   weights uint8 [G, N, K // 2], with even inputs in the low nibbles. `nibbles` is their type.
                scales  [G, K // group size, N], in FP8 for E2M1 and in a wider float for UINT4
                zeros   None, which means 8, or uint8 shaped as `scales`. Only UINT4 has them.
                A weight is `(nibble - zero) * scale`, or `e2m1(nibble) * scale`.

Four-bit weights, and eight-bit ones without `scales`, may have `row_scales`: float32 [G, N], which multiply
the float32 sums.

With `activations`, an `Fp8Activations`, the rows are quantised too, and Hopper's kernel multiplies in FP8.
The other kernels and back ends leave the rows as they are.

`leading`, [M, columns], comes before the product in `out`. It is for a projection that is partly quantised,
whose whole result would otherwise be copied to join its parts.
"""

import dataclasses
from typing import Any

import jax
import numpy as np

from hybridserve.pallas_kernels.common.examples import Scenario
from hybridserve.pallas_kernels.common.gpus import Gpu
from hybridserve.pallas_kernels.common.op import Backend, Op, Work
from hybridserve.pallas_kernels.common.shapes import MatmulShape
from hybridserve.pallas_kernels.grouped_matmul.gpu_paths import path_of, steps_for
from hybridserve.pallas_kernels.grouped_matmul.gpu_tiling import FEWEST_ROWS, tallest_tile
from hybridserve.pallas_kernels.grouped_matmul.operands import (
    Matrix,
    abstract_matrix,
    activations_of,
    results_of,
)
from hybridserve.pallas_kernels.grouped_matmul.visits import row_tile

_EXAMPLE_WEIGHTS = 1 << 25
"""An example has fewer groups than its shape if it would otherwise hold more weights than this."""
_PERIOD = 65537
"""An example's weights repeat, so they are quick to make. It is a prime, so a misplaced tile still shows."""


def can_multiply_in_fp8(dtype: str, block: tuple[int, int] | None) -> bool:
    """A model in float32 stays exact. Only a tiny model has blocks that are finer than the matrix unit's."""
    return dtype != "float32" and block is not None and not any(side % 64 for side in block)


def as_served(shape: MatmulShape, backend: Backend) -> MatmulShape:
    in_fp8 = backend.name == "reference" or (backend.name == "gpu" and backend.gpu.wgmma)
    return shape if in_fp8 else dataclasses.replace(shape, fp8_activations=False)


def example_groups(shape: MatmulShape) -> int:
    return min(shape.groups, max(4, _EXAMPLE_WEIGHTS // (shape.outputs * shape.inputs)))


def example_matrix(rng: np.random.Generator, shape: MatmulShape, used: np.ndarray) -> Matrix:
    """It has a group for each of `used`, NaN where that is false. Its products are about as large as x."""
    arrays = abstract_matrix(dataclasses.replace(shape, groups=len(used)))
    if shape.is_four_bit:
        values, peak = np.arange(256.0), 8
    elif shape.fp8_activations:
        # Hopper's sums of FP8 products keep about 14 bits, which is enough for small whole numbers.
        values, peak = np.arange(256) % 9 - 4.0, 4
    else:
        values, peak = np.arange(-128.0, 128), 128
    gain = 2 / np.sqrt(shape.inputs) / peak

    def drawn_from(values: np.ndarray, array: jax.ShapeDtypeStruct | None) -> np.ndarray | None:
        if array is None:
            return None
        out = np.full(array.shape, 0 if array.dtype.kind in "iu" else np.nan, array.dtype)
        for group in np.flatnonzero(used):
            picks = rng.integers(0, 256, min(out[group].size, _PERIOD), np.uint8)
            out[group] = np.resize(values.astype(array.dtype)[picks], array.shape[1:])
        return out

    # The last factor makes the products small. Scales in FP8 could not.
    factors = np.linspace(0.15, 1.5, 256)
    return arrays._replace(
        weights=drawn_from(values * gain if arrays.is_plain else values, arrays.weights),
        scales=drawn_from(factors if shape.row_scales else factors * gain, arrays.scales),
        zeros=drawn_from(np.arange(256) % 16, arrays.zeros),
        row_scales=drawn_from(factors * gain, arrays.row_scales),
    )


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
    matrix = example_matrix(rng, shape, sizes > 0)
    x = example_rows(rng, shape, scenario.padded_tokens).astype(shape.dtype)
    x[~_live_outputs(scenario)] = np.nan
    leading = rng.normal(size=(len(x), shape.leading)).astype(x.dtype) if shape.leading else None
    return matrix, x, sizes, leading, results_of(shape)


def _work(shape: MatmulShape, scenario: Scenario) -> Work:
    sizes, itemsize = _sizes(shape, scenario), np.dtype(shape.dtype).itemsize
    rows = int(sizes.sum())
    row_bytes = shape.inputs * itemsize + shape.outputs * (4 if shape.float32_results else itemsize)
    weights = int(np.count_nonzero(sizes)) * shape.matrix_bytes
    return Work(2 * rows * shape.outputs * shape.inputs, weights + rows * row_bytes)


def _gpu_checks(shape: MatmulShape, gpu: Gpu) -> list[tuple[MatmulShape, Scenario]]:
    tallest = tallest_tile(abstract_matrix(shape), gpu)
    steps = steps_for(lambda rows: {path_of(shape, rows, row_tile(rows, 1, FEWEST_ROWS, tallest), gpu)})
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
