"""The norms, and a sublayer's input."""

import dataclasses

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from hybridserve.models.config import ModelConfig
from hybridserve.models.weights import weight
from hybridserve.pallas_kernels.common.xla_projection import normalised


class RMSNorm(nnx.Module):
    def __init__(self, name: str, size: int, eps: float, offset: float = 0.0, *, groups: int = 1) -> None:
        """Each of `groups` runs of `size` channels is normalised alone."""
        self.eps, self.offset, self.groups = eps, offset, groups
        self.scale = weight({f"{name}.weight": (groups * size,)}, "float32", dummy_mean=1 - offset)

    def __call__(self, x: Array) -> Array:
        runs = [normalised(run, self.eps) for run in jnp.split(x, self.groups, axis=-1)]
        return (jnp.concatenate(runs, axis=-1) * (self.offset + self.scale[...])).astype(x.dtype)


class LayerNorm(nnx.Module):
    def __init__(self, name: str, size: int, eps: float) -> None:
        self.eps = eps
        self.scale = weight({f"{name}.weight": (size,)}, "float32", dummy_mean=1.0)
        self.bias = weight({f"{name}.bias": (size,)}, "float32")

    def __call__(self, x: Array) -> Array:
        centred = x - jnp.mean(x, axis=-1, keepdims=True, dtype=jnp.float32)
        return (normalised(centred, self.eps) * self.scale[...] + self.bias[...]).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class SublayerInput:
    """What a mixer or an MLP is given. Its first projection applies the norm, and its last adds the residual.

    For a few tokens, each is then part of that projection's kernel.
    """

    x: Float[Array, "T hidden"]
    norm: RMSNorm | None = None
    residual: Float[Array, "T hidden"] | None = None

    def __len__(self) -> int:
        return len(self.x)

    @property
    def dtype(self) -> jnp.dtype:
        return self.x.dtype

    @property
    def normed(self) -> Float[Array, "T hidden"]:
        return self.norm(self.x) if self.norm else self.x


def added(residual: Array | None, out: Array) -> Array:
    return out if residual is None else residual + out


def model_norm(name: str, config: ModelConfig, groups: int = 1) -> RMSNorm:
    return RMSNorm(name, config.hidden_size, config.norm_eps, config.norm_offset, groups=groups)
