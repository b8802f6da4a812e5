"""How the short convolution finds its channels in a layer's input projection, and hands them on."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from hybridserve.pallas_kernels.common.columns import Columns

L2_EPS = 1e-6
_GATE_MULTIPLE = 128
_NO_COLUMNS = Columns(0, 0)


@dataclasses.dataclass(frozen=True)
class ConvPart:
    """Channels that leave the convolution as one array: the queries, the keys or the values."""

    columns: Columns
    head_dim: int | None = None
    """If given, each head of this many channels is L2-normalised, and then multiplied by `gain`."""
    gain: float = 1.0

    def finished(self, convolved: Array) -> Array:
        if self.head_dim is None:
            return convolved
        heads = convolved.reshape(*convolved.shape[:-1], -1, self.head_dim).astype(jnp.float32)
        unit = heads * jax.lax.rsqrt(jnp.sum(heads * heads, axis=-1, keepdims=True) + L2_EPS)
        return (unit * self.gain).astype(convolved.dtype).reshape(convolved.shape)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class ConvInputs:
    """The columns of a projection that is `width` wide."""

    width: int
    parts: tuple[ConvPart, ...]
    """In the order of the convolution's weights and state."""
    gates: Columns = _NO_COLUMNS
    """For a verify window: a run that holds the recurrence's gates, and is kept beside the channels."""

    @classmethod
    def with_gates(cls, width: int, parts: Sequence[ConvPart], gates: Sequence[Columns]) -> Self:
        """Widens the gates' run over its neighbours, so that each of a GPU block's threads has a column."""
        start, end = min(columns.start for columns in gates), max(columns.end for columns in gates)
        size = min(end - start + (start - end) % _GATE_MULTIPLE, width)
        return cls(width, tuple(parts), Columns(min(start, width - size), size))

    @property
    def channels(self) -> int:
        return sum(part.columns.count for part in self.parts)

    @property
    def offsets(self) -> tuple[int, ...]:
        """Where each part begins among the channels."""
        return 0, *itertools.accumulate(part.columns.count for part in self.parts[:-1])

    def gather(self, x: Float[Array, "*T width"]) -> Float[Array, "*T channels"]:
        return jnp.concatenate([part.columns.of(x) for part in self.parts], axis=-1)

    def split(self, convolved: Float[Array, "*T channels"]) -> tuple[Array, ...]:
        pieces = jnp.split(convolved, self.offsets[1:], axis=-1)
        return tuple(part.finished(piece) for part, piece in zip(self.parts, pieces, strict=True))
