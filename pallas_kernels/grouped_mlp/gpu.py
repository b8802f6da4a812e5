"""The grouped MLP in Mosaic GPU: a sort, two matmuls and a sum. The first matmul applies the nonlinearity.

The shared expert is one more group of both matmuls, so its weights stream with the others'.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from hybridserve.pallas_kernels.common.gpus import Gpu
from hybridserve.pallas_kernels.common.shapes import MlpShape
from hybridserve.pallas_kernels.grouped_matmul import gpu as matmul
from hybridserve.pallas_kernels.grouped_matmul.blocks import padded_weights
from hybridserve.pallas_kernels.grouped_matmul.gpu_kernel import Plan
from hybridserve.pallas_kernels.grouped_matmul.gpu_rows import Inputs
from hybridserve.pallas_kernels.grouped_matmul.gpu_tiling import FEWEST_ROWS, WGMMA_ROWS, Launch
from hybridserve.pallas_kernels.grouped_matmul.operands import Matrix
from hybridserve.pallas_kernels.grouped_matmul.visits import row_tile
from hybridserve.pallas_kernels.grouped_mlp.gpu_sort import Sorting, sort
from hybridserve.pallas_kernels.grouped_mlp.gpu_sum import weighted_sum
from hybridserve.pallas_kernels.grouped_mlp.operands import Mlps
from hybridserve.pallas_kernels.select_experts.routing import Routing

TILES = matmul.TILES


def unsupported(shape: MlpShape, gpu: Gpu) -> str | None:
    return matmul.unsupported(shape.gate_up, gpu) or matmul.unsupported(shape.down, gpu)


def run(
    mlps: Mlps,
    x: Array,
    routing: Routing | None = None,
    shared: Mlps | None = None,
    residual: Array | None = None,
    *,
    interpret: bool,
    most_rows: int = TILES["most_rows"][0],
    most_outputs: int = TILES["most_outputs"][0],
) -> Array:
    (tokens, hidden), groups = x.shape, len(mlps.down.weights)
    gate_up, down = _in_whole_blocks(mlps)
    shared_gate_up, shared_down = _in_whole_blocks(shared) if shared else (None, None)
    x, residual = jax.tree.map(lambda rows: jnp.pad(rows, ((0, 0), (0, -hidden % WGMMA_ROWS))), (x, residual))

    def through_mlps(rows: Inputs, plan: Plan | None, tile: int) -> Array:
        launch = Launch(tile, most_outputs, x.dtype, interpret)
        inner = matmul.multiply(
            gate_up, shared_gate_up, rows, plan, launch, mlps.nonlinearity, down.activations
        )
        out: Array = matmul.multiply(down, shared_down, inner, plan, launch).values
        return out

    if routing is None:
        out = through_mlps(Inputs(x), None, row_tile(tokens, 1, FEWEST_ROWS, most_rows))[:tokens]
        return (out if residual is None else residual + out)[:, :hidden]
    sorting = Sorting(tokens, routing.chosen.shape[1], groups, shared is not None, most_rows)
    rows, places, plan = sort(x, routing.chosen, sorting, gate_up.activations, interpret)
    results = through_mlps(rows, plan, sorting.tile)
    return weighted_sum(results, places, routing, sorting.shared, residual, interpret)[:, :hidden]


def _in_whole_blocks(mlps: Mlps) -> tuple[Matrix, Matrix]:
    """This changes only a tiny model's weights. A gate and what it gates are padded apart."""

    def padded(matrix: Matrix, parts: int) -> Matrix:
        groups = len(matrix.weights)
        apart = jax.tree.map(lambda array: array.reshape(groups * parts, -1, array.shape[2]), matrix[:2])
        whole = padded_weights(apart[0], apart[1], WGMMA_ROWS)
        weights, scales = jax.tree.map(lambda array: array.reshape(groups, -1, array.shape[2]), whole)
        return Matrix(weights, scales, matrix.activations)

    return padded(mlps.gate_up, mlps.nonlinearity.parts), padded(mlps.down, 1)
