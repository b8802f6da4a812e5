"""A projection in plain XLA, and the norm and the activation that may stand beside it."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from hybridserve.pallas_kernels.common.xla_support import product


def projected(
    x: Float[Array, "T inputs"], weight: Float[Array, "outputs inputs"], dtype: DTypeLike
) -> Float[Array, "T outputs"]:
    """`x @ weight.T`, summed in float32, in the form that each kind of device runs fastest."""
    return jax.lax.platform_dependent(
        x,
        weight,
        cuda=functools.partial(on_gpu, dtype=dtype),
        default=functools.partial(_through_float32, dtype=dtype),
    )


def on_gpu(x: Array, weight: Array, dtype: DTypeLike) -> Array:
    if len(x) == 1:
        # A matmul's tiles are at least 16 tokens tall, and too few of them are loading at once.
        # Without the barriers, XLA would cut the sum up among its readers' kernels.
        row = jax.lax.optimization_barrier(x).astype(jnp.float32)
        sums = jnp.sum(row * weight.astype(jnp.float32), axis=-1)
        return jax.lax.optimization_barrier(sums[None].astype(dtype))
    if x.dtype == jnp.float32:
        return _through_float32(x, weight, dtype)
    # cuBLAS rounds as it writes. A float32 result would be written, read and written again.
    return jnp.einsum("ti,oi->to", x, weight, preferred_element_type=dtype)


def _through_float32(x: Array, weight: Array, dtype: DTypeLike) -> Array:
    return product("ti,oi->to", x, weight).astype(dtype)


def normalised(x: Array, eps: float) -> Array:
    """In float32."""
    wide = x.astype(jnp.float32)
    return wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps)


def silu_gated(x: Array, gate: Array) -> Array:
    return (x * jax.nn.silu(gate.astype(jnp.float32))).astype(x.dtype)


def swiglu(y: Float[Array, "T 2*width"]) -> Float[Array, "T width"]:
    gate, up = jnp.split(y, 2, axis=-1)
    return silu_gated(up, gate)
