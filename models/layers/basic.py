"""The norm and the MLP."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from hybridserve.models.config import Formats, ModelConfig
from hybridserve.models.interface import Batch
from hybridserve.models.layers.linear import Linear
from hybridserve.models.sharding import Axis
from hybridserve.models.weights import weight


class RMSNorm(nnx.Module):
    def __init__(self, name: str, size: int, eps: float, offset: float = 0.0) -> None:
        self.eps, self.offset = eps, offset
        self.scale = weight({f"{name}.weight": (size,)}, "float32", dummy_mean=1 - offset)

    def __call__(self, x: Array) -> Array:
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.eps)
        return (wide * (self.offset + self.scale[...])).astype(x.dtype)


class SwiGLU(nnx.Module):
    def __init__(self, name: str, model: ModelConfig, formats: Formats) -> None:
        hidden, inner, bias = model.hidden_size, Axis("MLP channels", model.mlp_size), model.mlp_bias
        self.gate_up = Linear(
            hidden, {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, formats, bias=bias
        )
        self.down = Linear(inner, {f"{name}.down_proj": hidden}, formats, bias=bias)

    def __call__(self, x: Float[Array, "T hidden"], batch: Batch) -> Float[Array, "T hidden"]:
        return self.down(self.inner(x, batch), batch.kernels)

    def inner(self, x: Float[Array, "T hidden"], batch: Batch) -> Float[Array, "T inner"]:
        gate, up = self.gate_up.parts(x, batch.kernels)
        return silu_gated(up, gate)


def silu_gated(x: Array, gate: Array) -> Array:
    return (x * jax.nn.silu(gate.astype(jnp.float32))).astype(x.dtype)
