"""What the XLA forms share: products at the right precision, and access to a pool that never copies it."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array


def product(subscripts: str, a: Array, b: Array) -> Array:
    """An einsum that accumulates in float32, and does not let a matrix unit round float32 inputs."""
    precision = jax.lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=jnp.float32)


def unfused_on_cpu[T](arrays: T) -> T:
    """On a CPU, a fusion that also slices, joins or reshapes its arrays takes several times as long."""
    kept: T = jax.lax.platform_dependent(arrays, cpu=jax.lax.optimization_barrier, default=lambda x: x)
    return kept


def gather(pool: Array, *index: Array, block: Sequence[int] = ()) -> Array:
    """`pool[*index]`, cut down to `block` if that is given."""

    def plainly(pool: Array, index: tuple[Array, ...]) -> Array:
        return pool[*index, *map(slice, block)]

    def as_bytes(pool: Array, index: tuple[Array, ...]) -> Array:
        pool, index = jax.lax.optimization_barrier((pool, index))  # or the view leaves the loop, as a copy
        return plainly(pool.view(jnp.uint8), index).view(pool.dtype)

    if pool.dtype.itemsize == 1:  # on a CPU, XLA would widen a whole pool of FP8 to gather from it
        return jax.lax.platform_dependent(pool, index, cpu=as_bytes, default=plainly)
    return plainly(pool, index)


def scatter(pool: Array, units: Array, blocks: Array) -> Array:
    """Writes each block at the start of its unit of the pool, unless that is out of range."""

    def at_once(pool: Array, units: Array, blocks: Array) -> Array:
        return pool.at[units, *map(slice, blocks.shape[1:])].set(blocks, mode="drop")

    def uncopied(pool: Array, units: Array, blocks: Array) -> Array:
        """In the form to which XLA rewrites every scatter. On a CPU, that rewriting copies the blocks."""
        axes = jax.lax.ScatterDimensionNumbers(tuple(range(1, blocks.ndim + 1)), (), (0,))
        return jax.lax.scatter(pool, units[:, None], blocks[:, None], axes, mode="drop")

    def in_turn(pool: Array, units: Array, blocks: Array) -> Array:
        (live,) = jnp.nonzero(units < len(pool), size=len(units))

        def put(index: Array, pool: Array) -> Array:
            return overwrite(pool, blocks[live[index]][None], (units[live[index]], *[0] * (pool.ndim - 1)))

        return jax.lax.fori_loop(0, jnp.sum(units < len(pool)), put, pool)

    # On a CPU, XLA would widen a whole pool of FP8 to scatter into it.
    on_cpu = in_turn if pool.dtype.itemsize == 1 else uncopied
    return jax.lax.platform_dependent(pool, units, blocks, cpu=on_cpu, default=at_once)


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


def with_decodes(out: Array, decoded: Array, num_decoded: Array) -> Array:
    """`out`, with its first `num_decoded` tokens taken from `decoded`. Its other tokens are not moved."""
    first = out[: len(decoded)]
    merged = jnp.where(jax.lax.broadcasted_iota(jnp.int32, first.shape, 0) < num_decoded, decoded, first)
    return jax.lax.dynamic_update_slice_in_dim(out, merged, 0, axis=0)


def as_type(x: Array, dtype: str) -> Array:
    """The same bits as numbers of another type, so that the last axis may change its length."""
    if (ratio := np.dtype(dtype).itemsize // x.dtype.itemsize) > 1:
        x = x.reshape(*x.shape[:-1], -1, ratio)
    bits = jax.lax.bitcast_convert_type(x, dtype)
    return bits.reshape(*x.shape[:-1], -1) if bits.ndim > x.ndim else bits
