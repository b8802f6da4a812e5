"""The grouped matmul in float32: every row meets every group, and keeps its own group's result."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from hybridserve.pallas_kernels.grouped_matmul.operands import (
    FP8,
    Float32Results,
    Matrix,
    Nibbles,
    after,
    result_dtype,
)

_E2M1 = 0, 0.5, 1, 1.5, 2, 3, 4, 6


def run(
    matrix: Matrix,
    x: Array,
    sizes: Array,
    leading: Array | None = None,
    results: Float32Results | None = None,
) -> Array:
    owners = jnp.searchsorted(jnp.cumsum(sizes), jnp.arange(len(x)), side="right")
    rows = _through_fp8(x, matrix.activations.block) if matrix.activations else x.astype(jnp.float32)

    def add_group(group: Array, out: Array) -> Array:
        numbers = _numbers(jax.tree.map(lambda array: array[group], matrix))
        return jnp.where(owners[:, None] == group, rows @ numbers.T, out)

    out = jax.lax.fori_loop(0, len(sizes), add_group, jnp.zeros((len(x), matrix.weights.shape[1])))
    return after(leading, out.astype(result_dtype(x, results)))


def _numbers(matrix: Matrix) -> Array:
    """One group's matrix. This shares nothing with `widened`, so that it can check it."""
    outputs, inputs = len(matrix.weights), matrix.inputs

    def for_each_weight(blocks: Array) -> Array:
        blocks = (blocks.T if matrix.nibbles else blocks).astype(jnp.float32)
        return blocks.repeat(outputs // blocks.shape[0], axis=0).repeat(inputs // blocks.shape[1], axis=1)

    numbers: Array = matrix.weights.astype(jnp.float32)
    if matrix.nibbles:
        codes = (matrix.weights.repeat(2, axis=1) >> (jnp.arange(inputs) % 2 * 4)) & 15
        if matrix.nibbles is Nibbles.E2M1:
            numbers = jnp.array([*_E2M1, *(-value for value in _E2M1)])[codes]
        else:
            numbers = codes - (8.0 if matrix.zeros is None else for_each_weight(matrix.zeros))
    if matrix.scales is not None:
        numbers *= for_each_weight(matrix.scales)
    return numbers if matrix.row_scales is None else numbers * matrix.row_scales[:, None]


def _through_fp8(x: Array, block: int) -> Array:
    """The numbers that the rows stand for once they are quantised."""
    blocks = x.astype(jnp.float32).reshape(len(x), -1, block)
    peak = jnp.maximum(jnp.abs(blocks).max(axis=-1, keepdims=True), 1e-10)
    # Without the barrier, XLA may drop a conversion that is at once undone.
    rounded = jax.lax.optimization_barrier((blocks * (448 / peak)).astype(FP8))
    return (rounded.astype(jnp.float32) * (peak / 448)).reshape(x.shape)
