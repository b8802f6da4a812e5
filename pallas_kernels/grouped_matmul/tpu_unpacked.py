"""How the TPU's kernel fetches and widens four-bit weights, and eight-bit ones that have only row scales.

Plain weights whose sides are not whole tiles, such as Nemotron's experts, come this way too.

It reads the weights as [inputs, outputs]. Outputs then lie along a register's lanes, as their scales do, a
byte's nibbles go to neighbouring rows, and a narrow or odd number of inputs needs no padding. The engine
keeps these weights in that order on a TPU (see `memory_orders`), so the transposition here moves nothing.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from hybridserve.pallas_kernels.common import mosaic_tpu
from hybridserve.pallas_kernels.common.mosaic_tpu import LANES, SUBLANES, quotient, remainder
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.grouped_matmul.operands import Matrix, Nibbles
from hybridserve.pallas_kernels.grouped_matmul.tpu_bands import Bands, span
from hybridserve.pallas_kernels.grouped_matmul.widening import DEFAULT_ZERO, e2m1_numbers

_STRIP = 2 * LANES
"""It fills the MXU of a v6e or later."""
_PIECE_GROUPS = 32
"""The groups of inputs that are widened at once. A load of bytes must start at a multiple of 32 rows."""
_PIECE_INPUTS = 1024
"""The same for weights without groups."""
_BAND_BYTES = 1 << 20, 8 << 20
"""A decode's bands are short, since nothing hides the first one's fetch. A prefill's are up to the second
size, since each band fetches the rows again."""
_RESULT_BYTES = 4 << 20


def unpacked_bands(matrix: Matrix, rows: int, interpret: bool) -> Bands:
    groups, outputs, _ = matrix.weights.shape
    depth = matrix.weights.shape[2] * matrix.weights.dtype.itemsize
    strip = min(_STRIP, mosaic_tpu.round_up(outputs, LANES))
    nbytes = min(max(_BAND_BYTES[0], 4 * rows * depth), _BAND_BYTES[1])
    most_strips = max(1, min(nbytes // depth, _RESULT_BYTES // (4 * rows)) // strip)
    strips = pl.cdiv(outputs, strip)
    band = strip * pl.cdiv(strips, pl.cdiv(strips, most_strips))

    def in_bands(array: Array) -> tuple[Array, pl.BlockSpec]:
        block = 1, array.shape[1], band  # a squeezed block could not be read as another type
        return array, pl.BlockSpec(block, lambda band, visit, plan: (plan.group[visit], 0, band))

    arrays, tree = jax.tree.flatten(matrix._replace(weights=matrix.weights.mT, row_scales=None))
    operands, together = [in_bands(array) for array in arrays], min(groups, SUBLANES)
    if matrix.row_scales is not None:  # a block cannot be lower than a register, so it has several groups'
        spec = pl.BlockSpec(
            (together, band), lambda band, visit, plan: (quotient(plan.group[visit], together), band)
        )
        operands.append((matrix.row_scales, spec))

    def sums(group: Array, _: Array, index: Array, x_ref: Ref, *refs: Ref) -> Array:
        unscaled = _sums(jax.tree.unflatten(tree, refs[: len(arrays)]), x_ref, span(index, strip), interpret)
        if matrix.row_scales is None:
            return unscaled
        row_scales: Array = refs[-1][pl.ds(remainder(group, together), 1), span(index, strip)]
        return unscaled * row_scales

    return Bands(outputs, band, strip, operands, sums)


def _sums(refs: Matrix, x_ref: Ref, outputs: pl.Slice, interpret: bool) -> Array:
    rows, inputs = x_ref.shape
    piece = _PIECE_GROUPS * inputs // refs.scales.shape[1] if refs.nibbles else _PIECE_INPUTS

    def product(index: Array | int, count: int) -> Array:
        """With the first `count` inputs of a piece."""

        def load(ref: Ref) -> Array:
            each = inputs // ref.shape[1]
            start = index * (piece // each)
            start = start if isinstance(start, int) else pl.multiple_of(start, piece // each)
            part = 0, pl.Slice(start, count // each), outputs
            is_plain = ref is refs.weights and ref.dtype == x_ref.dtype
            return jnp.asarray(ref[part]) if is_plain else _loaded(ref, part, interpret)

        stored: Matrix = jax.tree.map(load, refs)
        weights = _unpacked(stored, x_ref.dtype, interpret) if refs.nibbles else stored.weights
        x = x_ref[:, pl.ds(index * piece, count) if isinstance(index, int) else span(index, piece)]
        return mosaic_tpu.matmul("mk,kn->mn", x, weights, x.dtype)

    whole, rest = divmod(inputs, piece)
    sums = product(whole, rest) if rest else jnp.zeros((rows, outputs.size), jnp.float32)
    if whole:
        sums = lax.fori_loop(0, whole, lambda index, sums: sums + product(index, piece), sums)
    return sums


def _loaded(ref: Ref, index: tuple[int, pl.Slice, pl.Slice], interpret: bool) -> Array:
    """In 32 bits, in which every TPU computes. uint8 stays an integer."""
    if ref.dtype != jnp.float16:
        return jnp.astype(ref[index], jnp.int32 if ref.dtype == jnp.uint8 else jnp.float32)
    # Mosaic cannot load float16, and the interpreter cannot change a reference's type.
    bits = (ref[index].view(jnp.int16) if interpret else ref.bitcast(jnp.int16)[index]).astype(jnp.int32)
    magnitude = bits & 0x7FFF
    normal = lax.bitcast_convert_type((magnitude << 13) + ((127 - 15) << 23), jnp.float32)
    value = jnp.where(magnitude < 1 << 10, magnitude.astype(jnp.float32) * 2.0**-24, normal)
    return jnp.where(bits < 0, -value, value)


def _unpacked(piece: Matrix, dtype: DTypeLike, interpret: bool) -> Float[Array, "inputs outputs"]:
    pairs = piece.weights
    for_each_pair = functools.partial(jnp.repeat, repeats=len(pairs) // len(piece.scales), axis=0)
    if piece.nibbles is Nibbles.E2M1:
        values = [e2m1_numbers(codes) for codes in (pairs, pairs >> 4)]
    else:
        zeros = DEFAULT_ZERO if piece.zeros is None else for_each_pair(piece.zeros)
        values = [(codes - zeros).astype(jnp.float32) for codes in (pairs & 15, pairs >> 4)]
    scales = for_each_pair(piece.scales)
    even, odd = (value * scales for value in values)
    if dtype == jnp.float32 or interpret:  # the interpreter lacks `pack_elementwise`
        return jnp.stack([even, odd], axis=1).reshape(2 * len(pairs), -1)
    # A 32-bit word holds two neighbouring rows of bfloat16, so one instruction rounds and interleaves them.
    weights: Array = pltpu.bitcast(pltpu.pack_elementwise([even, odd], packed_dtype=jnp.bfloat16), dtype)
    return weights
