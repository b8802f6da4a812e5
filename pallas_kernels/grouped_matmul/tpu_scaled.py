"""The TPU kernel for scaled weights: each step multiplies one visit's rows by a band of its group's outputs.

A band holds all of the inputs, so a group's visits share one fetch of it, and no sum outlives a step.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from hybridserve.pallas_kernels.common import mosaic_tpu
from hybridserve.pallas_kernels.common.mosaic_tpu import LANES, iota, largest_divisor, quotient
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.grouped_matmul.visits import Visits, plan_visits

_BAND_BYTES = 4 << 20
"""What a band of weights, or of results, should stay within. Each is held twice."""
_PIECE_BLOCKS = 16
"""Blocks of 128 square that are widened and multiplied at once. Their code is unrolled."""


class _Tiling(NamedTuple):
    rows: int
    band: int
    piece_outputs: int
    piece_inputs: int


def multiply_scaled(
    weights: Array, scales: Array, x: Array, sizes: Array, rows: int, interpret: bool
) -> Array:
    """`x` is whole tiles of `rows` rows, and blocks are 128 square."""
    _, outputs, inputs = weights.shape
    tiling = _tiling(weights, x, rows)
    visits = plan_visits(sizes, len(x), rows, alignment=rows)
    scales = _by_piece(scales, tiling)

    def tile(visit: Array, plan: Visits) -> Array:
        return quotient(plan.tile_start[visit], rows)

    x_spec = pl.BlockSpec((rows, inputs), lambda _, visit, plan: (tile(visit, plan), 0))
    weights_spec = pl.BlockSpec(
        (None, tiling.band, inputs), lambda band, visit, plan: (plan.group[visit], band, 0)
    )
    scales_spec = pl.BlockSpec((None, *scales.shape[1:]), lambda _, visit, plan: (plan.group[visit], 0, 0))
    out_spec = pl.BlockSpec((rows, tiling.band), lambda band, visit, plan: (tile(visit, plan), band))
    (out,) = mosaic_tpu.launch(
        functools.partial(_multiply_band, tiling),
        name="grouped_matmul",
        plan=visits,
        grid=(outputs // tiling.band, visits.total[0]),
        inputs=[(x, x_spec), (weights, weights_spec), (scales, scales_spec)],
        outputs=[(jax.ShapeDtypeStruct((len(x), outputs), x.dtype), out_spec)],
        scratch=(),
        interpret=interpret,
    )
    return out


def _tiling(weights: Array, x: Array, rows: int) -> _Tiling:
    """A piece is at least two blocks wide where it can be, which fills the MXU of a v6e or later."""
    _, outputs, inputs = weights.shape
    deep = largest_divisor(inputs // LANES, _PIECE_BLOCKS // 2)
    piece_outputs = LANES * largest_divisor(outputs // LANES, _PIECE_BLOCKS // deep)
    strip_bytes = piece_outputs * max(inputs * weights.dtype.itemsize, rows * x.dtype.itemsize)
    strips = largest_divisor(outputs // piece_outputs, _BAND_BYTES // strip_bytes)
    return _Tiling(rows, strips * piece_outputs, piece_outputs, deep * LANES)


def _by_piece(scales: Array, tiling: _Tiling) -> Float[Array, "groups pieces blocks"]:
    """A kernel can choose a row as it runs, but must know a lane when it is compiled."""
    wide, deep = tiling.piece_outputs // LANES, tiling.piece_inputs // LANES
    pieces = scales.reshape(len(scales), scales.shape[1] // wide, wide, -1, deep)
    return pieces.swapaxes(2, 3).reshape(len(scales), -1, wide * deep)


def _multiply_band(
    tiling: _Tiling, visits: Visits, x_ref: Ref, weights_ref: Ref, scales_ref: Ref, out_ref: Ref
) -> None:
    band, visit = pl.program_id(0), pl.program_id(1)
    strips, steps = tiling.band // tiling.piece_outputs, x_ref.shape[1] // tiling.piece_inputs
    shape = tiling.rows, tiling.piece_outputs

    def multiply_strip(strip: Array) -> None:
        outputs = _span(strip, tiling.piece_outputs)

        def add_piece(step: Array, total: Array) -> Array:
            inputs, piece = _span(step, tiling.piece_inputs), (band * strips + strip) * steps + step
            weights = _scaled(weights_ref[outputs, inputs], scales_ref[pl.ds(piece, 1), :])
            return total + mosaic_tpu.matmul("mk,nk->mn", x_ref[:, inputs], weights, x_ref.dtype)

        total = lax.fori_loop(0, steps, add_piece, jnp.zeros(shape, jnp.float32))
        row = visits.tile_start[visit] + iota(shape, 0)
        is_own = (row >= visits.start[visit]) & (row < visits.end[visit])
        # The groups that share a tile visit it in turn, so it stays on the chip until the last has.
        kept = out_ref[:, outputs].astype(jnp.float32)
        out_ref[:, outputs] = jnp.where(is_own, total, kept).astype(out_ref.dtype)

    mosaic_tpu.repeat(0, strips, multiply_strip)


def _span(index: Array, size: int) -> pl.Slice:
    return pl.Slice(pl.multiple_of(index * size, size), size)


def _scaled(weights: Array, scales: Float[Array, "1 blocks"]) -> Array:
    strips = jnp.split(weights.astype(jnp.float32), len(weights) // LANES)
    deep = weights.shape[1] // LANES
    spread = [jnp.broadcast_to(scales[:, block : block + 1], (1, LANES)) for block in range(scales.shape[1])]
    return jnp.concatenate(
        [strip * jnp.concatenate(spread[i * deep : (i + 1) * deep], axis=1) for i, strip in enumerate(strips)]
    )
