"""What the XLA forms share: products at the right precision, and slot access that honours null."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from hybridserve.pallas_kernels.rows import NULL_SLOT


def product(subscripts: str, a: Array, b: Array) -> Array:
    """An einsum that accumulates in float32, and does not let a matrix unit round float32 inputs."""
    precision = jax.lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=jnp.float32)


def load(pool: Array, slots: Array) -> Array:
    present = jnp.expand_dims(slots != NULL_SLOT, tuple(range(slots.ndim, slots.ndim + pool.ndim - 1)))
    return jnp.where(present, pool[jnp.maximum(slots, 0)], 0)


def store(pool: Array, slots: Array, states: Array) -> Array:
    return pool.at[jnp.where(slots == NULL_SLOT, len(pool), slots)].set(
        states.astype(pool.dtype), mode="drop"
    )
