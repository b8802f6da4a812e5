"""The grouped matmul in Mosaic TPU: JAX's megablox for plain weights in whole tiles, or else our kernel."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import megablox
from jax.typing import DTypeLike
from jaxtyping import Array

from hybridserve.pallas_kernels.common import mosaic_tpu
from hybridserve.pallas_kernels.common.mosaic_tpu import LANES, PACKED_SUBLANES, SUBLANES, largest_divisor
from hybridserve.pallas_kernels.common.shapes import MatmulShape
from hybridserve.pallas_kernels.grouped_matmul import tpu_bands
from hybridserve.pallas_kernels.grouped_matmul.blocks import in_whole_blocks
from hybridserve.pallas_kernels.grouped_matmul.operands import (
    Float32Results,
    Matrix,
    abstract_matrix,
    after,
    result_dtype,
)
from hybridserve.pallas_kernels.grouped_matmul.tpu_scaled import scaled_bands
from hybridserve.pallas_kernels.grouped_matmul.tpu_unpacked import unpacked_bands
from hybridserve.pallas_kernels.grouped_matmul.visits import row_tile

TILES = {"unpacked_rows": (512, 256, 1024)}
"""Each tile of rows unpacks the weights again, which takes a v6e about as long as multiplying 500 rows."""

_MOST_ROWS = 256
_ROWS_BYTES = 5 << 20
"""What a tile of whole rows should stay near."""
_MEGABLOX_BYTES = 1 << 20
"""Of each operand's tile. Megablox keeps to the default 16 MiB of on-chip memory, and holds each twice."""


def unsupported(shape: MatmulShape, device: jax.Device) -> str | None:
    outputs, inputs = shape.block or (shape.outputs, shape.inputs)
    if shape.is_four_bit and inputs % (2 * SUBLANES):
        return f"needs four-bit weights in groups of a multiple of {2 * SUBLANES}, not {inputs}"
    if not abstract_matrix(shape).is_transposed_on_a_tpu and (outputs % LANES or inputs % LANES):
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
    unpacked_rows: int = TILES["unpacked_rows"][0],
) -> Array:
    rows, (groups, outputs, _), dtype = len(x), matrix.weights.shape, result_dtype(x, results)

    def in_tiles(x: Array, most_rows: int) -> tuple[Array, int]:
        most_rows = min(most_rows, pl.next_power_of_2(_ROWS_BYTES // (x.shape[1] * x.dtype.itemsize)))
        tile = row_tile(rows, groups, PACKED_SUBLANES, max(most_rows, PACKED_SUBLANES))
        return mosaic_tpu.pad_axis(x, 0, tile), tile

    if matrix.is_transposed_on_a_tpu:
        x, tile = in_tiles(x, unpacked_rows)
        out = tpu_bands.multiply(unpacked_bands(matrix, tile, interpret), x, sizes, tile, dtype, interpret)
        return after(leading, out[:rows])
    weights, scales, x = in_whole_blocks(matrix.weights, matrix.scales, x, LANES)
    x, tile = in_tiles(x, _MOST_ROWS)
    if scales is None:
        out = _multiply_plain(weights, x, sizes, tile, dtype, interpret)
    else:
        bands = scaled_bands(weights, scales, tile * jnp.dtype(dtype).itemsize)
        out = tpu_bands.multiply(bands, x, sizes, tile, dtype, interpret)
    return after(leading, out[:rows, :outputs])


def _multiply_plain(
    weights: Array, x: Array, sizes: Array, tile: int, dtype: DTypeLike, interpret: bool
) -> Array:
    _, outputs, inputs = weights.shape
    room = _MEGABLOX_BYTES // LANES
    deep = LANES * largest_divisor(inputs // LANES, room // (_MOST_ROWS * x.dtype.itemsize))
    wide = LANES * largest_divisor(outputs // LANES, room // max(deep * x.dtype.itemsize, tile * 4))
    params: Any = interpret and pltpu.InterpretParams(detect_races=True, dma_execution_mode="eager")
    with jax.default_matmul_precision("highest" if x.dtype == jnp.float32 else "default"):
        return megablox.gmm(
            x, weights, sizes, jnp.dtype(dtype), (tile, deep, wide), transpose_rhs=True, interpret=params
        )
