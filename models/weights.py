"""Weights that know their place in a checkpoint, so that a model exists before any is loaded."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np
from flax import nnx


@dataclasses.dataclass(frozen=True)
class Source:
    """The checkpoint's tensors that make one weight, joined along their first axis."""

    tensors: tuple[tuple[str, tuple[int, ...]], ...]
    """Names and shapes. `{body}` and `{layer}` in a name are filled in when loading."""
    rearrange: Callable[[np.ndarray], np.ndarray] | None = None
    dummy_mean: float = 0.0
    """Where random weights are centred."""

    @property
    def joined_shape(self) -> tuple[int, ...]:
        return sum(shape[0] for _, shape in self.tensors), *self.tensors[0][1][1:]

    def assemble(self, parts: Sequence[np.ndarray], dtype: np.dtype) -> np.ndarray:
        joined = parts[0] if len(parts) == 1 else np.concatenate(parts, dtype=dtype, casting="unsafe")
        return np.ascontiguousarray(self.rearrange(joined) if self.rearrange else joined, dtype)


def weight(
    tensors: Mapping[str, tuple[int, ...]],
    dtype: str,
    *,
    rearrange: Callable[[np.ndarray], np.ndarray] | None = None,
    dummy_mean: float = 0.0,
) -> nnx.Param:
    """A parameter that holds only its shape and its source."""
    source = Source(tuple(tensors.items()), rearrange, dummy_mean)
    shape = rearrange(np.empty(source.joined_shape)).shape if rearrange else source.joined_shape
    return nnx.Param(jax.ShapeDtypeStruct(shape, dtype), source=source)
