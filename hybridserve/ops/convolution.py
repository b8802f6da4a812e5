"""The short causal convolution."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def shifted_sums(
    past: Float[Array, "batch width-1 channels"],
    x: Float[Array, "batch length channels"],
    taps: Float[Array, "width channels"],
    bias: Float[Array, "channels"] | None,
    silu: bool = True,
) -> tuple[Float[Array, "batch width-1 channels"], Float[Array, "batch length channels"]]:
    """The XLA form. Returns the last inputs, and the outputs."""
    length, known = x.shape[1], jnp.concatenate([past, x], axis=1)
    out = sum(known[:, at : at + length].astype(jnp.float32) * tap for at, tap in enumerate(taps))
    out = jnp.asarray(out if bias is None else out + bias)
    return known[:, length:], (jax.nn.silu(out) if silu else out).astype(x.dtype)
