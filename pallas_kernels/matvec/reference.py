"""The projection and the steps around it in float32, rounded once."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from hybridserve.pallas_kernels.matvec import Norm, SwiGlu


def run(
    weight: Array, x: Array, norm: Norm | None, residual: Array | None, activation: SwiGlu | None
) -> Array:
    y = x.astype(jnp.float32)
    if norm:
        y = y / jnp.sqrt(jnp.mean(y**2, axis=1, keepdims=True) + norm.eps) * (norm.offset + norm.scale)
    y = y @ weight.astype(jnp.float32).T
    if activation:
        gate, up = jnp.split(y, 2, axis=1)
        y = gate * jax.nn.sigmoid(gate) * up
    return (y if residual is None else y + residual).astype(x.dtype)
