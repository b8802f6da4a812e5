"""The grouped matmul as a loop over tiles of rows, each multiplied by the weights of its first row's group.

A tile that runs past its group's end spoils the rows that follow, and the next tile overwrites them.
Quantised weights are widened a band of outputs at a time, so they take little temporary memory.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from hybridserve.pallas_kernels.common.xla_support import product
from hybridserve.pallas_kernels.grouped_matmul.operands import Float32Results, Matrix, after, result_dtype
from hybridserve.pallas_kernels.grouped_matmul.visits import row_tile
from hybridserve.pallas_kernels.grouped_matmul.widening import even_and_odd, widened

_MOST_ROWS = 512
_BAND_WEIGHTS, _CPU_BAND_WEIGHTS = 1 << 25, 1 << 19
"""A CPU's band stays in its cache once it is widened. An accelerator's is long enough to hide a launch."""
_BLOCK_OUTPUTS = 128
"""Every block of scales divides it."""
_FEW_ROWS = 16
"""Up to this many, a CPU multiplies float32 faster than it converts the weights to 16 bits."""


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
    """The product with one group's weights, in float32."""
    if matrices.is_plain:
        return product("mk,nk->mn", x, matrices.weights[group])
    in_bands = functools.partial(_in_bands, matrices._replace(row_scales=None), x, group)
    sums: Array = lax.platform_dependent(
        cpu=lambda: in_bands(_CPU_BAND_WEIGHTS, in_float32=len(x) <= _FEW_ROWS),
        default=lambda: in_bands(_BAND_WEIGHTS, in_float32=False),
    )
    return sums if matrices.row_scales is None else sums * matrices.row_scales[group]


def _in_bands(matrices: Matrix, x: Array, group: Array | int, most_weights: int, in_float32: bool) -> Array:
    outputs = matrices.weights.shape[1]
    band = min(outputs, _BLOCK_OUTPUTS * max(1, most_weights // (_BLOCK_OUTPUTS * matrices.inputs)))
    # Interleaving the rows' inputs is far less work than interleaving the weights'.
    parts = [x[:, ::2], x[:, 1::2]] if matrices.nibbles else [x]

    def multiply(rows: Array, numbers: Array) -> Array:
        if not in_float32:
            return product("mk,nk->mn", rows, numbers.astype(x.dtype))
        rounded = lax.reduce_precision(numbers, 8, jnp.finfo(x.dtype).nmant)  # as with more rows
        return product("mk,nk->mn", rows.astype(jnp.float32), rounded)

    def sums_of(matrix: Matrix) -> Array:
        numbers = even_and_odd(matrix) if matrix.nibbles else [widened(matrix)]
        return functools.reduce(jnp.add, map(multiply, parts, numbers))

    def put_band(index: Array, out: Array) -> Array:
        held, start = lax.optimization_barrier((matrices, jnp.minimum(index * band, outputs - band)))
        return lax.dynamic_update_slice_in_dim(out, sums_of(_band_of(held, group, start, band)), start, 1)

    if band == outputs:
        return sums_of(jax.tree.map(lambda array: array[group], matrices))
    out: Array = lax.fori_loop(0, -(-outputs // band), put_band, jnp.zeros((len(x), outputs), jnp.float32))
    return out


def _band_of(matrices: Matrix, group: Array | int, start: Array, size: int) -> Matrix:
    def cut(array: Array, axis: int) -> Array:
        each = matrices.weights.shape[1] // array.shape[axis]
        starts, sizes = [group, 0, 0], [1, *array.shape[1:]]
        starts[axis], sizes[axis] = start // each, size // each
        return lax.dynamic_slice(array, starts, sizes)[0]

    by_block = functools.partial(cut, axis=2 if matrices.nibbles else 1)
    scales, zeros = jax.tree.map(by_block, (matrices.scales, matrices.zeros))
    return matrices._replace(weights=cut(matrices.weights, 1), scales=scales, zeros=zeros)
