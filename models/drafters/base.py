"""What the engine asks of a drafter. A wrong draft costs time, and can never change an answer."""

import abc
import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from hybridserve.models.decoder import Decoder
from hybridserve.models.interface import ForwardBatch, Layer
from hybridserve.models.pools import Cache, Pools
from hybridserve.pallas_kernels.common.dispatch import Kernels
from hybridserve.pallas_kernels.common.rows import NULL_SLOT, BlockTable, Rows, StateSlots, Windows

type Drafts = Int[Array, "R k"]


@dataclasses.dataclass(frozen=True)
class Tips:
    """The requests that have just been given a token, which no model has seen yet."""

    tokens: Int[Array, "R"]
    table: BlockTable
    """Its `contexts` are those tokens' positions."""
    slots: Int[Array, "R"]
    accepted: Int[Array, "R"]
    """How many tokens of the window in each slot stand. It is 0 after a prefill."""
    wanted: Int[Array, "R"]
    """How many drafts each can use. It has pages for as many positions, and may write no others."""
    most: int
    kernels: Kernels
    choose: Callable[[Float[Array, "R vocab"], Array, Drafts], Int[Array, "R"]]
    """From logits, a draft's index and the drafts before it: draws as the request's own sampler will."""

    def no_drafts(self) -> Drafts:
        return jnp.zeros((len(self.tokens), self.most), jnp.int32)

    def batch(
        self, tokens: Int[Array, "R W"], lengths: Int[Array, "R"], ahead: Array | int = 0
    ) -> ForwardBatch:
        """Decode rows that start `ahead` of each tip. They read its state, and write none."""
        count, window = tokens.shape
        everyone, null = jnp.int32(count), jnp.full(tokens.size, NULL_SLOT)
        table = dataclasses.replace(self.table, contexts=self.table.contexts + ahead)
        return ForwardBatch(
            tokens=tokens.reshape(-1),
            positions=(table.contexts[:, None] + jnp.arange(window)).reshape(-1),
            rows=Rows(
                everyone, everyone, window * jnp.arange(count), lengths, decode_only=True, window=window
            ),
            table=table,
            slots=StateSlots(self.slots, null[:count], null),
            kernels=self.kernels,
            accepted=self.accepted,
        )


class Drafter(nnx.Module):
    taps: tuple[int, ...] = ()
    """The target's layers whose inputs `follow` wants."""
    description: str

    @abc.abstractmethod
    def caches(self) -> list[dict[str, Cache]]:
        """An entry or a state may depend only on the tokens up to its own position, as the target's do."""

    @abc.abstractmethod
    def layers(self) -> list[Layer]:
        """The layers that it runs, which declare its ops and its scratch memory."""

    @abc.abstractmethod
    def follow(
        self, target: Decoder, pools: Pools, batch: ForwardBatch, hidden: Array, taps: list[Array]
    ) -> Pools:
        """Records the rows that the target has just computed."""

    @abc.abstractmethod
    def propose(self, target: Decoder, pools: Pools, tips: Tips) -> tuple[Drafts, Int[Array, "R"], Pools]:
        """Returns the drafts, how many of them each request has, and the pools."""

    def commit(self, pools: Pools, windows: Windows, kernels: Kernels) -> Pools:
        return pools
