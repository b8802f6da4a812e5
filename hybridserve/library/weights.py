"""Shows a model's parameters as the checkpoint's tensors, by undoing what loading did to them."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from hybridserve.library.explicit_axes import with_auto_axes
from hybridserve.models.sharding import whole_size
from hybridserve.models.weights import Spelling, WeightSource

type Path = tuple[Any, ...]
"""Leads from a module to one of its parameters."""

_EVERY_EXPERT = ".experts.*."


class Cut(NamedTuple):
    """Where a checkpoint's tensor lies in a parameter. `joined` and `order` are as in `WeightSource`."""

    shape: tuple[int, ...]
    start: int
    joined: int
    order: tuple[int, ...] | None


def cuts_of(source: WeightSource, spelling: Spelling) -> dict[str, Cut]:
    cuts, start = {}, 0
    for name, extents in spelling:
        cuts[name] = Cut(tuple(map(whole_size, extents)), start, source.joined, source.order)
        start += cuts[name].shape[source.joined]
    return cuts


class CheckpointWeights(Mapping[str, Array]):
    """The tensors by name. Each is cut from its parameter when it is looked up, and is not kept."""

    def __init__(self, tensors: Mapping[str, tuple[Array, Cut]], *, stacked: bool) -> None:
        self._tensors: dict[str, tuple[Array, Cut, int | None]] = {}
        for name, (array, cut) in tensors.items():
            if stacked or _EVERY_EXPERT not in name:
                self._tensors[name] = array, cut, None
            else:
                self._tensors |= {name.replace("*", str(n)): (array, cut, n) for n in range(cut.shape[0])}

    def __getitem__(self, name: str) -> Array:
        array, cut, expert = self._tensors[name]
        if expert is None and cut.order is None and array.shape == cut.shape:
            return array
        tensor: Array = _cut_out(array, cut, expert)
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        return f"<CheckpointWeights of {len(self)} tensors>"


@functools.partial(jax.jit, static_argnames="cut")
def _cut_out(array: Array, cut: Cut, expert: Array | None) -> Array:
    """The expert's number is traced, so that all of them share one program."""
    return with_auto_axes(lambda array, expert: _sliced(array, cut, expert), array, expert)


def _sliced(array: Array, cut: Cut, expert: Array | None) -> Array:
    if cut.order is not None:
        whole = (-1 if at == cut.joined else size for at, size in enumerate(cut.shape))
        array = array.transpose(np.argsort(cut.order).tolist()).reshape(*whole)
    tensor = jax.lax.slice_in_dim(array, cut.start, cut.start + cut.shape[cut.joined], axis=cut.joined)
    return tensor if expert is None else tensor[expert]
