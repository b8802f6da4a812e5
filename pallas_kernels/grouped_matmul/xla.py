"""The grouped matmul as a loop over the tiles of rows that exist, each against one group's weights."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from hybridserve.pallas_kernels.xla_support import product

_MAX_TILE = 512


def run(weights: Array, scales: Array | None, x: Array, sizes: Array) -> Array:
    def multiply(rows: Array, group: Array | int) -> Array:
        matrix = weights[group]
        if scales is not None:
            matrix = _scaled(matrix, scales[group])
        return product("mk,nk->mn", rows, matrix.astype(x.dtype)).astype(x.dtype)

    if len(weights) == 1:
        return multiply(x, 0)
    tile = min(-(-2 * len(x) // len(weights)), _MAX_TILE)
    ends = jnp.cumsum(sizes)
    padded = jnp.pad(x, ((0, tile), (0, 0)))

    def advance(state: tuple[Array, Array]) -> tuple[Array, Array]:
        start, out = state
        group = jnp.sum(ends <= start)
        result = multiply(lax.dynamic_slice_in_dim(padded, start, tile), group)
        return jnp.minimum(start + tile, ends[group]), lax.dynamic_update_slice_in_dim(out, result, start, 0)

    out = jnp.zeros((len(padded), weights.shape[1]), x.dtype)
    return lax.while_loop(lambda state: state[0] < ends[-1], advance, (jnp.int32(0), out))[1][: len(x)]


def _scaled(matrix: Array, scales: Array) -> Array:
    blocks = matrix.reshape(len(scales), -1, scales.shape[1], matrix.shape[1] // scales.shape[1])
    return (blocks.astype(jnp.float32) * scales[:, None, :, None]).reshape(matrix.shape)
