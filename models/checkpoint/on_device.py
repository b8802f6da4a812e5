"""Writes a checkpoint's tensor into a loaded weight, on the devices. `WeightSource.read` is the host's form.

The weight is overwritten in place, so the only further memory is the tensor's own, and a fused weight keeps
the parts that are not given.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float

from hybridserve.models.quantisation.blocks import LARGEST
from hybridserve.models.quantisation.scheme import INT8, Scheme
from hybridserve.models.sharding import MESH_AXES, Extent, axes_in
from hybridserve.models.weights import WeightSource
from hybridserve.pallas_kernels.common.xla_support import overwrite

_PADDING = 1 << 30
"""An index past any tensor's end."""


class Place(NamedTuple):
    """Where a tensor lies in a weight."""

    source: WeightSource
    spelling: int
    position: int
    """Among the tensors of `source.spellings[spelling]`."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The tensor's."""
        return list(self.source.stored(self.source.spellings[self.spelling]).values())[self.position]


class Writer(NamedTuple):
    staging: NamedSharding
    """Where the tensor must be first. One program then serves a tensor that came in any sharding."""
    write: Callable[..., Array]
    """Takes the weight, which it deletes, the tensor, and the expert's number if the tensor is only one's."""


@functools.cache
def writer(place: Place, like: jax.ShapeDtypeStruct, *, one_expert: bool) -> Writer:
    """`like` is the weight's shape, type and sharding."""
    source, mesh = place.source, like.sharding.mesh
    assert isinstance(mesh, Mesh)
    spelling = source.spellings[place.spelling]
    extents, held = spelling[place.position][1], _indices(source, spelling[place.position][1])
    start = sum(
        _indices(source, earlier)[source.joined].shape[1] for _, earlier in spelling[: place.position]
    )
    divided = [_divided_over(source, *each) for each in zip(extents, held, place.shape, strict=True)]
    order = source.order or tuple(range(len(extents)))

    def write(weight: Array, tensor: Array, expert: Array | None = None) -> Array:
        device, share = jax.lax.axis_index(MESH_AXES), tensor[None] if one_expert else tensor
        for axis in range(one_expert, share.ndim):
            if not (divided[axis] or _is_whole(held[axis], share.shape[axis])):
                share = jnp.take(share, jnp.asarray(held[axis])[device], axis, mode="fill", fill_value=0)
        share = jnp.moveaxis(share, order, range(len(order))).reshape([share.shape[axis] for axis in order])
        share = share.astype(weight.dtype)
        corner: list[Any] = [np.int32(start * (axis == source.joined)) for axis in order]
        if expert is not None:
            corner[0] = expert - jnp.asarray(held[0][:, 0])[device]
            is_here = (corner[0] >= 0) & (corner[0] < len(weight))
            share = jnp.where(is_here, share, jax.lax.dynamic_slice(weight, corner, share.shape))
        return overwrite(weight, share, corner)

    staged = PartitionSpec(*divided[one_expert:])
    specs = source.spec, staged, *[PartitionSpec()] * one_expert
    on_all = jax.shard_map(write, mesh=mesh, in_specs=specs, out_specs=source.spec, check_vma=False)
    jitted = jax.jit(on_all, donate_argnums=0, keep_unused=True, out_shardings=placement_of(like))
    return Writer(NamedSharding(mesh, staged), jitted)


def placement_of(like: jax.ShapeDtypeStruct) -> Any:
    """Its sharding, with the order of its axes in memory if it has a particular one."""
    return like.format if like.format.layout else like.sharding


def _indices(source: WeightSource, extents: tuple[Extent, ...]) -> list[np.ndarray]:
    """For each of a tensor's dimensions, [devices, size]: the indices that each device holds."""
    layout, quantised, ones = source.layout, source.quantised, (1,) * len(extents)
    cells, steps = (
        ((*ones[2:], *x) for x in (quantised.part.cell, quantised.step)) if quantised else (ones, ones)
    )
    found = []
    for extent, cell, step in zip(extents, cells, steps, strict=True):
        table = np.full((layout.devices, -(-layout.size(extent) // step)), _PADDING, np.int32)
        for device, row in enumerate(table):
            spans = [np.arange(span.start, span.stop, step) // cell for span in layout.spans(extent, device)]
            row[: sum(map(len, spans))] = np.concatenate(spans)
        found.append(table)
    return found


def _is_whole(held: np.ndarray, size: int) -> bool:
    return held.shape[1] == size and bool((held == np.arange(size)).all())


def _divided_over(
    source: WeightSource, extent: Extent, held: np.ndarray, size: int
) -> tuple[str, ...] | None:
    """The mesh's axes, if they cut this dimension into plain blocks. Otherwise each device gets all of it."""
    if len(axes := axes_in(extent)) != 1 or source.layout.shares(axes[0].name) * held.shape[1] != size:
        return None
    is_partition = np.array_equal(np.unique(held), np.arange(size))
    return (source.layout.mesh_axes(axes[0].name) or None) if is_partition else None


@functools.partial(jax.jit, static_argnames="scheme")
def quantised(weights: Float[Array, "*experts outputs inputs"], scheme: Scheme) -> tuple[Array, Array]:
    """Eight-bit weights and their scales, as `Quantising` makes them while a checkpoint loads."""
    *experts, rows, columns = weights.shape
    height, width = map(min, scheme.block or (1, columns), (rows, columns))
    padding = [*[(0, 0)] * len(experts), (0, -rows % height), (0, -columns % width)]
    padded = jnp.pad(weights, padding).astype(jnp.float32)
    blocks = padded.reshape(*experts, -1, height, padded.shape[-1] // width, width)
    peak = jnp.abs(blocks).max(axis=(-3, -1), keepdims=True)
    # XLA would multiply by a constant's reciprocal, which rounds differently from the host's division.
    largest = jax.lax.optimization_barrier(jnp.full_like(peak, LARGEST[scheme.dtype]))
    scales = jnp.where(peak > 0, peak / largest, 1)
    values = (blocks / jax.lax.optimization_barrier(jnp.broadcast_to(scales, blocks.shape))).reshape(
        padded.shape
    )
    values = values[..., :rows, :columns].clip(-LARGEST[scheme.dtype], LARGEST[scheme.dtype])
    return (jnp.rint(values) if scheme.dtype == INT8 else values).astype(scheme.dtype), scales[..., 0, :, 0]


@functools.partial(jax.jit, static_argnames="dtype")
def is_finite(tensor: Array, dtype: np.dtype) -> Array:
    """Once it has that type, which may have less range."""
    return jnp.isfinite(tensor.astype(dtype)).all()
