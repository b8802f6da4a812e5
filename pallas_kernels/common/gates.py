"""What a recurrence takes besides q, k and v: the gates of its update, and the gated norm of its output.

Both are as the projection left them. A GPU's decode computes them in its kernel, and all else calls them.
"""

import dataclasses
import math
from typing import Literal, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from hybridserve.pallas_kernels.common.columns import View
from hybridserve.pallas_kernels.common.xla_projection import normalised
from hybridserve.pallas_kernels.common.xla_support import unfused_on_cpu


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Gates:
    """With dt = clip(softplus(step + step_bias)), the log of a head's decay is -exp(log_rate) * dt.

    KDA has no `log_rate`. Its `step` is the log of each key channel's decay already, in float32.
    """

    step: View
    strength: View | None
    """The logit of beta. Mamba-2 has none, and writes dt * v."""
    log_rate: Float[Array, "heads"] | None = None
    step_bias: Float[Array, "heads"] | None = None
    skip: Float[Array, "heads"] | None = None
    """How much of v is added to the output."""
    limits: tuple[float, float] = dataclasses.field(default=(0.0, math.inf), metadata={"static": True})

    def head(self, tokens: int) -> Self:
        """Those of the first tokens."""
        step, strength = jax.tree.map(lambda x: x[:tokens], (self.step, self.strength))
        return dataclasses.replace(self, step=step, strength=strength)

    def applied(self, v: Array) -> tuple[Array, Array, Array | None]:
        """The v, g and beta of `linear_recurrence`."""
        step = self.step.sliced().astype(jnp.float32)
        beta = jax.nn.sigmoid(self.strength.sliced().astype(jnp.float32)) if self.strength else None
        if self.log_rate is None or self.step_bias is None:
            return v, step.reshape(*v.shape[:-1], -1), beta
        dt = jnp.clip(jax.nn.softplus(step + self.step_bias), *self.limits)
        written = v if self.strength else (v * dt[..., None]).astype(v.dtype)
        return written, -jnp.exp(self.log_rate) * dt, beta

    def with_skip(self, out: Array, v: Array) -> Array:
        return out if self.skip is None else (out + v * self.skip[:, None]).astype(out.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GatedNorm:
    """An RMS norm of each head's output, multiplied by an activation of `gate`."""

    gate: View
    scale: Float[Array, "value_dim"]
    eps: float = dataclasses.field(metadata={"static": True})
    activation: Literal["silu", "sigmoid"] = dataclasses.field(metadata={"static": True})

    def __call__(self, out: Float[Array, "T heads value_dim"]) -> Float[Array, "T heads value_dim"]:
        gate = self.gate.sliced()[: len(out)].astype(jnp.float32)
        gate = unfused_on_cpu(gate).reshape(out.shape)
        normed = normalised(out, self.eps) * self.scale
        opened = jax.nn.silu(gate) if self.activation == "silu" else jax.nn.sigmoid(gate)
        return unfused_on_cpu((normed.astype(out.dtype) * opened).astype(out.dtype))
