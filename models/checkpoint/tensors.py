"""The `Tensors` interface for reading a checkpoint in slices, and views that rename or join its tensors."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import NamedTuple, Protocol

import numpy as np

type Region = tuple[range, ...]
"""A span of each dimension."""

_NUMBERS_AT_ONCE = 1 << 22
ACTIVATION_SCALES = re.compile(r".*\.(?:(?:input|output)_(?:scale|global_scale|zero_point)|(?:q|prob)_scale)")
"""The tensors that serve only to quantise activations, which the engine does not use."""
ONE_EXPERTS = re.compile(r"(.*\.experts)\.(\d+)\.(.*)")
ONE_SHARD = re.compile(r"(.*)\.shard_(\d+)\.weight")
_REWRITES = [
    # torch.compile, FSDP, activation checkpointing and PEFT each put a module inside one of their own.
    (r"(?<![^.])(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|base_layer)\.", ""),
    (r"^(?:module\.|base_model\.model\.)+", ""),
    # Some versions of transformers add this prefix once more at each save, and to the tower's names too.
    (r"^(?:model\.)?(?:language_model\.(?:model\.)?)+", "model.language_model."),
    (r"^(?:model\.language_model\.)?visual\.", "model.visual."),
    (r"^model\.language_model\.(lm_head|mtp)\.", r"\1."),
    (r"^(backbone|model)\.embedding\.", r"\1.embeddings."),
]


class Tensors(Protocol):
    shapes: dict[str, tuple[int, ...]]
    dtypes: dict[str, str]
    """NumPy's name for each tensor's type."""

    def read(self, name: str, index: Region) -> np.ndarray:
        """Reads a region. It may return a view, which the caller must copy. It must be thread-safe."""


def slices(index: Region) -> tuple[slice, ...]:
    return tuple(slice(span.start, span.stop) for span in index)


def bands(shape: tuple[int, ...]) -> Iterator[Region]:
    """Splits a tensor into runs of rows that are small enough to copy."""
    if not shape:
        yield ()
        return
    (rows, *rest), step = map(range, shape), max(_NUMBERS_AT_ONCE // max(math.prod(shape[1:]), 1), 1)
    for start in rows[::step]:
        yield rows[start : start + step], *rest


def same_values(one: Tensors, name: str, other: Tensors, other_name: str) -> bool:
    """Whether two tensors have equal values, whatever their types. It stops at the first difference."""

    def same_in(index: Region) -> bool:
        a, b = one.read(name, index), other.read(other_name, index)
        if a.dtype == b.dtype:  # comparing bits is far faster for bfloat16
            return np.array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{b.itemsize}"))
        return np.array_equal(a.astype(np.float64), b.astype(np.float64))

    return one.shapes[name] == other.shapes[other_name] and all(map(same_in, bands(one.shapes[name])))


class InMemory:
    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._arrays = arrays
        self.shapes = {name: array.shape for name, array in arrays.items()}
        self.dtypes = {name: array.dtype.name for name, array in arrays.items()}

    def read(self, name: str, index: Region) -> np.ndarray:
        return self._arrays[name][slices(index)]


class Renamed:
    def __init__(self, tensors: Tensors, names: Mapping[str, str]) -> None:
        """`names` gives each new name's old one."""
        self._tensors, self._names = tensors, names
        self.shapes = {new: tensors.shapes[old] for new, old in names.items()}
        self.dtypes = {new: tensors.dtypes[old] for new, old in names.items()}

    def read(self, name: str, index: Region) -> np.ndarray:
        return self._tensors.read(self._names[name], index)


class Computed(NamedTuple):
    """A tensor that no file holds as it stands."""

    shape: tuple[int, ...]
    dtype: str
    read: Callable[[Region], np.ndarray]


class Derived:
    """Shows some computed tensors, and hides some of those that they are made from."""

    def __init__(
        self, tensors: Tensors, computed: Mapping[str, Computed], hidden: Collection[str] = ()
    ) -> None:
        self._tensors, self._computed = tensors, computed
        kept = [name for name in tensors.shapes if name not in hidden]
        self.shapes = {name: tensors.shapes[name] for name in kept} | {
            n: t.shape for n, t in computed.items()
        }
        self.dtypes = {name: tensors.dtypes[name] for name in kept} | {
            n: t.dtype for n, t in computed.items()
        }

    def read(self, name: str, index: Region) -> np.ndarray:
        return self._computed[name].read(index) if name in self._computed else self._tensors.read(name, index)


def single_value(tensors: Tensors, name: str) -> Computed:
    """Shows a tensor that must hold one number, in any number of dimensions, with the shape (1,)."""
    if math.prod(shape := tensors.shapes[name]) != 1:
        raise ValueError(f"The tensor {name} has shape {shape}, but must hold a single value.")
    whole = tuple(map(range, shape))
    return Computed((1,), tensors.dtypes[name], lambda _: np.reshape(tensors.read(name, whole), 1))


class StackedExperts:
    """Shows `experts.0.x`, `experts.1.x` and so on as one tensor, `experts.*.x`."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}
        counts: dict[str, int] = defaultdict(int)
        module_of = {}
        for name, shape in tensors.shapes.items():
            if match := ONE_EXPERTS.fullmatch(name):
                module, number, rest = match.groups()
                counts[module] = max(counts[module], int(number) + 1)
                module_of[f"{module}.*.{rest}"] = module
            else:
                self.shapes[name], self.dtypes[name] = shape, tensors.dtypes[name]
        for name, module in module_of.items():
            experts = (_of_expert(name, expert) for expert in range(counts[module]))
            if ACTIVATION_SCALES.fullmatch(name) and not all(each in tensors.shapes for each in experts):
                continue  # an expert that calibration never chose may have none
            first = self._require_alike(name, counts[module])
            if name in tensors.shapes:
                raise _given_twice(name, first)
            self.shapes[name] = counts[module], *tensors.shapes[first]
            self.dtypes[name] = tensors.dtypes[first]

    def read(self, name: str, index: Region) -> np.ndarray:
        if name in self._tensors.shapes:
            return self._tensors.read(name, index)
        out = np.empty([len(span) for span in index], self.dtypes[name])
        for place, expert in enumerate(index[0]):
            out[place] = self._tensors.read(_of_expert(name, expert), index[1:])
        return out

    def _require_alike(self, stacked: str, count: int) -> str:
        """Checks that all experts have this tensor, in one shape and type. Returns the first one's name."""
        shapes, dtypes, first = self._tensors.shapes, self._tensors.dtypes, _of_expert(stacked, 0)
        for name in (_of_expert(stacked, expert) for expert in range(count)):
            if name not in shapes:
                raise ValueError(f"The checkpoint lacks the tensor {name}, which other experts have.")
            if (shapes[name], dtypes[name]) != (shapes[first], dtypes[first]):
                raise ValueError(f"The tensors {name} and {first} differ in shape or type.")
        return first


class JoinedShards:
    """Shows `x.shard_0.weight`, `x.shard_1.weight` and so on as `x.weight`, which has all their rows."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        matches = {name: ONE_SHARD.fullmatch(name) for name in tensors.shapes}
        self.shapes = {name: tensors.shapes[name] for name, match in matches.items() if not match}
        self.dtypes = {name: tensors.dtypes[name] for name in self.shapes}
        self._shards: dict[str, list[str]] = {}
        for module, count in Counter(match[1] for match in matches.values() if match).items():
            name, shards = f"{module}.weight", [f"{module}.shard_{n}.weight" for n in range(count)]
            if missing := [shard for shard in shards if shard not in tensors.shapes]:
                raise ValueError(f"The checkpoint lacks the tensor {missing[0]}, and has later shards.")
            if name in tensors.shapes:
                raise _given_twice(name, shards[0])
            if len({(tensors.shapes[shard][1:], tensors.dtypes[shard]) for shard in shards}) > 1:
                raise ValueError(f"The shards of {module} differ in width or type.")
            self.shapes[name] = sum(tensors.shapes[s][0] for s in shards), *tensors.shapes[shards[0]][1:]
            self.dtypes[name], self._shards[name] = tensors.dtypes[shards[0]], shards

    def read(self, name: str, index: Region) -> np.ndarray:
        if name not in self._shards:
            return self._tensors.read(name, index)
        out, rows, start = np.empty([len(span) for span in index], self.dtypes[name]), index[0], 0
        for shard in self._shards[name]:
            stop = start + self._tensors.shapes[shard][0]
            if (first := max(start, rows.start)) < (last := min(stop, rows.stop)):
                piece = self._tensors.read(shard, (range(first - start, last - start), *index[1:]))
                out[first - rows.start : last - rows.start] = piece
            start = stop
        return out


def _given_twice(one: str, other: str) -> ValueError:
    return ValueError(f"The tensors {one} and {other} stand for the same weight; remove one of them.")


def _of_expert(stacked: str, expert: int) -> str:
    return stacked.replace("*", str(expert))


def published(name: str) -> str:
    """Returns a tensor's or module's name as published, without the prefixes that training tools add."""
    name += "."
    for pattern, replacement in _REWRITES:
        name = re.sub(pattern, replacement, name)
    return name[:-1]


def by_published_name(stored: Iterable[str]) -> dict[str, str]:
    names: dict[str, str] = {}
    for name in sorted(stored):
        if (other := names.setdefault(published(name), name)) != name:
            raise _given_twice(other, name)
    return names
