"""The tensors that a running model takes, by their names in its checkpoint, and the checks on an update."""

import dataclasses
import difflib
import functools
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from flax import nnx

from hybridserve.models.checkpoint import loading
from hybridserve.models.checkpoint.kv_scales import KV_SCALE
from hybridserve.models.checkpoint.on_device import Place
from hybridserve.models.checkpoint.tensors import ONE_EXPERTS, ONE_SHARD, InMemory, JoinedShards, published
from hybridserve.models.drafters.mtp import Mtp
from hybridserve.models.model import Model
from hybridserve.models.quantisation.scheme import FLOATS, Scheme
from hybridserve.models.weights import weights_of

type Owner = Literal["model", "tower"]


@dataclasses.dataclass(frozen=True)
class Entry:
    """One tensor, and the weight that holds it."""

    name: str
    """With `*` for the number, if it stands for a tensor of each expert."""
    owner: Owner
    index: int
    """The weight's, among its owner's."""
    place: Place
    dtype: np.dtype
    is_trained: bool
    """Whether it is one of the language model's own, which a trainer has."""
    is_listed: bool
    """False if this checkpoint spells its weight another way, as with experts that are stacked or apart."""

    @property
    def scheme(self) -> Scheme | None:
        return quantised.scheme if (quantised := self.place.source.quantised) else None

    @property
    def base(self) -> str:
        """The name of the quantised weight that it is a part of, or else its own."""
        quantised = self.place.source.quantised
        return self.name.removesuffix(quantised.part.suffix) if quantised else self.name


class Target(NamedTuple):
    """What a name stands for: all of an entry, or one expert of it."""

    entry: Entry
    expert: int | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.entry.place.shape[self.expert is not None :]

    @property
    def names(self) -> list[str]:
        """In the checkpoint."""
        experts = range(self.entry.place.shape[0]) if self.expert is None else [self.expert]
        name = self.entry.name
        return [name.replace("*", str(expert)) for expert in experts] if "*" in name else [name]


class Catalogue:
    def __init__(
        self, model: Model, naming: loading.Naming, stored: Mapping[str, tuple[int, ...]] | None
    ) -> None:
        """`stored` has the shapes of the checkpoint's tensors. With random weights there are none."""
        self._model, self._naming, self._stored = model, naming, stored
        self.bodies = naming.bodies
        self._body = loading.body_in(stored or (), naming)

    @functools.cached_property
    def entries(self) -> dict[str, Entry]:
        """A draft model has a checkpoint of its own, so its tensors are not here."""
        model = self._model
        entries = self._entries_of(model.target, "model", model)
        if isinstance(model.drafter, Mtp):
            entries += self._entries_of(model.drafter, "model", model)
        if model.vision:
            entries += self._entries_of(tower := model.tower(), "tower", tower)
        return {entry.name: entry for entry in entries}

    @property
    def embedding(self) -> str:
        """The name of the tensor that a tied output head shares."""
        return self._model.target.embedding.kernel.source.spellings[0][0][0].format(body=self._body)

    def specs(self, entries: Iterable[Entry] | None = None) -> dict[str, jax.ShapeDtypeStruct]:
        """As the checkpoint has them, so a weight that was quantised while loading is a plain tensor."""
        specs: dict[str, jax.ShapeDtypeStruct] = {}
        plain = np.dtype(self._model.target.embedding.dtype)
        for entry in self.entries.values() if entries is None else entries:
            is_plain = entry.scheme and not entry.scheme.stored
            if entry.is_listed and (entry.name == entry.base or not is_plain):
                dtype = (
                    np.dtype("int64") if entry.place.source.in_words else plain if is_plain else entry.dtype
                )
                spec = jax.ShapeDtypeStruct(entry.place.shape["*" in entry.name :], dtype)
                specs |= dict.fromkeys(Target(entry, None).names, spec)
        return specs

    def find(self, name: Any) -> Target | None:
        """None for a tensor of the checkpoint that this engine does not use. An unknown name raises."""
        if not isinstance(name, str):
            raise ValueError(f"The weights' names must be strings, as in weight_specs(), not {name!r}.")
        match = ONE_EXPERTS.fullmatch(full := self._in_checkpoint(name))
        stacked, expert = (f"{match[1]}.*.{match[3]}", int(match[2])) if match else (full, None)
        if entry := self.entries.get(stacked):
            if expert is not None and expert >= (count := entry.place.shape[0]):
                raise ValueError(f"There is no tensor {name}, since the layer has {count} experts.")
            return Target(entry, expert)
        if self._is_unused(stacked):
            return None
        nearest = difflib.get_close_matches(stacked, self.entries, n=1)
        hint = f"; the nearest is {nearest[0].replace('*', '0')}" if nearest else ""
        raise ValueError(f"The model has no tensor {name}{hint}. weight_specs() lists them all.")

    def is_tied_head(self, name: str) -> bool:
        return self._model.target.head is None and published(name) == loading.HEAD

    def parts_with(self, target: Target) -> list[Target]:
        """The arrays that make its weight. A quantised one has the weights first, and then scales."""
        suffixes = (
            [part.suffix for part in scheme.parts.values()] if (scheme := target.entry.scheme) else [""]
        )
        return [Target(self.entries[target.entry.base + suffix], target.expert) for suffix in suffixes]

    def names_for(self, entry: Entry, *, listed: bool) -> set[str]:
        """All the tensors of its weight: in this checkpoint's spelling, or else in the other one."""
        alike = (e for e in self.entries.values() if (e.owner, e.index) == (entry.owner, entry.index))
        return {name for other in alike if other.is_listed == listed for name in Target(other, None).names}

    def _in_checkpoint(self, name: str) -> str:
        """Models that were saved with and without a vision tower begin their names differently."""
        name = published(name)
        if name in self.entries or self._is_unused(name):
            return name
        body = next(filter(name.startswith, self.bodies), None)
        return self._body + name.removeprefix(body) if body else name

    def _is_unused(self, name: str) -> bool:
        if self._stored is None:
            return bool(re.fullmatch(self._naming.unused, name))
        return name in self._stored or self.is_tied_head(name)

    def _entries_of(self, module: nnx.Module, owner: Owner, whole: nnx.Module) -> list[Entry]:
        indices = {id(param): index for index, param in enumerate(weights_of(whole))}
        entries = []
        for param, spellings, chosen in loading.spellings_in(module, self._body, self._stored or ()):
            source, at, dtype = param.source, indices[id(param)], param.get_value().dtype
            for choice, spelling in enumerate(spellings):
                for position, name in enumerate(source.stored(spelling)):
                    is_constant = source.in_words or source.on_host or KV_SCALE.fullmatch(name)
                    is_trained = module is self._model.target and not is_constant
                    place = Place(source, choice, position)
                    entries.append(Entry(name, owner, at, place, dtype, is_trained, choice == chosen))
        return entries


def with_shards_joined(arrays: Mapping[str, Any]) -> Mapping[str, Any]:
    """A checkpoint may store an n-gram table in shards, which the model has as one tensor in host memory."""
    names = list(filter(_is_shard, arrays))
    if not names:
        return arrays
    tables = JoinedShards(InMemory({name: np.asarray(arrays[name]) for name in names}))
    joined = {name: tables.read(name, tuple(map(range, shape))) for name, shape in tables.shapes.items()}
    if twice := min(filter(arrays.__contains__, joined), default=None):
        raise ValueError(f"The update has {twice} both whole and in shards; give only one of them.")
    return {name: array for name, array in arrays.items() if name not in names} | joined


def is_to_be_quantised(target: Target, array: Any) -> bool:
    entry = target.entry
    return entry.scheme is not None and entry.name == entry.base and array.dtype.name in FLOATS


def check_array(name: str, array: Any, target: Target) -> None:
    """Raises `ValueError` unless the array has the target's shape, and a type that it can take."""
    if isinstance(array, jax.core.Tracer):
        raise ValueError("update_weights changes the engine, so it cannot be called inside jit or grad.")
    if not isinstance(array, jax.Array | np.ndarray):
        raise ValueError(f"{name} must be a JAX or NumPy array, not {type(array).__name__}.")
    if isinstance(array, jax.Array) and array.is_deleted():
        raise ValueError(f"The array for {name} has been deleted, perhaps by donating it to a jitted step.")
    types = loading.stored_types(target.entry.dtype)
    if is_to_be_quantised(target, array):
        assert target.entry.scheme
        if target.entry.scheme.is_four_bit:
            raise ValueError(
                f"{name} is held in four bits, which need calibration, so it cannot be made from floats. "
                'Train an unquantised checkpoint, perhaps served with quantization="fp8", or a LoRA adapter.'
            )
    elif array.dtype.name not in types:
        raise ValueError(f"{name} is {array.dtype}, but must be {' or '.join(types)}.")
    if array.shape != target.shape:
        raise ValueError(f"{name} has shape {array.shape}, but the model's is {target.shape}.")


def check_together(catalogue: Catalogue, targets: Mapping[str, Target], plain: Collection[str]) -> set[str]:
    """Refuses a tensor that is given twice, or a quantised one without its scales.

    `plain` are the names of those to be quantised. Returns the checkpoint's names for all that will change.
    """
    given: dict[str, str] = {}
    for name, target in targets.items():
        for part in catalogue.parts_with(target) if name in plain else [target]:
            for each in part.names:
                if (other := given.setdefault(each, name)) != name:
                    raise ValueError(f"{other} and {name} both give {each}; leave one out.")
    for name, target in targets.items():
        parts = (each for part in catalogue.parts_with(target) for each in part.names)
        if lacking := next((each for each in parts if each not in given), None):
            raise ValueError(f"{name} is part of a quantised weight, so it must come with {lacking}.")
    names = set(given)
    parts_given = (part.entry for target in targets.values() for part in catalogue.parts_with(target))
    for entry in {entry.name: entry for entry in parts_given if not entry.is_listed}.values():
        theirs, ours = (catalogue.names_for(entry, listed=listed) for listed in (False, True))
        if not theirs <= given.keys() or ours & given.keys():
            raise ValueError(
                f"The checkpoint has {min(ours)} in place of {entry.name}. Experts in another layout must "
                "all come together, and only in that one."
            )
        names -= theirs
        names |= ours
    return names


def check_forms(catalogue: Catalogue, arrays: Mapping[str, Any]) -> None:
    """The quick checks, which read no value."""
    for name, array in arrays.items():
        if not _is_shard(name) and (target := catalogue.find(name)):
            check_array(name, array, target)


def _is_shard(name: Any) -> bool:
    return isinstance(name, str) and bool(ONE_SHARD.fullmatch(name))
