"""What attention's ops take: the QKV projection's result, its norms and RoPE, and the queries."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from hybridserve.pallas_kernels.common.examples import Scenario
from hybridserve.pallas_kernels.common.shapes import AttentionShape
from hybridserve.pallas_kernels.common.xla_projection import normalised

_TOKEN_ALIGNMENT = 8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Qkv:
    """The QKV projection's whole result. A GPU would copy a slice of it to hand that to a kernel.

    A token has its query heads, each followed by its gate if `gated`, then its keys, then its values.
    """

    values: Float[Array, "T channels"]
    heads: int = dataclasses.field(metadata={"static": True})
    head_dim: int = dataclasses.field(metadata={"static": True})
    gated: bool = dataclasses.field(default=False, metadata={"static": True})
    kv_scales: Float[Array, "2"] | None = None
    """The pool holds keys and values divided by these. Queries take on the first, and outputs the second."""

    @classmethod
    def example(cls, shape: AttentionShape, scenario: Scenario, rng: np.random.Generator) -> Self:
        channels = (shape.heads * (1 + shape.gated) + 2 * shape.kv_heads) * shape.head_dim
        values = rng.standard_normal((scenario.padded_tokens, channels), np.float32)
        projected: Any = scenario.activations(values, shape.dtype)
        scales: Any = np.array([0.3, 1.7], np.float32) if shape.scaled else None
        return cls(projected, shape.heads, shape.head_dim, shape.gated, scales)

    def queries(self) -> Float[Array, "T heads head_dim"]:
        return self._queries_and_gates()[..., : self.head_dim]

    def keys_and_values(self) -> list[Float[Array, "T kv_heads head_dim"]]:
        halves = jnp.split(self.values[:, self.heads * (1 + self.gated) * self.head_dim :], 2, axis=-1)
        return [half.reshape(len(half), -1, self.head_dim) for half in halves]

    def gate(self, out: Float[Array, "T heads head_dim"]) -> Float[Array, "T heads head_dim"]:
        """Attention's output times the values' scale and the sigmoid of its gates, where it has those."""
        result = out if self.kv_scales is None else out.astype(jnp.float32) * self.kv_scales[1]
        if self.gated:
            result *= jax.nn.sigmoid(self._queries_and_gates()[..., self.head_dim :].astype(jnp.float32))
        return result.astype(out.dtype)

    def _queries_and_gates(self) -> Array:
        width = (1 + self.gated) * self.head_dim
        return self.values[:, : self.heads * width].reshape(len(self.values), self.heads, width)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QkNorms:
    """An RMS norm of each query head and each key head, which is then multiplied by `offset + scale`."""

    q_scale: Float[Array, "head_dim"]
    k_scale: Float[Array, "head_dim"]
    eps: float = dataclasses.field(metadata={"static": True})
    offset: float = dataclasses.field(metadata={"static": True})

    def __call__(self, x: Float[Array, "T heads head_dim"], scale: Array) -> Float[Array, "T heads head_dim"]:
        return (normalised(x, self.eps) * (self.offset + scale)).astype(x.dtype)


class Rotation(NamedTuple):
    """RoPE at each token. Channel `i` pairs with `i + pairs`, and those from `2 * pairs` on pass through."""

    cos: Float[Array, "T pairs"]
    sin: Float[Array, "T pairs"]

    def __call__(self, x: Float[Array, "T heads dim"]) -> Float[Array, "T heads dim"]:
        cos, sin, pairs = self.cos[:, None], self.sin[:, None], self.cos.shape[1]
        first, second, rest = jnp.split(x.astype(jnp.float32), [pairs, 2 * pairs], axis=-1)
        rotated = first * cos - second * sin, second * cos + first * sin, rest
        return jnp.concatenate(rotated, axis=-1).astype(x.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Queries:
    """A step's queries as the GPU's attention reads them: by KV head, and padded to whole copies.

    Other back ends go through `of` and `by_token`, and XLA cancels the two.
    """

    values: Float[Array, "kv_heads padded_tokens group dim"]
    tokens: int = dataclasses.field(metadata={"static": True})

    @staticmethod
    def padded(tokens: int) -> int:
        return tokens + -tokens % _TOKEN_ALIGNMENT

    @classmethod
    def of(cls, q: Float[Array, "T heads dim"], kv_heads: int) -> Self:
        tokens, _, dim = q.shape
        grouped = q.reshape(tokens, kv_heads, -1, dim).swapaxes(0, 1)
        return cls(jnp.pad(grouped, [(0, 0), (0, cls.padded(tokens) - tokens), (0, 0), (0, 0)]), tokens)

    def by_token(self) -> Float[Array, "T heads dim"]:
        return self.values[:, : self.tokens].swapaxes(0, 1).reshape(self.tokens, -1, self.values.shape[-1])
