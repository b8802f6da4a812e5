"""The grouped matmul in Mosaic TPU: JAX's megablox for plain weights, and our own kernel for scaled ones."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import megablox
from jaxtyping import Array

from hybridserve.pallas_kernels.common import mosaic_tpu
from hybridserve.pallas_kernels.common.mosaic_tpu import LANES, PACKED_SUBLANES, largest_divisor
from hybridserve.pallas_kernels.common.shapes import MatmulShape
from hybridserve.pallas_kernels.grouped_matmul.blocks import in_whole_blocks
from hybridserve.pallas_kernels.grouped_matmul.operands import Float32Results, Matrix, after
from hybridserve.pallas_kernels.grouped_matmul.tpu_scaled import multiply_scaled
from hybridserve.pallas_kernels.grouped_matmul.visits import row_tile

_MOST_ROWS = 256
_ROWS_BYTES = 4 << 20
"""What a tile of whole rows should stay near."""
_MEGABLOX_BYTES = 1 << 20
"""Of each operand's tile. Megablox keeps to the default 16 MiB of on-chip memory, and holds each twice."""


def unsupported(shape: MatmulShape, device: jax.Device) -> str | None:
    if shape.is_four_bit or shape.row_scales or shape.float32_results:
        return "has no form for four-bit weights, row scales or float32 results"
    outputs, inputs = shape.block or (shape.outputs, shape.inputs)
    if outputs % LANES or inputs % LANES:
        return f"needs weights in blocks of a multiple of {LANES} each way, not {outputs}x{inputs}"
    return mosaic_tpu.unsupported(device, shape.dtype)


def run(
    matrix: Matrix,
    x: Array,
    sizes: Array,
    leading: Array | None = None,
    results: Float32Results | None = None,
    *,
    interpret: bool,
) -> Array:
    rows, outputs = len(x), matrix.weights.shape[1]
    weights, scales, x = in_whole_blocks(matrix.weights, matrix.scales, x, LANES)
    most_rows = min(_MOST_ROWS, pl.next_power_of_2(_ROWS_BYTES // (x.shape[1] * x.dtype.itemsize)))
    tile = row_tile(rows, len(weights), PACKED_SUBLANES, max(most_rows, PACKED_SUBLANES))
    x = mosaic_tpu.pad_axis(x, 0, tile)
    if scales is None:
        return after(leading, _multiply_plain(weights, x, sizes, tile, interpret)[:rows, :outputs])
    return after(leading, multiply_scaled(weights, scales, x, sizes, tile, interpret)[:rows, :outputs])


def _multiply_plain(weights: Array, x: Array, sizes: Array, tile: int, interpret: bool) -> Array:
    _, outputs, inputs = weights.shape
    room = _MEGABLOX_BYTES // LANES
    deep = LANES * largest_divisor(inputs // LANES, room // (_MOST_ROWS * x.dtype.itemsize))
    wide = LANES * largest_divisor(outputs // LANES, room // max(deep * x.dtype.itemsize, tile * 4))
    params: Any = interpret and pltpu.InterpretParams(detect_races=True, dma_execution_mode="eager")
    with jax.default_matmul_precision("highest" if x.dtype == jnp.float32 else "default"):
        return megablox.gmm(
            x, weights, sizes, x.dtype, (tile, deep, wide), transpose_rhs=True, interpret=params
        )
