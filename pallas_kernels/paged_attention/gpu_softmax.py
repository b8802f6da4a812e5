"""The online softmax in a warpgroup's registers, in base 2, which the GPU's `exp2` unit takes directly."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

_NO_SCORE = -1e30
"""Finite, so that a line that sees no key of a piece gets no weight instead of NaN."""


class Softmax(NamedTuple):
    """A running sum of values and of their weights, which are `exp2(score - peak)`."""

    out: Float[Array, "lines head_dim"]
    peak: Float[Array, "lines"]
    total: Float[Array, "lines"]

    def raised_to(self, score: Float[Array, "lines"]) -> "Softmax":
        """The same sums, rescaled so that scores up to `score` can join them."""
        peak = jnp.maximum(self.peak, score)
        decay = jnp.exp2(self.peak - peak)
        return Softmax(self.out * across(decay, self.out), peak, self.total * decay)

    def normalized(self) -> Float[Array, "lines head_dim"]:
        return self.out * across(1 / self.total, self.out)

    def log_weight(self) -> Float[Array, "lines"]:
        return self.peak + jnp.log2(self.total)


def empty_softmax(lines: int, head_dim: int, layout: Any) -> Softmax:
    """The total starts at 1, which the first real score scales to 0, so it can always be divided by."""
    return Softmax(
        out=plgpu.layout_cast(jnp.zeros((lines, head_dim), jnp.float32), layout),
        peak=plgpu.layout_cast(jnp.full(lines, _NO_SCORE, jnp.float32), layout.reduce(1)),
        total=plgpu.layout_cast(jnp.ones(lines, jnp.float32), layout.reduce(1)),
    )


def across(per_line: Float[Array, "lines"], matrix: Float[Array, "lines n"]) -> Float[Array, "lines n"]:
    return lax.broadcast_in_dim(per_line, matrix.shape, [0])


def strip_layout(head_dim: int, lines: int = 8) -> Any:
    """`lines` lines over a warpgroup: a quarter of them to a warp, whose lanes hold vectors along each."""
    lanes = 128 // lines
    vector = math.gcd(head_dim // lanes, 8)
    tiling = plgpu.Tiling(((lines, lanes * vector), (lines // 4, lanes * vector), (vector,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)
