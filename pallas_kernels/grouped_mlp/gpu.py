"""The grouped MLP in Mosaic GPU: a sort, two matmuls and a sum. The first matmul applies the nonlinearity.

The shared expert is one more group of both matmuls, so its weights stream with the others'.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from hybridserve.pallas_kernels.common.gpus import Gpu
from hybridserve.pallas_kernels.common.shapes import MlpShape
from hybridserve.pallas_kernels.grouped_matmul import gpu as matmul
from hybridserve.pallas_kernels.grouped_matmul.gpu_padding import SIDE, as_served, multiples_for
from hybridserve.pallas_kernels.grouped_matmul.gpu_rows import Inputs
from hybridserve.pallas_kernels.grouped_matmul.gpu_tile import Plan
from hybridserve.pallas_kernels.grouped_matmul.gpu_tiling import FEWEST_ROWS, Launch, tallest_tile
from hybridserve.pallas_kernels.grouped_matmul.operands import Matrix
from hybridserve.pallas_kernels.grouped_matmul.visits import row_tile
from hybridserve.pallas_kernels.grouped_mlp.gpu_sort import Sorting, sort
from hybridserve.pallas_kernels.grouped_mlp.gpu_sum import weighted_sum
from hybridserve.pallas_kernels.grouped_mlp.operands import Mlps
from hybridserve.pallas_kernels.select_experts.routing import Routing

TILES = matmul.TILES


def unsupported(shape: MlpShape, gpu: Gpu) -> str | None:
    if shape.down.outputs % SIDE:
        return f"needs a hidden size that is a multiple of {SIDE}, not {shape.down.outputs}"
    return matmul.unsupported(shape.gate_up, gpu) or matmul.unsupported(shape.down, gpu)


def run(
    mlps: Mlps,
    x: Array,
    routing: Routing | None = None,
    shared: Mlps | None = None,
    residual: Array | None = None,
    *,
    interpret: bool,
    gpu: Gpu,
    most_rows: int = TILES["most_rows"][0],
    most_outputs: int = TILES["most_outputs"][0],
) -> Array:
    (tokens, hidden), groups = x.shape, len(mlps.down.weights)
    gate_up, down = _as_served(mlps, gpu)
    parts = mlps.nonlinearity.parts
    most_rows = min(most_rows, tallest_tile(gate_up, gpu, parts), tallest_tile(down, gpu))
    shared_gate_up, shared_down = _as_served(shared, gpu) if shared else (None, None)
    x, residual = jax.tree.map(lambda rows: jnp.pad(rows, ((0, 0), (0, -hidden % SIDE))), (x, residual))

    sorting = routing and Sorting(tokens, routing.chosen.shape[1], groups, shared is not None, most_rows)
    tile = sorting.tile if sorting else row_tile(tokens, 1, FEWEST_ROWS, most_rows)
    launch = Launch(tile, most_outputs, x.dtype, gpu, interpret)
    x = matmul.ordered_for(gate_up, x, launch, parts)  # before the sort makes many rows of each token

    def through_mlps(rows: Inputs, plan: Plan | None) -> Array:
        inner = matmul.multiply(
            gate_up, shared_gate_up, rows, plan, launch, mlps.nonlinearity, down.activations
        )
        inner = inner._replace(values=matmul.ordered_for(down, inner.values, launch))
        out: Array = matmul.multiply(down, shared_down, inner, plan, launch).values
        return out

    if not (routing and sorting):
        out = through_mlps(Inputs(x), None)[:tokens]
        return (out if residual is None else residual + out)[:, :hidden]
    rows, places, plan = sort(x, routing.chosen, sorting, gate_up.activations, interpret)
    results = through_mlps(rows, plan)
    return weighted_sum(results, places, routing, sorting.shared, residual, interpret)[:, :hidden]


def _as_served(mlps: Mlps, gpu: Gpu) -> tuple[Matrix, Matrix]:
    inner = max(multiples_for(mlps.gate_up)[0], multiples_for(mlps.down)[1])
    gate_up = as_served(mlps.gate_up, gpu, (inner, SIDE), mlps.nonlinearity.parts)
    return gate_up, as_served(mlps.down, gpu, (SIDE, inner))
