"""The experts' grouped matmul, with gradients that cost as much as the rows that were routed."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from hybridserve.pallas_kernels.common.xla_support import product
from hybridserve.pallas_kernels.grouped_matmul import xla
from hybridserve.pallas_kernels.grouped_matmul.operands import Matrix
from hybridserve.pallas_kernels.grouped_matmul.visits import row_tile

_MOST_ROWS = 512

type _Weights = Float[Array, "groups outputs inputs"]
type _Operands = tuple[_Weights, Float[Array, "rows inputs"], Int[Array, "groups"]]


def grouped_matmul(matrix: Matrix, x: Float[Array, "rows inputs"], sizes: Int[Array, "groups"]) -> Array:
    """The weights are plain, and every row is in a group."""
    return _multiply(matrix.weights, x, sizes)


@jax.custom_vjp
def _multiply(weights: _Weights, x: Array, sizes: Array) -> Array:
    """Its loop's length depends on the routing, so JAX cannot reverse it."""
    return xla.run(Matrix(weights, None), x, sizes)


def _forward(weights: _Weights, x: Array, sizes: Array) -> tuple[Array, _Operands]:
    return _multiply(weights, x, sizes), (weights, x, sizes)


def _backward(operands: _Operands, d_out: Float[Array, "rows outputs"]) -> tuple[_Weights, Array, None]:
    weights, x, sizes = operands
    d_weights = _outer_products(d_out, x, sizes).astype(weights.dtype)
    return d_weights, _multiply(weights.swapaxes(1, 2), d_out, sizes), None


_multiply.defvjp(_forward, _backward)


def _outer_products(d_out: Array, x: Array, sizes: Int[Array, "groups"]) -> _Weights:
    """Sums each group's, a tile of rows at a time."""
    tile, ends = row_tile(len(x), len(sizes), 1, _MOST_ROWS), jnp.cumsum(sizes)
    padded = [jnp.pad(rows, ((0, tile - 1), (0, 0))) for rows in (d_out, x)]

    def advance(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        start, sums = carry
        group = jnp.sum(ends <= start)
        in_group = (start + jnp.arange(tile) < ends[group])[:, None]
        tiles = (jnp.where(in_group, jax.lax.dynamic_slice_in_dim(rows, start, tile), 0) for rows in padded)
        total = sums[group] + product("ro,ri->oi", *tiles)
        return jnp.minimum(start + tile, ends[group]), jax.lax.dynamic_update_index_in_dim(
            sums, total, group, 0
        )

    zeros = jnp.zeros((len(sizes), d_out.shape[1], x.shape[1]), jnp.float32)
    return jax.lax.while_loop(lambda carry: carry[0] < ends[-1], advance, (jnp.int32(0), zeros))[1]
