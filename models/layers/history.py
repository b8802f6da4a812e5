"""Keeps a request's last few vectors as a recurrent state, so that snapshots and speculation cover them."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Shaped

from hybridserve.models.interface import ForwardBatch
from hybridserve.models.layers.window_inputs import WindowInputs
from hybridserve.models.pools import Cache, LayerPools
from hybridserve.pallas_kernels.common.rows import NULL_SLOT, Tokens, Windows, locate_tokens


class Recent(NamedTuple):
    """A step's vectors, and then those that came before each of its rows. A sequence starts after zeros."""

    vectors: Shaped[Array, "T+R*length width"]
    tokens: Tokens
    length: int

    def before(self, token: Int[Array, "*n"], lags: Sequence[int]) -> Shaped[Array, "*n lags width"]:
        """A lag of 0 is the token's own."""
        row, offset = self.tokens.row[token][..., None], self.tokens.offset[token][..., None] - np.array(lags)
        earlier = len(self.tokens.row) + (row + 1) * self.length + offset
        return self.vectors[jnp.where(offset >= 0, token[..., None] - np.array(lags), earlier)]


@dataclasses.dataclass(frozen=True)
class History:
    name: str
    length: int
    width: int
    dtype: str
    window: int

    def caches(self) -> dict[str, Cache]:
        caches = {
            self.name: Cache("state", self._kept.slot_shape, self.dtype, content=(self.length * self.width,))
        }
        if self.window > 1:
            caches[self._window_name] = Cache("state", self._unfolded.slot_shape, self.dtype)
        return caches

    def __call__(
        self, x: Shaped[Array, "T width"], pools: LayerPools, batch: ForwardBatch
    ) -> tuple[Recent, LayerPools]:
        rows, slots, lags = batch.rows, batch.slots, range(self.length)[::-1]
        waits = (jnp.arange(len(rows.starts)) < rows.num_decodes) & (self.window > 1)
        accepted = jnp.where(waits, 0 if batch.accepted is None else batch.accepted, 0)
        past = self._folded(pools, slots.read, accepted)
        pools, vectors = pools.after(jnp.concatenate([x, past.reshape(-1, self.width)]))
        x, past = vectors[: len(x)], vectors[len(x) :].reshape(past.shape)
        recent = Recent(vectors, locate_tokens(rows, len(x)), self.length)

        # A window's tokens stay out of the state until it is known how many stand.
        after = jnp.where(waits[:, None, None], past, recent.before(rows.starts + rows.lengths - 1, lags))
        pools = self._kept.store(pools, self.name, slots.write, after)
        if not rows.decode_only:
            wanted = slots.snapshot != NULL_SLOT
            (tokens,) = jnp.nonzero(wanted, size=len(x))

            def take_snapshot(index: Array, pools: LayerPools) -> LayerPools:
                token = tokens[index][None]
                return self._kept.store(pools, self.name, slots.snapshot[token], recent.before(token, lags))

            pools = jax.lax.fori_loop(0, wanted.sum(), take_snapshot, pools)
        if self.window == 1:
            return recent, pools
        return recent, self._unfolded.store(
            pools, self._window_name, batch.windows().write, batch.in_windows(x)
        )

    def commit(self, pools: LayerPools, windows: Windows) -> LayerPools:
        pools, past = pools.after(self._folded(pools, windows.read, windows.accepted))
        return self._kept.store(pools, self.name, windows.write, past)

    def _folded(self, pools: LayerPools, slots: Int[Array, "R"], accepted: Int[Array, "R"]) -> Array:
        kept = self._kept.load(pools, self.name, slots)
        if self.window == 1:
            return kept
        both = jnp.concatenate([kept, self._unfolded.load(pools, self._window_name, slots)], axis=1)
        return both[jnp.arange(len(slots))[:, None], accepted[:, None] + jnp.arange(self.length)]

    @property
    def _kept(self) -> WindowInputs:
        return WindowInputs(self.length, self.width)

    @property
    def _unfolded(self) -> WindowInputs:
        return WindowInputs(self.window, self.width)

    @property
    def _window_name(self) -> str:
        return f"{self.name}_window"
