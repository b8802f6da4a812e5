"""The grouped matmul in float32: every row meets every group, and keeps its own group's result."""

import jax
import jax.numpy as jnp
from jaxtyping import Array


def run(weights: Array, scales: Array | None, x: Array, sizes: Array) -> Array:
    owners = jnp.searchsorted(jnp.cumsum(sizes), jnp.arange(len(x)), side="right")

    def add_group(group: Array, out: Array) -> Array:
        matrix = weights[group].astype(jnp.float32)
        if scales is not None:
            block = matrix.shape[0] // scales.shape[1], matrix.shape[1] // scales.shape[2]
            matrix *= scales[group].repeat(block[0], axis=0).repeat(block[1], axis=1)
        return jnp.where(owners[:, None] == group, x.astype(jnp.float32) @ matrix.T, out)

    return jax.lax.fori_loop(0, len(sizes), add_group, jnp.zeros((len(x), weights.shape[1]))).astype(x.dtype)
