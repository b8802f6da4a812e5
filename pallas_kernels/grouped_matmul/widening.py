"""Turns stored weights into the numbers that they stand for."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from hybridserve.pallas_kernels.common.xla_support import unfused_on_cpu
from hybridserve.pallas_kernels.grouped_matmul.blocks import block_of
from hybridserve.pallas_kernels.grouped_matmul.operands import Matrix, Nibbles

DEFAULT_ZERO = 8
"""The zero point of four-bit integers that come without any."""


def widened(matrix: Matrix) -> Float[Array, "*groups outputs inputs"]:
    """The matrix's numbers in float32. Its arrays may have any leading axes, or none."""
    if matrix.nibbles:
        numbers = jnp.stack(even_and_odd(matrix), axis=-1).reshape(*matrix.weights.shape[:-1], -1)
    elif matrix.scales is not None:
        numbers = _from_blocks(matrix.weights, matrix.scales)
    else:
        numbers = matrix.weights.astype(jnp.float32)
    return numbers if matrix.row_scales is None else numbers * matrix.row_scales[..., None]


def even_and_odd(matrix: Matrix) -> list[Float[Array, "*groups outputs inputs/2"]]:
    """A four-bit matrix's numbers at its even inputs and at its odd ones, before any row scales."""

    def by_output(array: Array) -> Array:
        return unfused_on_cpu(array.mT.astype(jnp.float32))[..., None]

    scales = by_output(matrix.scales)
    pairs = matrix.weights.astype(jnp.int32).reshape(*scales.shape[:-1], -1)
    if matrix.nibbles is Nibbles.E2M1:
        values = [e2m1_numbers(codes) for codes in (pairs, pairs >> 4)]
    else:
        zeros = DEFAULT_ZERO if matrix.zeros is None else by_output(matrix.zeros)
        values = [codes.astype(jnp.float32) - zeros for codes in (pairs & 15, pairs >> 4)]
    return [(value * scales).reshape(matrix.weights.shape) for value in values]


def e2m1_numbers(codes: Int[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The float32 value of each int32's lowest four bits."""
    # From code 2 on, the three bits are float32's exponent and first digit. Codes 0 and 1 give 0.5 and 0.75.
    normal = lax.bitcast_convert_type(((codes & 7) << 22) + (126 << 23), jnp.float32)
    bits = lax.bitcast_convert_type(jnp.minimum(normal, 2 * normal - 1), jnp.int32)
    return lax.bitcast_convert_type(bits | ((codes & 8) << 28), jnp.float32)


def _from_blocks(weights: Array, scales: Array) -> Array:
    outputs, inputs = block_of(weights, scales)
    blocks = weights.reshape(*scales.shape[:-1], outputs, scales.shape[-1], inputs)
    return (blocks.astype(jnp.float32) * scales[..., None, :, None]).reshape(weights.shape)
