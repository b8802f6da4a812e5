"""What the XLA forms share: products at the right precision, and slot access that honours null."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array

from hybridserve.pallas_kernels.common.rows import NULL_SLOT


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


def overwrite(pool: Array, part: Array, start: Sequence[Array | int]) -> Array:
    """`dynamic_update_slice`, but that a CPU would convert all of an FP8 pool, and back, for each."""
    if pool.dtype.itemsize > 1:
        return jax.lax.dynamic_update_slice(pool, part, start)
    return jax.lax.platform_dependent(
        pool,
        part,
        cpu=lambda pool, part: jax.lax.dynamic_update_slice(
            pool.view(jnp.uint8), part.view(jnp.uint8), start
        ).view(pool.dtype),
        default=lambda pool, part: jax.lax.dynamic_update_slice(pool, part, start),
    )
