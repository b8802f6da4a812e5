"""The norm and the gate in float32, rounded once."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from hybridserve.pallas_kernels.common.columns import View
from hybridserve.pallas_kernels.gated_norm import Form


def run(scale: Array, x: Array, gate: View, form: Form) -> Array:
    wide, opened = x.astype(jnp.float32), jax.nn.silu(gate.sliced().astype(jnp.float32))
    measured = wide if form.before_gate else wide * opened
    return (wide * opened * jax.lax.rsqrt(jnp.mean(measured**2) + form.eps) * scale).astype(x.dtype)
