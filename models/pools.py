"""A model's caches: what a layer declares, the arrays that it is given, and where its states lie in them.

States have no arrays of their own. A slot is a list of page numbers, and each layer keeps its state in some
of those pages of one attention layer's pool: its *home*. So any page can hold either keys or states.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Array, Int

from hybridserve.models.sharding import Extent
from hybridserve.pallas_kernels.common.states import Page, StatePool

type CacheKind = Literal["paged", "state", "request_slot"]

KV_GROUP, DRAFT_GROUP = "attention", "draft"
"""The names of the usual groups of pages, as hit reports and metrics show them."""

type PoolName = tuple[int, str]
"""A layer's index, and the name of one of its caches."""

_BORROWED = "home"
"""The name under which a layer is given another layer's pool."""


@dataclasses.dataclass(frozen=True)
class Cache:
    """A layer's declaration of one cache: pages or slots, which the engine allocates."""

    kind: CacheKind
    shape: tuple[int, ...]
    """Of one page or one slot, on one device."""
    dtype: str
    divided: tuple[int, str] | None = None
    """The dimension in which a rank's devices differ, and its logical axis."""
    content: tuple[Extent, ...] | None = None
    """The shape of one token's entry, or of the state, on no mesh. `shape` may fold and pad the last
    dimension. It is None where nothing is needed to resume."""
    tokens_at: int = 0
    """The dimension of a page along which its tokens lie."""
    group: str = KV_GROUP
    """For pages: the cache group, whose pools share one block table. A new name makes a new group.
    States need no name, since all of a request's states have one slot index."""
    lookahead: int = 0
    """For pages: how many entries past a hit's end must be cached too, since the layer cannot make them."""
    piece_bytes: int = 1
    """For states: how many bytes a kernel takes at once. A page must hold a whole number of such pieces."""

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.shape)) * np.dtype(self.dtype).itemsize

    @property
    def page(self) -> Page:
        return Page(self.shape, self.dtype)


class StatePlace(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str
    first: int
    """Which of a slot's pages is its first."""


class LayerStates(NamedTuple):
    home: PoolName | None
    places: tuple[StatePlace, ...]


class StateLayout(NamedTuple):
    state_pages: int
    """How many pages a slot takes. 0 if no state lies in pages."""
    layers: tuple[LayerStates, ...]

    def in_pages(self, layer: int, name: str) -> bool:
        return any(place.name == name for place in self.layers[layer].places)


def lay_out_states(caches: Sequence[dict[str, Cache]], homes: Collection[PoolName]) -> StateLayout:
    """Spreads the layers' states evenly over `homes`, which are pools of equal pages, if there are any."""
    layers = [LayerStates(None, ())] * len(caches)
    states = [{name: cache for name, cache in layer.items() if cache.kind == "state"} for layer in caches]
    filled = dict.fromkeys(homes, 0)
    largest_first = sorted(range(len(caches)), key=lambda at: -sum(c.nbytes for c in states[at].values()))
    for layer in (layer for layer in largest_first if states[layer] and homes):
        home = min(filled, key=lambda home: (filled[home], home[0] != layer))
        page, places = caches[home[0]][home[1]].page, []
        for name, cache in states[layer].items():
            places.append(StatePlace(name, cache.shape, cache.dtype, filled[home]))
            filled[home] += page.count(cache.shape, cache.dtype)
        layers[layer] = LayerStates(home, tuple(places))
    return StateLayout(max(filled.values(), default=0), tuple(layers))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LayerPools:
    """One layer's caches. They may share an array, so each update must be `put` before the next is read."""

    arrays: dict[str, Array]
    states: dict[str, StatePool]
    """Those that lie in pages, without the pages themselves."""
    home: str = dataclasses.field(metadata={"static": True})
    """Which of `arrays` those pages are."""

    def __getitem__(self, name: str) -> Array:
        return self.arrays[name]

    def state(self, name: str) -> StatePool:
        if name in self.states:
            return self.states[name].with_pages(self.arrays[self.home])
        return StatePool.dense(self.arrays[name])

    def put(self, name: str, pool: Array | StatePool) -> Self:
        array = pool.pages if isinstance(pool, StatePool) else pool
        return dataclasses.replace(
            self, arrays=self.arrays | {self.home if name in self.states else name: array}
        )

    def store(self, name: str, slots: Array, states: Array) -> Self:
        return self.put(name, self.state(name).store(slots, states))

    def after[Values](self, values: Values) -> tuple[Self, Values]:
        """Makes later writes wait for `values`. XLA would copy a pool to let a read run beside a write."""
        arrays, values = jax.lax.optimization_barrier((self.arrays, values))
        return dataclasses.replace(self, arrays=arrays), values


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pools:
    """All of a model's caches: the target's layers, and then the drafter's."""

    arrays: list[dict[str, Array]]
    """By layer and name, each cache that does not lie in another's pages."""
    slot_pages: Int[Array, "slots state_pages"] | None
    layout: StateLayout = dataclasses.field(metadata={"static": True})
    tiled: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether a state's bytes are in the order that TPU kernels need."""
    first_layer: int = dataclasses.field(default=0, metadata={"static": True})

    def from_layer(self, layer: int) -> Self:
        """The same pools, with this layer counted as layer 0."""
        return dataclasses.replace(self, first_layer=layer)

    def __getitem__(self, layer: int) -> LayerPools:
        layer += self.first_layer
        (home, places), arrays, key = self.layout.layers[layer], self.arrays[layer], _BORROWED
        if home and home[0] == layer:
            key = home[1]
        elif home:
            arrays = arrays | {key: self.arrays[home[0]][home[1]]}
        no_pages: Any = None
        states = {
            name: StatePool(no_pages, self.slot_pages, first, shape, dtype, self.tiled)
            for name, shape, dtype, first in places
        }
        return LayerPools(arrays, states, key)

    def put(self, layer: int, pools: LayerPools) -> Self:
        layer += self.first_layer
        arrays = [*self.arrays]
        arrays[layer] = {name: pools[name] for name in arrays[layer]}
        if home := self.layout.layers[layer].home:
            arrays[home[0]] = arrays[home[0]] | {home[1]: pools[pools.home]}
        return dataclasses.replace(self, arrays=arrays)
