"""The online softmax and its masks, in registers. It is in base 2, which `exp2` takes directly."""

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.paged_attention.gpu_plan import Tiling

_NO_SCORE = -1e30
"""Finite, so that a line that sees no key of a piece gets no weight instead of NaN."""
_STRIP = 64


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Softmax:
    """A running sum of values and of their weights, which are `exp2(score - peak)`."""

    out: Float[Array, "lines head_dim"]
    peak: Float[Array, "lines"]
    total: Float[Array, "lines"]
    layout: Any = dataclasses.field(metadata={"static": True})
    """That of `out`."""

    @classmethod
    def empty(cls, lines: int, head_dim: int, layout: Any) -> Self:
        """The total starts at 1, which the first real score scales to 0, so it can always be divided by."""
        return cls(
            out=plgpu.layout_cast(jnp.zeros((lines, head_dim), jnp.float32), layout),
            peak=plgpu.layout_cast(jnp.full(lines, _NO_SCORE, jnp.float32), layout.reduce(1)),
            total=plgpu.layout_cast(jnp.ones(lines, jnp.float32), layout.reduce(1)),
            layout=layout,
        )

    def replace(self, **sums: Array) -> Self:
        return dataclasses.replace(self, **sums)

    def raised_to(self, score: Float[Array, "lines"]) -> Self:
        """The same sums, rescaled so that scores up to `score` can join them."""
        peak = jnp.maximum(self.peak, score)
        decay = jnp.exp2(self.peak - peak)
        out = self.out * across(decay, self.out, self.layout)
        return self.replace(out=out, peak=peak, total=self.total * decay)

    def weigh(self, scores: Float[Array, "lines keys"], divisor: float, layout: Any) -> tuple[Self, Array]:
        """The scores' weights, and the sums with these in their total. The caller adds the values."""
        scale = math.log2(math.e) / divisor
        raised = self.raised_to(scores.max(axis=1) * scale)
        weights = jnp.exp2(scores * scale - across(raised.peak, scores, layout))  # one multiply-add
        return raised.replace(total=raised.total + weights.sum(axis=1)), weights

    def normalized(self) -> Float[Array, "lines head_dim"]:
        return self.out * across(1 / self.total, self.out, self.layout)

    def log_weight(self) -> Float[Array, "lines"]:
        return self.peak + jnp.log2(self.total)


def across(per_line: Float[Array, "lines"], matrix: Float[Array, "lines n"], layout: Any) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(per_line, matrix.shape, [0]), layout)


def mask(
    scores: Array, tiling: Tiling, first_position: int, step: Array, diagonal: Array, layout: Any
) -> Array:
    """Hides the keys that a line must not see. Only the steps that have such keys pay for it."""
    group, ahead = tiling.group, diagonal - step * tiling.keys * tiling.group

    def lines_and_keys() -> list[Array]:
        return [plgpu.broadcasted_iota(jnp.int32, scores.shape, axis, layout=layout) for axis in (0, 1)]

    def hide_later_keys(scores: Array) -> Array:
        line, key = lines_and_keys()
        return jnp.where(key * group <= ahead + line, scores, -jnp.inf)

    def hide_position_zero(scores: Array) -> Array:
        """From each line that sees the second."""
        line, key = lines_and_keys()
        return jnp.where((key > 0) | (diagonal + line < group), scores, -jnp.inf)

    scores = lax.cond((tiling.keys - 1) * group > ahead, hide_later_keys, lambda same: same, scores)
    return lax.cond(step == 0, hide_position_zero, lambda same: same, scores) if first_position else scores


def zero_from(values_ref: Ref, live: Array, layout: Any) -> None:
    """Zeroes the values from `live` on, past the row's end: a weight of zero does not cancel a NaN.

    It takes up to 64 keys and channels at a time, in `layout`, since the output fills most registers.
    """
    keys, head_dim = values_ref.shape
    height, width = min(keys, _STRIP), math.gcd(head_dim, _STRIP)
    for first_key in range(0, keys, height):
        for channel in range(0, head_dim, width):
            strip_ref = values_ref.at[pl.ds(first_key, height), pl.ds(channel, width)]
            strip = plgpu.load(strip_ref, layout=layout)
            key = plgpu.broadcasted_iota(jnp.int32, strip.shape, 0, layout=layout)
            strip_ref[...] = jnp.where(key < live - first_key, strip, 0)


def strip_layout(head_dim: int, lines: int = 8) -> Any:
    """`lines` lines over a warpgroup: a quarter of them to a warp, whose lanes hold vectors along each."""
    lanes = 128 // lines
    vector = math.gcd(head_dim // lanes, 8)
    tiling = plgpu.Tiling(((lines, lanes * vector), (lines // 4, lanes * vector), (vector,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)
