"""Changes a running engine's weights, and moves them off the devices while it sleeps."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hybridserve.models.checkpoint import loading, on_device, updates
from hybridserve.models.checkpoint.tensors import InMemory
from hybridserve.models.checkpoint.updates import Catalogue, Entry, Owner, Target
from hybridserve.models.weights import weight_from
from hybridserve.runner.state import DeviceState, Shapes, zeros

_OWNERS: tuple[Owner, ...] = "model", "tower"
_BYTES_IN_FLIGHT = 256 << 20
"""Tensors on their way hold at most this much, or a sixteenth of the weights, beside the latest one."""


@dataclasses.dataclass(frozen=True)
class Update:
    """New tensors that have passed every check."""

    arrays: Mapping[str, Any]
    """It is read again when they are written, since it may make each array only when asked."""
    targets: dict[str, Target]
    names: set[str]
    """The checkpoint's names for all that it changes."""

    @property
    def has_tower(self) -> bool:
        return any(target.entry.owner == "tower" for target in self.targets.values())


class LiveWeights:
    """`specs` and `check_forms` may be called on any thread. The rest need an engine that is idle."""

    def __init__(self, state: DeviceState, shapes: Shapes, catalogue: Catalogue) -> None:
        self._state, self._catalogue, self._mesh = state, catalogue, shapes.mesh
        self._like = {owner: jax.tree.leaves(getattr(shapes.state, owner)) for owner in _OWNERS}
        self._most_in_flight = min(
            _BYTES_IN_FLIGHT, sum(x.size * x.dtype.itemsize for x in shapes.weights) // 16
        )
        self._away: dict[tuple[Owner, int], np.ndarray | None] = {}
        """The weights that are off the devices, each with its copy unless it was dropped."""
        self.missing: set[str] = set()
        """The tensors that must be given again before a request can run."""

    @property
    def are_away(self) -> bool:
        return bool(self._away)

    def specs(self) -> dict[str, jax.ShapeDtypeStruct]:
        return self._catalogue.specs()

    def check_forms(self, arrays: Mapping[str, Any]) -> None:
        updates.check_forms(self._catalogue, arrays)

    def check(self, arrays: Mapping[str, Any]) -> Update:
        """Raises `ValueError` for any bad name, shape, type or value. It changes nothing."""
        catalogue, arrays = self._catalogue, updates.with_shards_joined(arrays)
        targets = {name: target for name in arrays if (target := catalogue.find(name))}
        if not targets:
            raise ValueError("None of these tensors is in use; weight_specs() lists those that are.")
        finite: dict[str, Any] = {}
        plain, pace = set(), _Pace(self._most_in_flight)
        for name, target in targets.items():
            updates.check_array(name, array := arrays[name], target)
            if updates.is_to_be_quantised(target, array):
                plain.add(name)
            if target.entry.place.source.on_host:
                finite[name] = np.isfinite(array).all()
            elif not jnp.issubdtype(array.dtype, jnp.integer):
                dtype = np.dtype("float32") if name in plain else target.entry.dtype
                placed = array if isinstance(array, jax.Array) else self._staged(target, array)
                finite[name] = pace.after(on_device.is_finite(placed, dtype), array.nbytes)
        names = updates.check_together(catalogue, targets, plain)
        if bad := [name for name, passed in jax.device_get(finite).items() if not passed]:
            raise ValueError(f"There is a NaN, or a number too large for its type, in {loading.listed(bad)}.")
        self._check_tied_head(arrays, targets)
        return Update(arrays, targets, names)

    def apply(self, update: Update) -> None:
        """If it fails part of the way, the update's tensors are `missing`."""
        self.missing |= update.names
        pace = _Pace(self._most_in_flight)
        for name, target in update.targets.items():
            array = update.arrays[name]
            for part, tensor in self._parts(target, array):
                pace.after(self._write(part, tensor), array.nbytes, key=(part.entry.owner, part.entry.index))
        pace.finish()
        self.missing -= update.names

    def offload(self, *, drop: bool) -> None:
        """Moves the weights to host memory. With `drop`, those that a trainer has are not kept."""
        trained = [entry for entry in self._catalogue.entries.values() if entry.is_trained] if drop else []
        dropped = {(entry.owner, entry.index) for entry in trained}
        self.missing |= self._catalogue.specs(trained).keys()
        for owner in _OWNERS:
            for index, weight in enumerate(getattr(self._state, owner) or ()):
                if (key := (owner, index)) in dropped:
                    self._away[key] = None
                elif self._like[owner][index].sharding.memory_kind == "pinned_host":
                    continue
                elif key not in self._away:
                    self._away[key] = np.array(weight)  # a CPU's `asarray` would be a view
                weight.delete()

    def restore(self) -> None:
        """The inverse of `offload`, with zeros for what was dropped. If memory runs out, call it again."""
        for (owner, index), copy in list(self._away.items()):
            like = self._like[owner][index]
            weight = jax.device_put(zeros(like) if copy is None else copy, on_device.placement_of(like))
            getattr(self._state, owner)[index] = weight.block_until_ready()
            del self._away[owner, index]

    def forget(self) -> None:
        self._away.clear()

    def _check_tied_head(self, arrays: Mapping[str, Any], targets: Mapping[str, Target]) -> None:
        """Leaving out a head that has been trained apart would give other answers than the trainer's."""
        embedding = self._catalogue.embedding
        for head in filter(self._catalogue.is_tied_head, arrays):
            name = next((name for name, target in targets.items() if target.entry.name == embedding), None)
            if name is None or not (
                arrays[head] is arrays[name] or np.array_equal(arrays[head], arrays[name])
            ):
                raise ValueError(f"{head} is tied to {embedding}, so it must equal that, or be left out.")

    def _parts(self, target: Target, array: Any) -> Iterator[tuple[Target, Any]]:
        if not updates.is_to_be_quantised(target, array):
            yield target, array
            return
        parts = on_device.quantised(self._staged(target, array), target.entry.scheme)
        yield from zip(self._catalogue.parts_with(target), parts, strict=True)

    def _write(self, target: Target, tensor: Any) -> jax.Array:
        entry, expert = target
        weights, source = getattr(self._state, entry.owner), entry.place.source
        if source.on_host or source.in_words:
            old, weights[entry.index] = weights[entry.index], self._from_host(entry, np.asarray(tensor))
            old.delete()  # the module that it was loaded into still refers to it
        else:
            arguments = self._staged(target, tensor), *([] if expert is None else [np.int32(expert)])
            weights[entry.index] = self._writer(target).write(weights[entry.index], *arguments)
        written: jax.Array = weights[entry.index]
        return written

    def _from_host(self, entry: Entry, tensor: np.ndarray) -> jax.Array:
        """For a table that stays in host memory, or 64-bit integers. Neither is ever fused."""
        source = entry.place.source
        param, ((_, extents),) = weight_from(source, entry.dtype.name), source.spellings[0]
        load = loading.WeightLoad(param, InMemory({entry.name: tensor}), ((entry.name, extents),))
        loading.load_weights([load], self._mesh, lambda _: None)
        loaded: jax.Array = param.get_value()
        return loaded

    def _writer(self, target: Target) -> on_device.Writer:
        entry = target.entry
        like = self._like[entry.owner][entry.index]
        return on_device.writer(entry.place, like, one_expert=target.expert is not None)

    def _staged(self, target: Target, tensor: Any) -> jax.Array:
        staged: jax.Array = jax.device_put(tensor, self._writer(target).staging)
        return staged


class _Pace:
    """JAX launches without waiting, so with no limit, a copy of every tensor could exist at once."""

    def __init__(self, most: int) -> None:
        self._most, self._bytes = most, 0
        self._results: dict[Any, jax.Array] = {}

    def after(self, result: jax.Array, nbytes: int, key: Any = None) -> jax.Array:
        """A result replaces an earlier one with its `key`, which was donated to it."""
        self._results[key or id(result)] = result
        self._bytes += nbytes
        if self._bytes > self._most:
            self.finish()
        return result

    def finish(self) -> None:
        jax.block_until_ready(list(self._results.values()))
        self._results.clear()
        self._bytes = 0
