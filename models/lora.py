"""LoRA: adapters' low-rank updates, beside the projections of a model that was built to take them.

The devices hold a few adapters, each in an *adapter slot*. A step multiplies by all of them at once and keeps
each token's own, so any mix of adapters runs in the same program.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int

from hybridserve.models.decoder import Decoder
from hybridserve.models.layers.kda import Kda
from hybridserve.models.layers.latent_attention import LatentAttention
from hybridserve.models.layers.linear import Linear, LowRank
from hybridserve.models.sharding import Extent, Layout, axes_in, whole_size
from hybridserve.pallas_kernels.common.xla_support import overwrite

type Pair = tuple[Float[np.ndarray, "rank inputs"], Float[np.ndarray, "outputs rank"]]
type Factors = tuple[Float[Array, "slots projections*rank inputs"], Float[Array, "slots rank outputs"]]
"""All the adapters' pairs for one `Linear`."""


@dataclasses.dataclass(frozen=True)
class LoraLimits:
    slots: int
    rank: int


class _Adapted(NamedTuple):
    """A `Linear`, or latent attention's expansion."""

    layer: int
    inputs: Extent
    outputs: tuple[tuple[str, Extent], ...]

    def sizes(self, rank: int) -> list[int]:
        """Of each projection's two matrices, as they lie in a packed adapter."""
        return [rank * whole_size(extent) for _, outputs in self.outputs for extent in (self.inputs, outputs)]


class LoraLayout:
    """Where adapters' matrices lie: in the devices' arrays, and in the one array that uploads an adapter."""

    def __init__(self, target: Decoder, limits: LoraLimits) -> None:
        self.limits, self.dtype = limits, np.dtype(target.embedding.dtype)
        self._layout: Layout = target.embedding.layout
        self._adapted = [_Adapted(layer, *linear.adaptable) for layer, linear in _adaptable(target)]
        self.packed_size = sum(sum(adapted.sizes(limits.rank)) for adapted in self._adapted)

    @property
    def nbytes(self) -> int:
        """On one device, with one adapter on its way."""
        held = sum(math.prod(shape) for adapted in self._adapted for shape in self._shapes(adapted))
        return (held + self.packed_size) * self.dtype.itemsize

    def scratch_bytes(self, tokens: int) -> int:
        """Beyond a plain step's: a projection's update and its sum, and what lies between the factors."""
        shapes = map(self._shapes, self._adapted)
        return 4 * tokens * max(2 * (up[2] + down[0] * down[1]) for down, up in shapes)

    def arrays(self, mesh: Mesh) -> list[Any]:
        """The shapes of the `Factors`. Each data-parallel rank has slots of its own."""
        layout = self._layout

        def array(shape: tuple[int, ...], last: Extent) -> jax.ShapeDtypeStruct:
            over = layout.mesh_axes(axes[0].name) if (axes := axes_in(last)) else ()
            spec = PartitionSpec(layout.mesh_axes("requests") or None, None, over or None)
            whole = shape[0] * layout.data, shape[1], shape[2] * (layout.tensor if over else 1)
            return jax.ShapeDtypeStruct(whole, self.dtype, sharding=NamedSharding(mesh, spec))

        return [tuple(map(array, self._shapes(a), (a.inputs, a.outputs[0][1]))) for a in self._adapted]

    def pack(self, pairs: Mapping[str, Pair], bodies: Sequence[str]) -> np.ndarray:
        """An adapter as one array, padded with zeros. It raises `ValueError` for a pair that has no place."""
        packed, rank = np.zeros(self.packed_size, self.dtype), self.limits.rank
        views = iter(np.split(packed, np.cumsum([n for a in self._adapted for n in a.sizes(rank)])))
        places: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        for layer, _, outputs in self._adapted:
            for name, _ in outputs:
                both = next(views).reshape(rank, -1), next(views).reshape(rank, -1)
                places |= {_one_name(name.format(body=body, layer=layer)): both for body in bodies}
        refused = []
        for name, (a, b) in sorted(pairs.items()):
            if _one_name(name) not in places:
                refused += [name] * bool(b.any())  # PEFT starts B at zero, and a pair may never be trained
                continue
            down, up = places[_one_name(name)]
            if (shape := (len(b), a.shape[1])) != (wanted := (up.shape[1], down.shape[1])):
                raise ValueError(f"It is for another model: its {name} has shape {shape}, and not {wanted}.")
            with np.errstate(over="ignore"):
                down[: len(a)], up[: len(a)] = a, b.T
            if not (np.isfinite(down).all() and np.isfinite(up).all()):  # it would spoil other adapters' rows
                raise ValueError(f"Its {name} has numbers that are too large for {self.dtype}.")
        if refused:
            more = f" and {len(refused) - 1} more" * (len(refused) > 1)
            raise ValueError(
                f"It changes {refused[0]}{more}, which the engine cannot adapt. If it is for this model, "
                "merge it with PEFT's merge_and_unload(), or train it without those modules."
            )
        return packed

    def written(self, factors: list[Factors], slot: Array, packed: Array) -> list[Factors]:
        """Inside a program: the arrays with a packed adapter in `slot`, unless that is out of range."""
        rank, layout = self.limits.rank, self._layout
        pieces = iter(jnp.split(packed, np.cumsum([n for a in self._adapted for n in a.sizes(rank)])))

        def put(array: Array, new: Array) -> Array:
            kept = jnp.where(slot < len(array), new, jax.lax.dynamic_index_in_dim(array, slot))
            return overwrite(array, kept, (slot, *np.zeros(2, np.int32)))

        written = []
        for adapted, (down, up) in zip(self._adapted, factors, strict=True):
            extents = (extent for _, outputs in adapted.outputs for extent in (adapted.inputs, outputs))
            shares = [layout.share(next(pieces).reshape(rank, -1), extent, 1) for extent in extents]
            written.append(
                (put(down, jnp.concatenate(shares[::2])), put(up, jnp.concatenate(shares[1::2], 1)))
            )
        return written

    def _shapes(self, adapted: _Adapted) -> tuple[tuple[int, ...], ...]:
        slots, rank, size = self.limits.slots, self.limits.rank, self._layout.size
        outputs = sum(size(extent) for _, extent in adapted.outputs)
        return (slots, len(adapted.outputs) * rank, size(adapted.inputs)), (slots, rank, outputs)


def bind(target: Decoder, factors: list[Factors], slots: Int[Array, "T"]) -> None:
    """Inside a program: gives each token the adapter in its slot. A token whose slot is -1 gets none."""
    for (_, linear), (down, up) in zip(_adaptable(target), factors, strict=True):
        linear.low_rank = nnx.data(LowRank(down, up, slots))


def _one_name(module: str) -> str:
    """One name for a module that transformers renames as it loads. An adapter may have either."""
    return module.replace(".forget_gate.", ".").replace(".block_sparse_moe.", ".mlp.")


def _adaptable(target: Decoder) -> Iterator[tuple[int, Linear | LatentAttention]]:
    # With speculation, these also project the last step's tokens, whose adapters are not known.
    replayed = [m.decay for m in target.layers() if isinstance(m, Kda) and m.shape.window > 1]
    for layer, module in enumerate([*target.blocks, target.final]):
        for _, node in nnx.iter_graph(module):
            if isinstance(node, Linear | LatentAttention) and not any(node is each for each in replayed):
                yield layer, node
