"""The layers that cache nothing."""

import itertools

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from hybridserve.models.weights import weight
from hybridserve.pallas_kernels.xla_support import product


class Linear(nnx.Module):
    """One matmul for all the projections that share an input. `outputs` gives their names and widths."""

    def __init__(self, inputs: int, outputs: dict[str, int], dtype: str, *, bias: bool = False) -> None:
        self.splits = tuple(itertools.accumulate(outputs.values()))[:-1]
        self.kernel = weight({f"{name}.weight": (width, inputs) for name, width in outputs.items()}, dtype)
        biases = {f"{name}.bias": (width,) for name, width in outputs.items()}
        self.bias = weight(biases, "float32") if bias else None

    def __call__(self, x: Float[Array, "T inputs"]) -> Float[Array, "T outputs"]:
        return self.in_float32(x).astype(x.dtype)

    def in_float32(self, x: Float[Array, "T inputs"]) -> Float[Array, "T outputs"]:
        y = product("ti,oi->to", x, self.kernel[...])
        return y if self.bias is None else y + self.bias[...]

    def parts(self, x: Float[Array, "T inputs"]) -> list[Array]:
        return jnp.split(self(x), self.splits, axis=-1)


class RMSNorm(nnx.Module):
    def __init__(self, name: str, size: int, eps: float, offset: float = 0.0) -> None:
        self.eps, self.offset = eps, offset
        self.scale = weight({f"{name}.weight": (size,)}, "float32", dummy_mean=1 - offset)

    def __call__(self, x: Array) -> Array:
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.eps)
        return (wide * (self.offset + self.scale[...])).astype(x.dtype)


class SwiGLU(nnx.Module):
    def __init__(self, name: str, hidden: int, inner: int, dtype: str, *, bias: bool) -> None:
        self.gate_up = Linear(
            hidden, {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, dtype, bias=bias
        )
        self.down = Linear(inner, {f"{name}.down_proj": hidden}, dtype, bias=bias)

    def __call__(self, x: Float[Array, "T hidden"]) -> Float[Array, "T hidden"]:
        gate, up = self.gate_up.parts(x)
        return self.down(silu_gated(up, gate))


def silu_gated(x: Array, gate: Array) -> Array:
    return (x * jax.nn.silu(gate.astype(jnp.float32))).astype(x.dtype)
