"""Prompt lookup: guesses that what followed a request's last tokens before will follow them again.

The tokens lie in pages like any other entry, so a cache hit brings them along.
"""

import jax.numpy as jnp
from jaxtyping import Array, Int

from hybridserve.models.decoder import Decoder
from hybridserve.models.drafters.base import Drafter, Drafts, Tips
from hybridserve.models.interface import ForwardBatch, Layer
from hybridserve.models.pools import Cache, Pools
from hybridserve.pallas_kernels.common.rows import locate_tokens

HORIZON = 32768
"""How many tokens back it looks. A loop as long as the context would make a GPU's launching thread wait."""


class Ngram(Drafter):
    def __init__(self, shortest: int, longest: int, page_size: int) -> None:
        self.shortest, self.longest, self.page_size = shortest, longest, page_size
        self.description = "prompt lookup"

    def caches(self) -> list[dict[str, Cache]]:
        return [{"tokens": Cache("paged", (self.page_size,), "int32", content=())}]

    def layers(self) -> list[Layer]:
        return []

    def follow(
        self, target: Decoder, pools: Pools, batch: ForwardBatch, hidden: Array, taps: list[Array]
    ) -> Pools:
        return pools.put(0, pools[0].put("tokens", self._record(pools[0]["tokens"], batch)))

    def propose(self, target: Decoder, pools: Pools, tips: Tips) -> tuple[Drafts, Int[Array, "R"], Pools]:
        pool = self._record(pools[0]["tokens"], tips.batch(tips.tokens[:, None], jnp.minimum(tips.wanted, 1)))
        table = tips.table
        count = min(table.pages.shape[1], HORIZON // self.page_size + 1)
        first_page = jnp.maximum(table.contexts // self.page_size + 1 - count, 0)[:, None]
        tokens = pool[table.pages[table.owners[:, None], first_page + jnp.arange(count)]].reshape(
            len(first_page), -1
        )
        drafts, found = self._continue(
            tokens, table.contexts[:, None] - first_page * self.page_size, tips.most
        )
        return drafts, jnp.where(found, tips.wanted, 0), pools.put(0, pools[0].put("tokens", pool))

    def _continue(
        self, tokens: Int[Array, "R N"], last: Int[Array, "R 1"], count: int
    ) -> tuple[Drafts, Array]:
        """What follows the latest of the longest earlier matches of the tokens that end at `last`."""
        end = jnp.arange(tokens.shape[1])
        matches, length = end < last, jnp.zeros_like(tokens)
        for back in range(self.longest):
            wanted = jnp.take_along_axis(tokens, last - back, axis=1, mode="clip")
            matches &= (end >= back) & (jnp.roll(tokens, back, axis=1) == wanted)
            length += matches
        best = jnp.argmax(length * len(end) + end, axis=1, keepdims=True)
        # A match close to the end runs out, and is then taken to repeat.
        following = best + 1 + jnp.arange(count) % jnp.maximum(last - best, 1)
        drafts = jnp.take_along_axis(tokens, following, axis=1, mode="clip")
        return drafts, length.max(axis=1) >= self.shortest

    def _record(self, pool: Array, batch: ForwardBatch) -> Array:
        tokens, table = locate_tokens(batch.rows, len(batch.tokens)), batch.table
        index, offset = jnp.divmod(batch.positions, self.page_size)
        page = jnp.where(tokens.live, table.pages[table.owners[tokens.row], index], len(pool))
        return pool.at[page, offset].set(batch.tokens, mode="drop")
