"""What passes between the engine and a model: cache declarations one way, a batch the other."""

import dataclasses
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from hybridserve.models.sharding import Extent
from hybridserve.pallas_kernels.common.dispatch import Kernels
from hybridserve.pallas_kernels.common.rows import NULL_SLOT, BlockTable, Rows, StateSlots, Windows

type LayerPools = dict[str, Array]
type Pools = list[LayerPools]


@dataclasses.dataclass(frozen=True)
class Cache:
    """One pool that a layer needs: pages that grow with a sequence, or one fixed state for it."""

    kind: Literal["paged", "state", "request_slot"]
    """A request slot's is a state of which no snapshots are taken."""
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

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.shape)) * np.dtype(self.dtype).itemsize


class Mixed(NamedTuple):
    """What a layer with caches gives."""

    out: Array
    pools: LayerPools
    """Its own."""
    blocks: Int[Array, "T count"] | None = None
    """Those that its indexer chose."""


class ImageTokens(NamedTuple):
    """Their vectors take the place of their embeddings."""

    where: Bool[Array, "T"]
    vectors: Float[Array, "T hidden"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ForwardBatch:
    tokens: Int[Array, "T"]
    positions: Int[Array, "T"]
    rows: Rows
    table: BlockTable
    slots: StateSlots
    kernels: Kernels = dataclasses.field(metadata={"static": True})
    accepted: Int[Array, "R"] | None = None
    """With speculation: how many tokens of each decode row's previous window stand."""
    blocks: Int[Array, "T count"] | None = None
    """For a layer that attends to the blocks that an earlier one chose."""
    rotary: Int[Array, "T"] | Int[Array, "T pairs"] | None = None
    """The positions for RoPE, where images can make them differ from `positions`."""
    images: ImageTokens | None = None

    def windows(self) -> Windows:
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
