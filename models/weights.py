"""Weights that know their place in a checkpoint and on a mesh, so that a model exists before any is loaded.

A weight's global array is its devices' shares end to end. Fused projections are therefore interleaved in
it, and repeated heads are there several times.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from hybridserve.models.checkpoint.tensors import Region, Tensors
from hybridserve.models.quantisation.scheme import Part, Role, Scheme, in_cells
from hybridserve.models.quantisation.widening import spread
from hybridserve.models.sharding import Axis, Extent, Layout, axes_in, whole_size

type Spelling = tuple[tuple[str, tuple[Extent, ...]], ...]
"""Tensors' names and shapes. `{body}` and `{layer}` in a name are filled in when loading."""

_LARGEST_STEP = 128


class Quantised(NamedTuple):
    """Which of a quantised weight's arrays a parameter is."""

    scheme: Scheme
    role: Role
    step: tuple[int, int]
    """Its cell on the device. That is smaller than the stored one where a share ends inside that."""

    @property
    def part(self) -> Part:
        return self.scheme.parts[self.role]


@dataclasses.dataclass(frozen=True)
class WeightSource:
    """The checkpoint's tensors that make one weight."""

    spellings: tuple[Spelling, ...]
    """The ways in which checkpoints store it."""
    layout: Layout
    joined: int = 0
    """The dimension along which the tensors are joined."""
    order: tuple[int, ...] | None = None
    """The stored dimensions as the weight has them. Those left out have size 1."""
    quantised: Quantised | None = None
    dummy_mean: float = 0.0
    """Where random weights are centred."""
    on_host: bool = False
    """Whether it stays in host memory, as a table of which a step reads a few rows."""
    in_words: bool = False
    """Whether it is a vector of 64-bit integers, which JAX holds as two words each, the low one first."""

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        """On one device."""
        return (*self._stored_shape, 2) if self.in_words else self._ordered(self._stored_shape)

    @functools.cached_property
    def spec(self) -> PartitionSpec:
        axes = map(axes_in, self._ordered(self.spellings[0][0][1]))
        return PartitionSpec(
            *((self.layout.mesh_axes(inner[0].name) or None) if inner else None for inner in axes)
        )

    @property
    def global_shape(self) -> tuple[int, ...]:
        axes = map(axes_in, self._ordered(self.spellings[0][0][1]))
        return tuple(
            n * self.layout.shares(a[0].name) if a else n for n, a in itertools.zip_longest(self.shape, axes)
        )

    def sharding(self, mesh: Mesh) -> NamedSharding:
        return NamedSharding(mesh, self.spec, memory_kind="pinned_host" if self.on_host else None)

    @property
    def parameters(self) -> int:
        """The model's parameters that it holds on one device. Scales are none."""
        if self.quantised is None:
            return math.prod(self.shape)
        return math.prod((*self.shape, *self.quantised.step)) * (self.quantised.role == "weights")

    def step(self, block: tuple[int, int]) -> tuple[int, int]:
        """The largest divisor of a block at whose edges every share ends."""
        indices = [index for _, index in self._reads(self.spellings[0], device=0)]
        height, width = (
            math.gcd(_LARGEST_STEP, block[at], *(len(index[at]) for index in indices)) for at in (-2, -1)
        )
        return height, width

    def part(self, scheme: Scheme, role: Role) -> "WeightSource":
        """The source of one of this weight's arrays, laid out as a grouped matmul takes it."""
        cell, order = scheme.parts[role].cell, None
        *experts, rows, columns = range(len(self.shape))
        if role == "row_scales":
            order = *experts, rows
        elif role != "weights":
            cell, order = self.step(cell), (*experts, columns, rows) if scheme.is_four_bit else None
        return dataclasses.replace(self, order=order, quantised=Quantised(scheme, role, cell))

    def stored(self, spelling: Spelling) -> dict[str, tuple[int, ...]]:
        """The names and shapes that a checkpoint must have."""
        return {name: tuple(map(whole_size, sizes)) for name, sizes in self.stored_extents(spelling).items()}

    def stored_extents(self, spelling: Spelling) -> dict[str, tuple[Extent, ...]]:
        """As `stored`, with the axes that a mesh may divide."""
        if self.quantised is None:
            return dict(spelling)
        part, found = self.quantised.part, {}
        for name, (*outer, inputs) in spelling:
            shape = part.shape([*map(whole_size, outer), whole_size(inputs)])
            if isinstance(inputs, Axis) and part.cell[1] > 1:
                inputs = Axis(inputs.name, shape[-1])
            # The scales of blocks are too small to be worth dividing.
            divided = *outer, shape[-1] if isinstance(inputs, int) else inputs
            found[name + part.suffix] = shape if part.cell[0] > 1 else divided
        return found

    def share_of(self, device: int) -> tuple[Region, ...]:
        """Equal for devices that hold the same numbers."""
        return tuple(index for _, index in self._reads(self.spellings[0], device))

    def read(self, tensors: Tensors, spelling: Spelling, device: int, dtype: np.dtype) -> np.ndarray:
        """One device's share, from its slices alone."""
        share, start = np.zeros(self._stored_shape, "<i8" if self.in_words else dtype), 0
        for name, index in self._reads(spelling, device):
            piece = self._read(tensors, name, index)
            place = [slice(n) for n in piece.shape]
            place[self.joined] = slice(start, start := start + piece.shape[self.joined])
            share[tuple(place)] = piece
        if self.order is None:
            return share.view(dtype).reshape(self.shape)
        return np.moveaxis(share, self.order, range(len(self.order))).reshape(self.shape)

    def _reads(self, spelling: Spelling, device: int) -> list[tuple[str, Region]]:
        reads = []
        for name, extents in spelling:
            spans = [self.layout.spans(extent, device) for extent in extents]
            for span in spans[self.joined]:
                reads.append((name, tuple(span if at == self.joined else s[0] for at, s in enumerate(spans))))
        return reads

    def _read(self, tensors: Tensors, name: str, index: Region) -> np.ndarray:
        if self.quantised is None:
            return tensors.read(name, index)
        part, (height, width) = self.quantised.part, self.quantised.step
        *experts, rows, columns = index
        return spread(tensors, name + part.suffix, part.cell, (*experts, rows[::height], columns[::width]))

    @property
    def _stored_shape(self) -> list[int]:
        shapes = [[self.layout.size(extent) for extent in extents] for _, extents in self.spellings[0]]
        shape = shapes[0]
        shape[self.joined] = sum(part[self.joined] for part in shapes)
        return list(in_cells(shape, self.quantised.step)) if self.quantised else shape

    def _ordered[Item](self, items: Sequence[Item]) -> tuple[Item, ...]:
        return tuple(items) if self.order is None else tuple(items[at] for at in self.order)


def weight(
    tensors: Mapping[str, tuple[Extent, ...]],
    dtype: str,
    layout: Layout = Layout(),  # noqa: B008  (frozen)
    *,
    order: tuple[int, ...] | None = None,
    dummy_mean: float = 0.0,
) -> nnx.Param:
    return weight_from(
        WeightSource((tuple(tensors.items()),), layout, order=order, dummy_mean=dummy_mean), dtype
    )


def weight_from(source: WeightSource, dtype: str) -> nnx.Param:
    """A parameter that holds only its shape and its source."""
    return nnx.Param(jax.ShapeDtypeStruct(source.global_shape, dtype), source=source)


def weights_of(module: nnx.Module | nnx.Param) -> list[nnx.Param]:
    """In the order of the module's leaves."""
    return jax.tree.leaves(module, is_leaf=lambda node: isinstance(node, nnx.Param))


def weight_bytes(module: nnx.Module | nnx.Param, *, on_host: bool = False) -> int:
    """On one device, or in host memory for its sake."""
    weights = (w for w in weights_of(module) if w.source.on_host == on_host)
    return sum(math.prod(w.source.shape) * w.get_value().dtype.itemsize for w in weights)
