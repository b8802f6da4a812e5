"""Both products and the activation in float32, rounded once."""

import jax
import jax.numpy as jnp
from jaxtyping import Array


def run(weight: Array, x: Array) -> Array:
    gate, up = jnp.split(x.astype(jnp.float32) @ weight.astype(jnp.float32).T, 2, axis=1)
    return (gate * jax.nn.sigmoid(gate) * up).astype(x.dtype)
