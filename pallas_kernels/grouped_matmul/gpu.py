"""The grouped matmul in Mosaic GPU: prepares the kernel's rows, and finishes what it leaves undone."""

import jax.numpy as jnp
from jaxtyping import Array

from hybridserve.pallas_kernels.common.gpus import Gpu
from hybridserve.pallas_kernels.common.shapes import MatmulShape
from hybridserve.pallas_kernels.grouped_matmul import gpu_mma, gpu_wgmma
from hybridserve.pallas_kernels.grouped_matmul.gpu_fragments import SHARE, in_fragment_order
from hybridserve.pallas_kernels.grouped_matmul.gpu_padding import SIDE, as_served, multiples_for
from hybridserve.pallas_kernels.grouped_matmul.gpu_rows import Inputs, quantise
from hybridserve.pallas_kernels.grouped_matmul.gpu_tile import Plan
from hybridserve.pallas_kernels.grouped_matmul.gpu_tiling import (
    FEWEST_ROWS,
    MOST_OUTPUTS,
    MOST_ROWS,
    Launch,
    choose_tiling,
    takes_wgmma,
    tallest_tile,
)
from hybridserve.pallas_kernels.grouped_matmul.operands import (
    FP8,
    Float32Results,
    Fp8Activations,
    Matrix,
    Nonlinearity,
    abstract_matrix,
    after,
    result_dtype,
)
from hybridserve.pallas_kernels.grouped_matmul.visits import plan_visits, row_tile

TILES = {"most_rows": (MOST_ROWS, 64), "most_outputs": (MOST_OUTPUTS, 128)}
"""At the largest, registers hold three float32 tiles of 128 by 128: two sums, and one step's product."""


def unsupported(shape: MatmulShape, gpu: Gpu) -> str | None:
    if shape.dtype not in ("bfloat16", "float16"):
        return f"needs bfloat16 or float16, since the matrix unit would round {shape.dtype}"
    if shape.block and shape.is_four_bit and shape.block[1] % SHARE:
        return f"needs groups of a multiple of {SHARE} weights, not {shape.block[1]}"
    matrix, outputs, inputs = abstract_matrix(shape), shape.outputs, shape.inputs
    if shape.block and not shape.is_four_bit:
        outputs, inputs = shape.block
    by_output, by_input = multiples_for(matrix)
    if min(outputs, inputs) < SIDE or outputs % by_output or inputs % by_input:
        what = "blocks of weights" if matrix.has_block_scales else "weights"
        sizes = f"a multiple of {by_output}x{by_input}, from {SIDE}x{SIDE} on"
        return f"needs {what} of {sizes}, not {outputs}x{inputs}"
    return None


def run(
    matrix: Matrix,
    x: Array,
    sizes: Array,
    leading: Array | None = None,
    results: Float32Results | None = None,
    *,
    interpret: bool,
    gpu: Gpu,
    most_rows: int = TILES["most_rows"][0],
    most_outputs: int = TILES["most_outputs"][0],
) -> Array:
    rows, (groups, outputs, _) = len(x), matrix.weights.shape
    matrix = as_served(matrix, gpu, multiples_for(matrix))
    x = jnp.pad(x, ((0, 0), (0, matrix.inputs - x.shape[1])))
    tile = row_tile(rows, groups, FEWEST_ROWS, min(most_rows, tallest_tile(matrix, gpu)))
    launch = Launch(tile, most_outputs, result_dtype(x, results), gpu, interpret)
    x = ordered_for(matrix, x, launch)
    if groups == 1:
        margin = 0 if leading is None else leading.shape[1]
        out: Array = multiply(matrix, None, Inputs(x), None, launch, margin=margin).values
        if leading is not None and out.shape[1] > matrix.weights.shape[1]:
            out = out.at[:rows, :margin].set(leading.astype(out.dtype))  # XLA does this in place
            return out[:rows, : margin + outputs]
        return after(leading, out[:rows, :outputs])
    # Each group's rows are gathered into whole tiles. `grouped_mlp` sorts them so to begin with.
    visits = plan_visits(sizes, rows + tile, tile, 1)
    tiled = Inputs(x.at[(visits.start[:, None] + jnp.arange(tile)).ravel()].get(mode="clip"))
    out = multiply(matrix, None, tiled, Plan(visits.total, visits.group), launch).values
    row = jnp.arange(rows)
    visit = jnp.searchsorted(visits.end, row, side="right", method="compare_all")
    return after(leading, out[visit * tile + row - visits.start[visit], :outputs])


def ordered_for(matrix: Matrix, x: Array, launch: Launch, parts: int = 1) -> Array:
    """The rows with their inputs in the order that `multiply` takes.

    `wgmma` reads them from memory, so they must lie there in the order that unpacked nibbles have.
    """
    is_needed = matrix.nibbles and takes_wgmma(matrix, launch.gpu, launch.rows, parts)
    return in_fragment_order(x) if is_needed else x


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
    tiling = choose_tiling(matrix, rows // launch.rows, launch, nonlinearity, then)
    run_kernel = (gpu_wgmma if tiling.wgmma else gpu_mma).run_kernel
    if matrix.activations is None:
        if tiling.wgmma or rows > launch.rows:  # `mma` copies only the rows that a lone tile has
            x = Inputs(jnp.pad(x.values, ((0, rows - len(x.values)), (0, 0))))
    elif x.scales is None:
        x = quantise(x.values, rows, matrix.activations, launch.interpret)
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
