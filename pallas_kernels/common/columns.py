"""Where a part of a fused projection lies in its result, so that kernels read it in place."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Self

import jax
from jax import lax
from jaxtyping import Array


@dataclasses.dataclass(frozen=True)
class Columns:
    """`runs` runs of `size` columns each. The first begins at `start`, and each next one `stride` later."""

    start: int
    size: int
    runs: int = 1
    stride: int = 0

    @property
    def count(self) -> int:
        return self.runs * self.size

    @property
    def end(self) -> int:
        return self.start + (self.runs - 1) * self.stride + self.size

    @property
    def alignment(self) -> int:
        """The largest number that divides where each run begins and ends."""
        return math.gcd(self.start, self.size, self.stride)

    def moved(self, by: int) -> Self:
        return dataclasses.replace(self, start=self.start + by)

    def split(self, sizes: Sequence[int]) -> list["Columns"]:
        """Cuts one run into parts of these sizes, which take turns until it ends."""
        runs = self.size // sum(sizes)
        starts = itertools.accumulate(sizes[:-1], initial=self.start)
        return [
            Columns(start, size, runs, sum(sizes) * (runs > 1))
            for start, size in zip(starts, sizes, strict=True)
        ]

    def locate(self, index: Array) -> Array:
        """Which of the result's columns is the one at `index` among these."""
        if self.runs == 1:
            return self.start + index
        return self.start + lax.div(index, self.size) * self.stride + lax.rem(index, self.size)

    def of(self, x: Array) -> Array:
        """These columns of `x`, side by side."""
        if self.runs == 1:
            return x[..., self.start : self.end]
        first = max(self.start + self.size - self.stride, 0)
        strides = x[..., first : first + self.runs * self.stride].reshape(*x.shape[:-1], self.runs, -1)
        return strides[..., self.start - first :][..., : self.size].reshape(*x.shape[:-1], -1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class View:
    """Some columns of an array, not yet sliced. Inside a kernel, `array` is a reference."""

    array: Array
    columns: Columns = dataclasses.field(metadata={"static": True})

    @classmethod
    def whole(cls, array: Array) -> Self:
        return cls(array, Columns(0, array.shape[-1]))

    def sliced(self) -> Array:
        return self.columns.of(self.array)
