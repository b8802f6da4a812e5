"""The grouped matmul in Mosaic GPU: chooses the tiles, and adds up the kernel's partial sums."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array

from hybridserve.pallas_kernels.common.mosaic_gpu import needs_hopper
from hybridserve.pallas_kernels.common.shapes import MatmulShape
from hybridserve.pallas_kernels.grouped_matmul.blocks import block_of, in_whole_blocks
from hybridserve.pallas_kernels.grouped_matmul.gpu_kernel import (
    ROW_ALIGNMENT,
    WARPGROUP_OUTPUTS,
    MatmulTiling,
    multiply,
)
from hybridserve.pallas_kernels.grouped_matmul.visits import plan_visits, row_tile

_H100_CORES = 132
TILES = {"most_rows": (128, 64)}
"""Registers hold two float32 tiles of this many rows: the sum, and one step's product."""
_FEWEST_STEPS = 4
"""A shorter share of the inputs would not repay the cost of storing and adding its sum."""


def unsupported(shape: MatmulShape, device: jax.Device) -> str | None:
    if reason := needs_hopper(device):
        return reason
    if shape.dtype not in ("bfloat16", "float16"):
        return f"needs bfloat16 or float16, since the matrix unit would round {shape.dtype}"
    outputs, inputs = shape.block or (shape.outputs, shape.inputs)
    if outputs % WARPGROUP_OUTPUTS or inputs % WARPGROUP_OUTPUTS:
        return (
            f"needs weights in blocks of a multiple of {WARPGROUP_OUTPUTS} each way, not {outputs}x{inputs}"
        )
    return None


def run(
    weights: Array,
    scales: Array | None,
    x: Array,
    sizes: Array,
    *,
    interpret: bool,
    most_rows: int = TILES["most_rows"][0],
) -> Array:
    rows, outputs = len(x), weights.shape[1]
    weights, scales, x = in_whole_blocks(weights, scales, x, WARPGROUP_OUTPUTS)
    # The interpreter runs blocks one after another, so more would only cost time.
    cores = 1 if interpret else getattr(jax.local_devices()[0], "core_count", _H100_CORES)
    tiling = _tiling(weights, scales, rows, most_rows, cores)
    x = jnp.pad(x, ((0, max(tiling.rows - rows, -rows % ROW_ALIGNMENT)), (0, 0)))
    visits = plan_visits(sizes, len(x), tiling.rows, ROW_ALIGNMENT)
    sums = multiply(weights, scales, x, visits, tiling, cores=cores, interpret=interpret)[:, :rows, :outputs]
    return sums[0] if tiling.splits == 1 else sums.sum(axis=0).astype(x.dtype)


def _tiling(weights: Array, scales: Array | None, rows: int, most_rows: int, cores: int) -> MatmulTiling:
    """A small batch has too few tiles to fill the device, so its inputs are split between cores."""
    groups, outputs, inputs = weights.shape
    tile_rows = row_tile(rows, groups, ROW_ALIGNMENT, most_rows)
    tile_outputs = math.gcd(outputs, 2 * WARPGROUP_OUTPUTS)
    tile_inputs = math.gcd(inputs if scales is None else block_of(weights, scales)[1], 128)
    tiles = max(min(groups, rows), rows // tile_rows) * (outputs // tile_outputs)
    steps = inputs // tile_inputs
    most_splits = max(1, min(cores // tiles, steps // _FEWEST_STEPS))
    splits = max(count for count in range(1, most_splits + 1) if steps % count == 0)
    return MatmulTiling(tile_rows, tile_outputs, tile_inputs, splits)
