"""The grouped matmul as a loop over tiles of rows, each multiplied by the weights of its first row's group.

A tile that runs past its group's end spoils the rows that follow, and the next tile overwrites them.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from hybridserve.pallas_kernels.common.xla_support import product
from hybridserve.pallas_kernels.grouped_matmul.blocks import scaled
from hybridserve.pallas_kernels.grouped_matmul.operands import Fp8Activations, after
from hybridserve.pallas_kernels.grouped_matmul.visits import row_tile

_MOST_ROWS = 512


def run(
    weights: Array,
    scales: Array | None,
    x: Array,
    sizes: Array,
    activations: Fp8Activations | None = None,
    leading: Array | None = None,
) -> Array:
    if len(weights) == 1:
        return after(leading, _multiply(weights, scales, x, 0))
    tile = row_tile(len(x), len(weights), 1, _MOST_ROWS)
    ends = jnp.cumsum(sizes)
    padded = jnp.pad(x, ((0, tile - 1), (0, 0)))

    def advance(state: tuple[Array, Array]) -> tuple[Array, Array]:
        start, out = state
        # A CPU widens fp8 before slicing it, and without this would widen every group, outside the loop.
        held, group = lax.optimization_barrier((weights, jnp.sum(ends <= start)))
        result = _multiply(held, scales, lax.dynamic_slice_in_dim(padded, start, tile), group)
        return jnp.minimum(start + tile, ends[group]), lax.dynamic_update_slice_in_dim(out, result, start, 0)

    out = jnp.zeros((len(padded), weights.shape[1]), x.dtype)
    _, out = lax.while_loop(lambda state: state[0] < ends[-1], advance, (jnp.int32(0), out))
    return after(leading, out[: len(x)])


def _multiply(weights: Array, scales: Array | None, x: Array, group: Array | int) -> Array:
    matrix = weights[group] if scales is None else scaled(weights[group], scales[group])
    return product("mk,nk->mn", x, matrix.astype(x.dtype)).astype(x.dtype)
