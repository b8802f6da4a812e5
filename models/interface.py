"""The contract between the engine and a model: what a layer declares, and the batch that it is given.

A layer declares its caches, its ops and its scratch memory. The pools, their sizes, the cache groups and
what the tiers store are all derived from those declarations.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from hybridserve.models.pools import KV_GROUP, Cache, LayerPools
from hybridserve.pallas_kernels.common import xla_sparse_attention
from hybridserve.pallas_kernels.common.dispatch import Kernels, Use
from hybridserve.pallas_kernels.common.rows import NULL_SLOT, BlockTable, Rows, StateSlots, Windows

MIXER_COPIES = 3
"""For scratch estimates: a mixer holds its projections, its kernels' inputs, and their outputs."""


class Layer(nnx.Module):
    """A mixer, an MLP, or another part of a block. One with no scratch estimate cannot be built."""

    def caches(self) -> dict[str, Cache]:
        """The pools that it needs, by the names under which it is then given them."""
        return {}

    def ops(self) -> list[Use]:
        """The ops that it calls, with their shapes, so that start-up can choose and check their kernels."""
        return []

    @abc.abstractmethod
    def scratch(self, tokens: int, platform: str) -> int:
        """An upper estimate of the temporaries that it holds at once on a device, in a step of `tokens`.

        It counts elements of the activations' dtype, and includes its parts, such as projections and norms.
        """


class Mixed(NamedTuple):
    """The result of a layer that has caches."""

    out: Array
    pools: LayerPools
    """The layer's pools, updated."""
    blocks: Int[Array, "T count"] | None = None
    """The blocks of tokens that its indexer chose, if it has one."""


class ImageTokens(NamedTuple):
    """The batch's image tokens, and the vision tower's vectors that replace their embeddings."""

    where: Bool[Array, "T"]
    vectors: Float[Array, "T hidden"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ForwardBatch:
    """One forward pass's input: T tokens in R rows, with one row for each request. Decode rows come first."""

    tokens: Int[Array, "T"]
    positions: Int[Array, "T"]
    rows: Rows
    table: BlockTable
    slots: StateSlots
    kernels: Kernels = dataclasses.field(metadata={"static": True})
    accepted: Int[Array, "R"] | None = None
    """With speculation: how many tokens of each decode row's previous window were kept."""
    blocks: Int[Array, "T count"] | None = None
    """For a layer that attends to the blocks that an earlier one chose."""
    rotary: Int[Array, "T"] | Int[Array, "T pairs"] | None = None
    """The positions for RoPE, where images can make them differ from `positions`."""
    images: ImageTokens | None = None
    paged_groups: tuple[str, ...] = dataclasses.field(default=(), metadata={"static": True})
    """The groups whose rows lie end to end in `table`. It is empty for a drafter, which has one table."""
    attend_to_blocks: Callable[..., Array] = dataclasses.field(
        default=xla_sparse_attention.attend_to_blocks, metadata={"static": True}
    )
    """Sparse attention, which has no kernel and so is not among `kernels`."""

    def for_layer(self, layer: Layer) -> "ForwardBatch":
        """The batch with the block table of the layer's cache group. All of a layer's pages are in one."""
        (group,) = {cache.group for cache in layer.caches().values() if cache.kind == "paged"} or {KV_GROUP}
        if group == KV_GROUP or not self.paged_groups:
            return self
        first_row = self.paged_groups.index(group) * (len(self.table.pages) // len(self.paged_groups))
        table = dataclasses.replace(self.table, owners=self.table.owners + first_row)
        return dataclasses.replace(self, table=table)

    def windows(self) -> Windows:
        """The decode rows as verify windows, for speculation."""
        assert self.accepted is not None
        rows, slots = self.rows, self.slots
        count = rows.max_decodes(len(self.tokens))
        live = (jnp.arange(count) < rows.num_decodes) & (rows.lengths[:count] > 0)
        accepted, lengths = (jnp.where(live, x[:count], 0) for x in (self.accepted, rows.lengths))
        read, write = (jnp.where(live, x[:count], NULL_SLOT) for x in (slots.read, slots.write))
        return Windows(rows.num_decodes, accepted, lengths, read, write)

    def in_windows(self, x: Array) -> Array:
        """[R, W, ...] from [T, ...], for the rows of `windows`."""
        count, window = self.rows.max_decodes(len(x)), self.rows.window
        return x[: count * window].reshape(count, window, *x.shape[1:])

    def prefills(self) -> tuple[Rows, StateSlots]:
        """The rows and their slots, with every decode row empty."""
        rows, slots = self.rows, self.slots
        decodes = jnp.arange(len(rows.starts)) < rows.num_decodes
        read, write = (jnp.where(decodes, NULL_SLOT, x) for x in (slots.read, slots.write))
        emptied = dataclasses.replace(rows, lengths=jnp.where(decodes, 0, rows.lengths))
        return emptied, StateSlots(read, write, slots.snapshot)
