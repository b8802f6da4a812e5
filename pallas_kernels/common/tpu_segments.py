"""Ragged rows as segments: runs of one row's tokens that lie within one tile of the token axis.

A TPU copies only aligned tiles, and rows start anywhere. So a kernel visits a tile once for each
segment in it, and selects that segment's tokens. Consecutive visits keep the tile on the chip.
Nothing here depends on a layer, so XLA computes it once per step.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int


class Segments(NamedTuple):
    """Entries from `total` on have length 0, and start at token 0."""

    total: Int[Array, ""]
    starts: Int[Array, "capacity"]
    lengths: Int[Array, "capacity"]

    @property
    def grid_steps(self) -> Array:
        """Never zero, because a pipeline always fetches its first blocks."""
        return jnp.maximum(self.total, 1)


def split(live: Bool[Array, "T"], opens: Bool[Array, "T"], capacity: int) -> Segments:
    """Cuts the live tokens before each one that `opens`. It compares, since a TPU scatters slowly."""
    opened = jnp.cumsum(live & opens, dtype=jnp.int32)
    segment = jnp.arange(capacity, dtype=jnp.int32)[:, None]
    starts = jnp.sum(opened <= segment, axis=1, dtype=jnp.int32)
    lengths = jnp.sum(live & (opened == segment + 1), axis=1, dtype=jnp.int32)
    return Segments(opened[-1], jnp.where(lengths > 0, starts, 0), lengths)
