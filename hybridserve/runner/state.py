"""The arrays that stay on the devices between steps, and their shapes.

Every array but the weights is the data-parallel ranks' arrays, concatenated along the first dimension.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental.layout import Format
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Float, Int

from hybridserve.cache.transfers import CHUNK
from hybridserve.models.lora import Factors
from hybridserve.models.model import Model
from hybridserve.models.pools import Cache, Pools
from hybridserve.models.weights import weights_of
from hybridserve.options import LogprobsMode
from hybridserve.pallas_kernels.common.dispatch import Kernels
from hybridserve.runner import portable
from hybridserve.runner.memory_orders import tpu_orders
from hybridserve.runner.packing import SETTINGS_WIDTH, Sizes


class RequestSlots(NamedTuple):
    """Per-request state on the device. It lets the host schedule a step before the last one has ended.

    Everything here is indexed by request slot, never by a batch's row, which changes from step to step.
    """

    computed: Int[Array, "request_slots"]
    """How many of the request's tokens have been through the model."""
    verify_window: Int[Array, "request_slots W"]
    """The last token, and then its drafts."""
    num_drafts: Int[Array, "request_slots"]
    accepted: Int[Array, "request_slots"]
    """How many tokens of the last verify window were kept, counting its first. It is 0 after a prefill."""
    state_slot: Int[Array, "request_slots"]
    """The state slot that the request's latest row wrote."""
    shift: Int[Array, "request_slots"]
    """The offset that the request's images add to its reply's rotary positions."""
    ended: Bool[Array, "request_slots"]
    settings: Int[Array, "request_slots width"]
    """The sampling settings, as `pack_settings` lays them out."""

    def put(self, slots: Array, **values: Array | int) -> "RequestSlots":
        """Sets the named fields at `slots`, skipping the slots that are out of range."""
        return self._replace(
            **{name: getattr(self, name).at[slots].set(x, mode="drop") for name, x in values.items()}
        )

    def table_rows(self, slots: Array, group: Array | int) -> Array:
        """The rows of the block table, which has one for each request slot in each paged group."""
        return group * len(self.computed) + slots


class Hidden(NamedTuple):
    """A forward pass's hidden states. Their size is the same for every bucket, so one sampler serves all."""

    vectors: Float[Array, "max_tokens hidden"]
    sampled_requests: Int[Array, "request_slots"]
    """The request slots of the rows to sample."""
    sampled_tokens: Int[Array, "request_slots"]
    """Where each of those rows' first vector to sample from lies in `vectors`."""


class Adapters(NamedTuple):
    factors: list[Factors]
    slots: Int[Array, "request_slots"]
    """The adapter slot of each request."""


@dataclasses.dataclass
class DeviceState:
    """The arrays that a `Program` can take or donate by name. `Shapes.state` is the same, but abstract."""

    model: Any
    """The weights, as a flat list, since flattening takes longer than a GPU's step. In `Shapes`, a module."""
    pools: Pools
    table: Array
    """The block table."""
    request_slots: RequestSlots
    seen: Int[Array, "request_slots vocab"]
    """Token counts for the penalties, as `sampling.adjust` reads them."""
    hidden: Hidden
    paged: list[tuple[int, str]]
    """The layer and name of each pool of pages."""
    tower: Any = None
    """The vision tower, in the same form as `model`."""
    held_image: Any = None
    """The tower's vectors for the latest image."""
    adapters: Adapters | None = None

    @property
    def buffers(self) -> tuple[Any, ...]:
        """The arrays that a step without images needs, besides weights and pools."""
        return self.table, self.request_slots, self.seen, self.hidden

    @property
    def pages(self) -> list[Array]:
        return [self.pools.arrays[layer][name] for layer, name in self.paged]

    @pages.setter
    def pages(self, pages: list[Array]) -> None:
        for (layer, name), pool in zip(self.paged, pages, strict=True):
            self.pools.arrays[layer][name] = pool

    @property
    def slot_pages(self) -> Array | None:
        return self.pools.slot_pages

    @slot_pages.setter
    def slot_pages(self, slot_pages: Array) -> None:
        self.pools = dataclasses.replace(self.pools, slot_pages=slot_pages)

    @property
    def request_adapters(self) -> Array:
        assert self.adapters
        return self.adapters.slots

    @request_adapters.setter
    def request_adapters(self, slots: Array) -> None:
        assert self.adapters
        self.adapters = self.adapters._replace(slots=slots)

    @property
    def vectors(self) -> Array:
        return self.hidden.vectors

    @vectors.setter
    def vectors(self, vectors: Array) -> None:
        self.hidden = self.hidden._replace(vectors=vectors)


def zeros(shapes: Any) -> Any:
    """Allocates a tree of shapes on their devices."""
    return jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype, device=like.sharding), shapes)


class Shapes:
    """All that a program depends on: the model's structure, its arrays' shapes, the kernels and the mesh.

    It holds no array, so programs can be compiled before the weights load, or for an absent device.
    """

    def __init__(
        self,
        model: Model,
        sizes: Sizes,
        kernels: Kernels,
        mesh: Mesh,
        logprobs_mode: LogprobsMode = "raw_logprobs",
    ) -> None:
        self.sizes, self.buckets, self.kernels, self.mesh = sizes, sizes.buckets, kernels, mesh
        self.logprobs_mode, self.lora = logprobs_mode, model.lora_layout()
        self._has_tpu_kernels = any(choice.backend.name == "tpu" for choice in kernels.choices)
        self.model: Model = self._abstract(model)
        self.layout = model.layout
        self.by_rank = NamedSharding(mesh, PartitionSpec(self.layout.mesh_axes("requests") or None))
        self.everywhere = NamedSharding(mesh, PartitionSpec())
        self.fields = {kind: portable.fields_of(model, kind) for kind in portable.KINDS}
        self.vocab_size = model.target.embedding.vocab_size
        caches = model.caches()
        paged = [
            (at, name) for at, layer in enumerate(caches) for name in layer if layer[name].kind == "paged"
        ]
        self.paged_groups = tuple(model.group_of(layer, caches[layer][name]) for layer, name in paged)
        """The cache group of each pool in `state.pages`."""
        self.state = self._state(model, paged)

    @property
    def identity(self) -> tuple[Any, ...]:
        """A key that is equal for two engines only if the same compiled programs serve both."""
        weights, structure = jax.tree.flatten(self.model)
        return structure, tuple(weights), self.sizes, self.kernels, self.mesh, self.logprobs_mode

    @property
    def weights(self) -> list[Any]:
        """The model's weights, without those that stay in host memory."""
        return [x for x in jax.tree.leaves(self.model) if x.sharding.memory_kind != "pinned_host"]

    def array(self, length: int, *rest: int, dtype: Any = np.int32) -> Any:
        """The shape of an array of which each rank holds `length` rows."""
        return jax.ShapeDtypeStruct((length * self.layout.data, *rest), dtype, sharding=self.by_rank)

    def mask_shape(self, rows: int) -> tuple[int, int, int]:
        """The grammar bitmasks' shape: a bit for each token, at each position of each verify window."""
        return self.buckets.window, rows, -(-self.vocab_size // 32)

    def units_shape(self, kind: portable.PoolKind) -> tuple[int, int]:
        """The shape of a transfer's upload. Each group has a rank, then a chunk's pages or a state slot."""
        pages = CHUNK // self.sizes.page_size
        return (len(self.model.paged_groups), 1 + pages) if kind == "paged" else (1, 2)

    def _abstract(self, module: nnx.Module) -> Any:
        orders = tpu_orders(module) if self._has_tpu_kernels else {}

        def shape_of(weight: nnx.Param) -> jax.ShapeDtypeStruct:
            placed = Format(orders.get(id(weight)), weight.source.sharding(self.mesh))
            return jax.ShapeDtypeStruct(weight.source.global_shape, weight.get_value().dtype, sharding=placed)

        return jax.tree.unflatten(jax.tree.structure(module), map(shape_of, weights_of(module)))

    def _pool(self, units: int, cache: Cache) -> Any:
        shape = [units * self.layout.data, *cache.shape]
        spec = [*self.by_rank.spec, *[None] * len(cache.shape)]
        if cache.divided:
            dimension, axis = cache.divided
            shape[1 + dimension] *= self.layout.shares(axis)
            spec[1 + dimension] = self.layout.mesh_axes(axis) or None
        sharding = NamedSharding(self.mesh, PartitionSpec(*spec))
        return jax.ShapeDtypeStruct(shape, cache.dtype, sharding=sharding)

    def _pools(self, model: Model) -> Pools:
        sizes, layout = self.sizes, model.state_layout()
        units = {"paged": sizes.num_pages, "state": sizes.num_slots, "request_slot": self.buckets.max_rows}
        arrays = [
            {
                name: self._pool(units[c.kind], c)
                for name, c in caches.items()
                if not layout.in_pages(layer, name)
            }
            for layer, caches in enumerate(model.caches())
        ]
        slot_pages = self.array(sizes.num_slots, layout.state_pages) if layout.state_pages else None
        return Pools(arrays, slot_pages, layout, tiled=self._has_tpu_kernels)

    def _state(self, model: Model, paged: list[tuple[int, str]]) -> DeviceState:
        sizes, buckets, array = self.sizes, self.buckets, self.array
        embedding = model.target.embedding
        rows, width, dtype = buckets.max_rows, embedding.hidden_size, embedding.dtype
        return DeviceState(
            model=self.model,
            pools=self._pools(model),
            table=array(len(model.paged_groups) * rows, sizes.max_pages),
            request_slots=RequestSlots(
                computed=array(rows),
                verify_window=array(rows, buckets.window),
                num_drafts=array(rows),
                accepted=array(rows),
                state_slot=array(rows),
                shift=array(rows),
                ended=array(rows, dtype=bool),
                settings=array(rows, SETTINGS_WIDTH),
            ),
            seen=array(rows, self.vocab_size),
            hidden=Hidden(array(buckets.max_tokens, width, dtype=dtype), array(rows), array(rows)),
            paged=paged,
            tower=self._abstract(model.tower()) if model.vision else None,
            held_image=array(buckets.max_image_tokens, width, dtype=dtype) if model.vision else None,
            adapters=Adapters(self.lora.arrays(self.mesh), array(rows)) if self.lora else None,
        )
