"""The grouped matmul in Mosaic GPU: prepares the kernel's rows, and finishes what it leaves undone."""

import jax.numpy as jnp
from jaxtyping import Array

from hybridserve.pallas_kernels.common.gpus import Gpu
from hybridserve.pallas_kernels.common.mosaic_gpu import needs_hopper
from hybridserve.pallas_kernels.common.shapes import MatmulShape
from hybridserve.pallas_kernels.grouped_matmul.blocks import in_whole_blocks
from hybridserve.pallas_kernels.grouped_matmul.gpu_kernel import Plan, run_kernel
from hybridserve.pallas_kernels.grouped_matmul.gpu_rows import Inputs, quantise
from hybridserve.pallas_kernels.grouped_matmul.gpu_tiling import (
    FEWEST_ROWS,
    MOST_OUTPUTS,
    MOST_ROWS,
    WGMMA_ROWS,
    Launch,
    choose_tiling,
)
from hybridserve.pallas_kernels.grouped_matmul.operands import (
    FP8,
    Float32Results,
    Fp8Activations,
    Matrix,
    Nonlinearity,
    after,
)
from hybridserve.pallas_kernels.grouped_matmul.visits import plan_visits, row_tile

TILES = {"most_rows": (MOST_ROWS, 64), "most_outputs": (MOST_OUTPUTS, 128)}
"""At the largest, registers hold three float32 tiles of 128 by 128: two sums, and one step's product."""


def unsupported(shape: MatmulShape, gpu: Gpu) -> str | None:
    if reason := needs_hopper(gpu):
        return reason
    if shape.dtype not in ("bfloat16", "float16"):
        return f"needs bfloat16 or float16, since the matrix unit would round {shape.dtype}"
    if shape.is_four_bit or shape.row_scales or shape.float32_results:
        return "has no form for four-bit weights, row scales or float32 results"
    outputs, inputs = shape.block or (shape.outputs, shape.inputs)
    if outputs % WGMMA_ROWS or inputs % WGMMA_ROWS:
        return f"needs weights in blocks of a multiple of {WGMMA_ROWS} each way, not {outputs}x{inputs}"
    return None


def run(
    matrix: Matrix,
    x: Array,
    sizes: Array,
    leading: Array | None = None,
    results: Float32Results | None = None,
    *,
    interpret: bool,
    most_rows: int = TILES["most_rows"][0],
    most_outputs: int = TILES["most_outputs"][0],
) -> Array:
    rows, (groups, outputs, _) = len(x), matrix.weights.shape
    weights, scales, x = in_whole_blocks(matrix.weights, matrix.scales, x, WGMMA_ROWS)
    matrix, tile = Matrix(weights, scales, matrix.activations), row_tile(rows, groups, FEWEST_ROWS, most_rows)
    launch = Launch(tile, most_outputs, x.dtype, interpret)
    if groups == 1:
        margin = 0 if leading is None else leading.shape[1]
        out: Array = multiply(matrix, None, Inputs(x), None, launch, margin=margin).values
        if leading is not None and out.shape[1] > weights.shape[1]:
            return out.at[:rows, :margin].set(leading)[:rows, : margin + outputs]  # XLA does this in place
        return after(leading, out[:rows, :outputs])
    # Each group's rows are gathered into whole tiles. `grouped_mlp` sorts them so to begin with.
    visits = plan_visits(sizes, rows + tile, tile, 1)
    tiled = Inputs(x.at[(visits.start[:, None] + jnp.arange(tile)).ravel()].get(mode="clip"))
    out = multiply(matrix, None, tiled, Plan(visits.total, visits.group), launch).values
    row = jnp.arange(rows)
    visit = jnp.searchsorted(visits.end, row, side="right", method="compare_all")
    return after(leading, out[visit * tile + row - visits.start[visit], :outputs])


def multiply(
    matrix: Matrix,
    shared: Matrix | None,
    x: Inputs,
    plan: Plan | None,
    launch: Launch,
    nonlinearity: Nonlinearity | None = None,
    then: Fp8Activations | None = None,
    margin: int = 0,
) -> Inputs:
    """The result has whole tiles of rows. `then` is how the next matmul, if any, quantises them.

    What is to be quantised stays in float32 until then, so that every tiling rounds it alike.
    If the kernel can, it leaves `margin` columns unwritten before the product's. Otherwise there are none.
    """
    rows = len(x.values) + -len(x.values) % launch.rows
    if matrix.activations is None:
        x = Inputs(jnp.pad(x.values, ((0, rows - len(x.values)), (0, 0))))
    elif x.scales is None:
        x = quantise(x.values, rows, matrix.activations, launch.interpret)
    tiling = choose_tiling(matrix, rows // launch.rows, launch, nonlinearity, then)
    dtype = FP8 if tiling.quantises else jnp.float32 if then else launch.dtype
    if tiling.splits == 1:
        tiling = tiling.with_margin(margin)
        (values,), scales = run_kernel(matrix, shared, x, plan, tiling, launch, dtype)
    else:
        values, scales = run_kernel(matrix, shared, x, plan, tiling, launch, jnp.float32)
        values = values.sum(axis=0)
    if nonlinearity and not tiling.nonlinearity:
        values = nonlinearity(values)
    return Inputs(values.astype(dtype), scales)
