"""The grouped matmul as a loop over tiles of rows, each multiplied by the weights of its first row's group.

A tile that runs past its group's end spoils the rows that follow, and the next tile overwrites them.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from hybridserve.pallas_kernels.common.xla_support import product
from hybridserve.pallas_kernels.grouped_matmul.operands import Float32Results, Matrix, after, result_dtype
from hybridserve.pallas_kernels.grouped_matmul.visits import row_tile
from hybridserve.pallas_kernels.grouped_matmul.widening import widened

_MOST_ROWS = 512


def run(
    matrix: Matrix,
    x: Array,
    sizes: Array,
    leading: Array | None = None,
    results: Float32Results | None = None,
) -> Array:
    (groups, outputs, _), dtype = matrix.weights.shape, result_dtype(x, results)
    if groups == 1:
        return after(leading, _multiply(matrix, x, 0).astype(dtype))
    tile = row_tile(len(x), groups, 1, _MOST_ROWS)
    ends = jnp.cumsum(sizes)
    padded = jnp.pad(x, ((0, tile - 1), (0, 0)))

    def advance(state: tuple[Array, Array]) -> tuple[Array, Array]:
        start, out = state
        # A CPU widens fp8 before slicing it, and without this would widen every group, outside the loop.
        held, group = lax.optimization_barrier((matrix, jnp.sum(ends <= start)))
        result = _multiply(held, lax.dynamic_slice_in_dim(padded, start, tile), group).astype(dtype)
        return jnp.minimum(start + tile, ends[group]), lax.dynamic_update_slice_in_dim(out, result, start, 0)

    out = jnp.zeros((len(padded), outputs), dtype)
    _, out = lax.while_loop(lambda state: state[0] < ends[-1], advance, (jnp.int32(0), out))
    return after(leading, out[: len(x)])


def _multiply(matrices: Matrix, x: Array, group: Array | int) -> Array:
    matrix: Matrix = jax.tree.map(lambda array: array[group], matrices)
    sums = product("mk,nk->mn", x, widened(matrix._replace(row_scales=None)).astype(x.dtype))
    return sums if matrix.row_scales is None else sums * matrix.row_scales
