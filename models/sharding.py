"""How a model is divided among devices: one table of logical axes, and the collectives that follow from it.

Every program runs inside one `shard_map`, so a layer sees only its device's heads, columns and experts.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

DATA, TENSOR = MESH_AXES = "data", "tensor"


class _Rule(NamedTuple):
    over: tuple[str, ...]
    """The mesh axes that divide it."""
    with_expert_parallel: tuple[str, ...]
    repeats: bool = False
    """Whether devices may hold copies, when there are too few to go round."""
    pads: bool = False
    """Whether zeros may fill the last device's share."""


_TABLE = {
    "requests": _Rule((DATA,), (DATA,)),
    "vocabulary": _Rule((TENSOR,), (TENSOR,), pads=True),
    "attention heads": _Rule((TENSOR,), (TENSOR,)),
    "KV heads": _Rule((TENSOR,), (TENSOR,), repeats=True),
    "recurrent value heads": _Rule((TENSOR,), (TENSOR,)),
    "recurrent key heads": _Rule((TENSOR,), (TENSOR,), repeats=True),
    "fused recurrent key heads": _Rule((TENSOR,), (TENSOR,)),
    "n-gram rows": _Rule((TENSOR,), (TENSOR,), pads=True),
    "MLP channels": _Rule((TENSOR,), (TENSOR,)),
    "expert channels": _Rule((TENSOR,), ()),
    "experts": _Rule((), (DATA, TENSOR)),
}


@dataclasses.dataclass(frozen=True)
class Axis:
    """A dimension of `count` things that are never cut, each `width` numbers wide."""

    name: str
    count: int
    width: int = 1

    def times(self, width: int) -> "Axis":
        return dataclasses.replace(self, width=width)


type Extent = int | Axis | tuple[Axis, ...]
"""A dimension that every device holds whole, one that is divided, or several of those end to end."""


def axes_in(extent: Extent) -> tuple[Axis, ...]:
    return () if isinstance(extent, int) else (extent,) if isinstance(extent, Axis) else extent


def whole_size(extent: Extent) -> int:
    return extent if isinstance(extent, int) else sum(axis.count * axis.width for axis in axes_in(extent))


@dataclasses.dataclass(frozen=True)
class Layout:
    """A mesh's shape, apart from any devices. Those are numbered rank by rank."""

    tensor: int = 1
    data: int = 1
    expert_parallel: bool = False

    @property
    def devices(self) -> int:
        return self.data * self.tensor

    def mesh_axes(self, name: str) -> tuple[str, ...]:
        """Those that really divide a logical axis."""
        rule = _TABLE[name]
        over = rule.with_expert_parallel if self.expert_parallel else rule.over
        return tuple(axis for axis in over if self._sizes[axis] > 1)

    def shares(self, name: str) -> int:
        return math.prod(self._sizes[axis] for axis in self.mesh_axes(name))

    def held(self, axis: Axis) -> int:
        """How many of an axis's things each device holds."""
        rule, shares = _TABLE[axis.name], self.shares(axis.name)
        if axis.count % shares and not rule.pads and not (rule.repeats and shares % axis.count == 0):
            sizes = " times ".join(f"{mesh_axis}_parallel_size" for mesh_axis in self.mesh_axes(axis.name))
            raise ValueError(
                f"{shares} devices ({sizes}) cannot share the model's {axis.count} {axis.name} evenly."
            )
        return -(-axis.count // shares)

    def size(self, extent: Extent) -> int:
        """On one device."""
        return extent if isinstance(extent, int) else sum(self.held(a) * a.width for a in axes_in(extent))

    def spans(self, extent: Extent, device: int) -> tuple[range, ...]:
        """What a device holds of a whole dimension. A padded share comes out short."""
        if isinstance(extent, int):
            return (range(extent),)
        spans, start = [], 0
        for axis in axes_in(extent):
            share, shares, held = self._share(axis.name, device), self.shares(axis.name), self.held(axis)
            first = share * axis.count // shares if _TABLE[axis.name].repeats else share * held
            spans.append(range(*(start + min(n, axis.count) * axis.width for n in (first, first + held))))
            start += whole_size(axis)
        return tuple(spans)

    def first(self, axis: Axis) -> Array | int:
        """Inside a program: the first of an axis's things that this device holds."""
        over = self.mesh_axes(axis.name)
        return jax.lax.axis_index(over) * self.held(axis) if over else 0

    def total(self, partial: Array) -> Array:
        """Sums over the devices of a rank."""
        return jax.lax.psum(partial, TENSOR) if self.tensor > 1 else partial

    def joined(self, x: Array, name: str, dimension: int = 0) -> Array:
        over = self.mesh_axes(name)
        return jax.lax.all_gather(x, over, axis=dimension, tiled=True) if over else x

    def whole(self, share: Array, extent: Extent, dimension: int) -> Array:
        """Inside a program: a dimension as it is on no mesh, from the shares of a rank's devices."""
        if self.tensor == 1 or not axes_in(extent):
            return share
        _, firsts = np.unique(self._places(extent), return_index=True)
        return jnp.take(
            jax.lax.all_gather(share, TENSOR, axis=dimension, tiled=True), firsts, dimension, mode="clip"
        )

    def share(self, whole: Array, extent: Extent, dimension: int) -> Array:
        """The inverse of `whole`."""
        if self.tensor == 1 or not axes_in(extent):
            return whole
        places = jnp.asarray(self._places(extent))[jax.lax.axis_index(TENSOR)]
        return jnp.take(whole, places, dimension, mode="clip")

    def of_rank(self, x: Array, rank: Array) -> Array:
        """Gives every rank what one of them has."""
        return jax.lax.all_gather(x, DATA)[rank] if self.data > 1 else x

    def for_experts(self, x: Array) -> Array:
        """The tokens of every rank that this device's experts serve."""
        return self.joined(x, "requests") if DATA in self.mesh_axes("experts") else x

    def from_experts(self, partial: Array) -> Array:
        """Gives each rank its own tokens back, summed over the ranks."""
        return (
            jax.lax.psum_scatter(partial, DATA, tiled=True) if DATA in self.mesh_axes("experts") else partial
        )

    @property
    def _sizes(self) -> dict[str, int]:
        return {DATA: self.data, TENSOR: self.tensor}

    def _places(self, extent: Extent) -> np.ndarray:
        """[tensor, size]: where each device's numbers lie in the whole dimension."""
        return np.array(
            [np.concatenate(self.spans(extent, device)) for device in range(self.tensor)], np.int32
        )

    def _share(self, name: str, device: int) -> int:
        share, place = 0, dict(zip(MESH_AXES, divmod(device, self.tensor), strict=True))
        for axis in self.mesh_axes(name):
            share = share * self._sizes[axis] + place[axis]
        return share
