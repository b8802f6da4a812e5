"""The programs that read pages and states out of the pools for the tiers, and write them back.

Outside the pools the data is unsharded and unpaged, so that it suits any mesh and page size. A unit is a page
or a state slot. Each program is written for one device, and its upload begins with the rank to act on.
"""

import math
from collections import defaultdict
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from hybridserve.cache.transfers import CHUNK
from hybridserve.models.model import Model
from hybridserve.models.pools import Cache, LayerPools, Pools
from hybridserve.models.sharding import Axis, Extent, Layout, whole_size
from hybridserve.pallas_kernels.common.rows import NULL_SLOT
from hybridserve.pallas_kernels.common.xla_support import scatter

type PoolKind = Literal["paged", "state"]
KINDS: tuple[PoolKind, ...] = "paged", "state"

NO_UNIT = 1 << 30
"""A page or slot that is out of range, so that writing it does nothing."""


class Field(NamedTuple):
    """The caches of one name, in all layers of the target or of the drafter."""

    drafts: bool
    """Whether they are the drafter's."""
    name: str
    layers: tuple[int, ...]
    cache: Cache
    group: int
    """Its paged cache group, which is its row in the upload."""

    @property
    def content(self) -> tuple[Extent, ...]:
        assert self.cache.content is not None
        return self.cache.content

    def shape(self, tokens: int) -> tuple[int, ...]:
        """Its shape outside the pools. Tokens come first, so that a chunk's used part is contiguous."""
        return *(tokens,) * (self.cache.kind == "paged"), len(self.layers), *map(whole_size, self.content)


def fields_of(model: Model, kind: PoolKind) -> tuple[Field, ...]:
    """A model's fields of one kind, in the order in which they are stored."""
    layers: dict[tuple[bool, str, Cache], list[int]] = defaultdict(list)
    for layer, caches in enumerate(model.caches()):
        for name, cache in caches.items():
            if cache.kind == kind and cache.content is not None:
                layers[layer >= len(model.target.blocks), name, cache].append(layer)
    fields = [
        Field(drafts, name, tuple(found), cache, model.group_of(found[0], cache) if kind == "paged" else 0)
        for (drafts, name, cache), found in layers.items()
    ]
    return tuple(sorted(fields, key=lambda field: field[:3]))


def read(
    pools: Pools, packed: Int[Array, "groups 1+units"], *, fields: tuple[Field, ...], layout: Layout
) -> tuple[Array, ...]:
    arrays = []
    for field in fields:
        units = packed[field.group, 1:]
        layers = [_unfolded(_taken(pools[layer], field, units), field, layout) for layer in field.layers]
        x = jnp.stack(layers, axis=1)
        for dimension, extent in enumerate(field.content, 2):
            x = layout.whole(x, extent, dimension)
        arrays.append(layout.of_rank(x if field.cache.kind == "paged" else x[0], packed[0, 0]))
    return tuple(arrays)


def write(
    pools: Pools,
    packed: Int[Array, "groups 1+units"],
    arrays: tuple[Array, ...],
    *,
    fields: tuple[Field, ...],
    layout: Layout,
) -> tuple[Pools]:
    is_meant = packed[0, 0] == layout.first(Axis("requests", layout.data))
    for field, x in zip(fields, arrays, strict=True):
        units = jnp.where(is_meant, packed[field.group, 1:], NO_UNIT)
        x = x if field.cache.kind == "paged" else x[None]
        for dimension, extent in enumerate(field.content, 2):
            x = layout.share(x, extent, dimension)
        for index, layer in enumerate(field.layers):
            pools = pools.put(
                layer, _put(pools[layer], field, units, _folded(x[:, index], field, len(units)))
            )
    return (pools,)


def _taken(pools: LayerPools, field: Field, units: Array) -> Array:
    return pools[field.name][units] if field.cache.kind == "paged" else pools.state(field.name).load(units)


def _put(pools: LayerPools, field: Field, units: Array, x: Array) -> LayerPools:
    if field.cache.kind == "paged":
        return pools.put(field.name, scatter(pools[field.name], units, x))
    return pools.store(field.name, jnp.where(units == NO_UNIT, NULL_SLOT, units), x)


def _unfolded(units: Array, field: Field, layout: Layout) -> Array:
    """[tokens, *content] from pages, or [1, *content] from a slot, for this device's share."""
    sizes = [layout.size(extent) for extent in field.content]
    if field.cache.kind == "paged":
        tokens = jnp.moveaxis(units, 1 + field.cache.tokens_at, 1)
        return tokens.reshape(CHUNK, *sizes[:-1], -1)[..., : sizes[-1]] if sizes else tokens.reshape(CHUNK)
    return units.reshape(1, *sizes[:-1], -1)[..., : sizes[-1]]


def _folded(x: Array, field: Field, units: int) -> Array:
    """The inverse of `_unfolded`."""
    shape, at = list(field.cache.shape), field.cache.tokens_at
    padding = units * math.prod(shape) // math.prod(x.shape[:-1]) - x.shape[-1]
    x = jax.lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0)] * (x.ndim - 1) + [(0, padding, 0)])
    return jnp.moveaxis(x.reshape(units, shape.pop(at), *shape), 1, 1 + at)
