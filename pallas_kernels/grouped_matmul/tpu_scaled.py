"""How the TPU's kernel fetches and widens eight-bit weights that are scaled in blocks of 128 square."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from hybridserve.pallas_kernels.common import mosaic_tpu
from hybridserve.pallas_kernels.common.mosaic_tpu import LANES, largest_divisor
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.grouped_matmul.tpu_bands import Bands, span

_BAND_BYTES = 4 << 20
"""What a band of weights, or of results, should stay within. Each is held twice."""
_PIECE_BLOCKS = 16
"""Blocks of 128 square that are widened and multiplied at once. Their code is unrolled."""


class _Tiling(NamedTuple):
    band: int
    piece_outputs: int
    piece_inputs: int


def scaled_bands(weights: Array, scales: Array, column_bytes: int) -> Bands:
    """`column_bytes` is the size of one output's results in a tile of rows."""
    _, outputs, inputs = weights.shape
    tiling = _tiling(weights, column_bytes)
    scales = _by_piece(scales, tiling)
    weights_spec = pl.BlockSpec(
        (None, tiling.band, inputs), lambda band, visit, plan: (plan.group[visit], band, 0)
    )
    scales_spec = pl.BlockSpec((None, *scales.shape[1:]), lambda _, visit, plan: (plan.group[visit], 0, 0))
    operands = (weights, weights_spec), (scales, scales_spec)
    return Bands(outputs, tiling.band, tiling.piece_outputs, operands, functools.partial(_sums, tiling))


def _tiling(weights: Array, column_bytes: int) -> _Tiling:
    """A piece is at least two blocks wide where it can be, which fills the MXU of a v6e or later."""
    _, outputs, inputs = weights.shape
    deep = largest_divisor(inputs // LANES, _PIECE_BLOCKS // 2)
    piece_outputs = LANES * largest_divisor(outputs // LANES, _PIECE_BLOCKS // deep)
    strip_bytes = piece_outputs * max(inputs * weights.dtype.itemsize, column_bytes)
    strips = largest_divisor(outputs // piece_outputs, _BAND_BYTES // strip_bytes)
    return _Tiling(strips * piece_outputs, piece_outputs, deep * LANES)


def _by_piece(scales: Array, tiling: _Tiling) -> Float[Array, "groups pieces blocks"]:
    """A kernel can choose a row as it runs, but must know a lane when it is compiled."""
    wide, deep = tiling.piece_outputs // LANES, tiling.piece_inputs // LANES
    pieces = scales.reshape(len(scales), scales.shape[1] // wide, wide, -1, deep)
    return pieces.swapaxes(2, 3).reshape(len(scales), -1, wide * deep)


def _sums(
    tiling: _Tiling, group: Array, band: Array, strip: Array, x_ref: Ref, weights_ref: Ref, scales_ref: Ref
) -> Array:
    strips, steps = tiling.band // tiling.piece_outputs, x_ref.shape[1] // tiling.piece_inputs
    outputs = span(strip, tiling.piece_outputs)

    def add_piece(step: Array, total: Array) -> Array:
        inputs, piece = span(step, tiling.piece_inputs), (band * strips + strip) * steps + step
        weights = _scaled(weights_ref[outputs, inputs], scales_ref[pl.ds(piece, 1), :])
        return total + mosaic_tpu.matmul("mk,nk->mn", x_ref[:, inputs], weights, x_ref.dtype)

    sums: Array = lax.fori_loop(
        0, steps, add_piece, jnp.zeros((len(x_ref), tiling.piece_outputs), jnp.float32)
    )
    return sums


def _scaled(weights: Array, scales: Float[Array, "1 blocks"]) -> Array:
    strips = jnp.split(weights.astype(jnp.float32), len(weights) // LANES)
    deep = weights.shape[1] // LANES
    spread = [jnp.broadcast_to(scales[:, block : block + 1], (1, LANES)) for block in range(scales.shape[1])]
    return jnp.concatenate(
        [strip * jnp.concatenate(spread[i * deep : (i + 1) * deep], axis=1) for i, strip in enumerate(strips)]
    )
