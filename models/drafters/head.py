"""A one-layer head that drafts from the target's hidden vectors, as MTP and EAGLE-3 do.

Its entry for (hidden[t-1], token[t]) is stored at position t, so it depends on the prefix alone and a
cache hit loses nothing. It is rotated at t-1. Position 0 has no such entry, and is never attended to.
"""

import abc
import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from hybridserve.models.config import Formats, ModelConfig
from hybridserve.models.decoder import Decoder
from hybridserve.models.drafters.base import Drafter, Drafts, Tips
from hybridserve.models.interface import ForwardBatch, Layer
from hybridserve.models.layers.attention import Attention
from hybridserve.models.layers.experts import feed_forward
from hybridserve.models.layers.latent_attention import LatentAttention
from hybridserve.models.layers.residuals import Around, residual
from hybridserve.models.layers.window_inputs import WindowInputs
from hybridserve.models.parts import AttentionConfig, ExpertsConfig, LatentConfig, LayerConfig, MlpConfig
from hybridserve.models.pools import Cache, CacheKind, LayerPools, Pools
from hybridserve.pallas_kernels.common.dispatch import Kernels
from hybridserve.pallas_kernels.common.rows import NULL_SLOT, Windows, locate_tokens

type Vectors = Float[Array, "T streams*hidden"]
type _Chain = tuple[LayerPools, Vectors, Int[Array, "R"], Drafts]


class Head(Drafter):
    def __init__(
        self,
        layer: str,
        attention: AttentionConfig | LatentConfig,
        mlp: MlpConfig | ExpertsConfig,
        config: ModelConfig,
        target: ModelConfig,
        formats: Formats,
        *,
        inputs: int | None = None,
        before_mlp: str = LayerConfig.norms[1],
    ) -> None:
        """`config` gives the layer's sizes, norms and streams, and `inputs` its attention's input's width."""
        one_at_a_time = dataclasses.replace(formats, window=1)
        self.attention = (
            LatentAttention(layer, attention, config, one_at_a_time, first=1)
            if isinstance(attention, LatentConfig)
            else Attention(layer, attention, config, one_at_a_time, inputs=inputs, first=1)
        )
        self.around_mlp = residual(f"{layer}.{before_mlp}", f"{layer}.hc_ffn", config, formats)
        self.mlp = feed_forward(layer, mlp, config.hidden_size, formats)
        self.streams = config.streams.count if config.streams else 1
        self.unfolded = WindowInputs(formats.window, self.streams * config.hidden_size)
        self.in_snapshots = target.is_recurrent

    @abc.abstractmethod
    def features(self, hidden: Array, taps: list[Array], kernels: Kernels) -> Vectors:
        """What the head reads of the target at each token."""

    @abc.abstractmethod
    def combine(self, target: Decoder, previous: Vectors, batch: ForwardBatch) -> Around:
        """The attention's input, and what gives the layer's residual from its output."""

    @abc.abstractmethod
    def finish(
        self, target: Decoder, x: Vectors, kernels: Kernels
    ) -> tuple[Vectors, Float[Array, "T vocab"]]:
        """From the layer's output: what stands in for the target's features next, and the logits."""

    def caches(self) -> list[dict[str, Cache]]:
        """Its pages, the features of a prefix's last token, and those of the latest verify window.

        A model with no recurrent layers has no snapshots to carry the features. After a hit, the head then
        cannot make its first entry, so that entry must be cached too.
        """
        kind: CacheKind = "state" if self.in_snapshots else "request_slot"
        dtype, lookahead = self.attention.shape.dtype, int(not self.in_snapshots)
        caches = {n: dataclasses.replace(c, lookahead=lookahead) for n, c in self.attention.caches().items()}
        caches["last"] = Cache(kind, self._last.slot_shape, dtype, content=(self._last.width,))
        caches["window"] = Cache(kind, self.unfolded.slot_shape, dtype)
        return [caches]

    def layers(self) -> list[Layer]:
        return [self.attention, self.mlp]

    def follow(
        self, target: Decoder, pools: Pools, batch: ForwardBatch, hidden: Array, taps: list[Array]
    ) -> Pools:
        """Entries need no attention and no MLP, so those are never run on a prompt."""
        pool, rows, features = pools[0], batch.rows, self.features(hidden, taps, batch.kernels)
        tokens = locate_tokens(rows, len(features))
        before = self._last.load(pool, "last", batch.slots.read)[tokens.row, 0]
        previous = jnp.where((tokens.offset == 0)[:, None], before, jnp.roll(features, 1, axis=0))
        pool, (previous, features) = pool.after((previous, features))
        pool = self.attention.record(self.combine(target, previous, batch)[0], pool, _new_entries(batch))
        pool = self.unfolded.store(pool, "window", batch.windows().write, batch.in_windows(features))
        if not rows.decode_only:
            _, slots = batch.prefills()
            pool = self._last.store(pool, "last", slots.write, features[rows.starts + rows.lengths - 1])
            pool = self._last.store(pool, "last", slots.snapshot, features)
        return pools.put(0, pool)

    def propose(self, target: Decoder, pools: Pools, tips: Tips) -> tuple[Drafts, Int[Array, "R"], Pools]:
        """Entries past the first come from the head's own vectors, and `follow` rewrites them."""

        def extend(index: Array, carry: _Chain) -> _Chain:
            pool, previous, tokens, drafts = carry
            batch = _rotated(
                tips.batch(tokens[:, None], (index < tips.wanted).astype(jnp.int32), ahead=index)
            )
            inputs, write = self.combine(target, previous, batch)
            mixed, pool, _ = self.attention(inputs, pool, batch)
            inputs, write = self.around_mlp(write(mixed), batch.kernels)
            previous, logits = self.finish(target, write(self.mlp(inputs, batch)), batch.kernels)
            tokens = tips.choose(logits, index, drafts)
            return pool, previous, tokens, drafts.at[:, index].set(tokens)

        pool = pools[0]
        pool, latest = pool.after(self._latest(pool, tips.slots, tips.accepted))
        start = pool, latest, tips.tokens, tips.no_drafts()
        pool, _, _, drafts = jax.lax.fori_loop(0, tips.most, extend, start)
        return drafts, tips.wanted, pools.put(0, pool)

    def commit(self, pools: Pools, windows: Windows, kernels: Kernels) -> Pools:
        pool, latest = pools[0].after(self._latest(pools[0], windows.read, windows.accepted))
        return pools.put(0, self._last.store(pool, "last", windows.write, latest))

    @property
    def _last(self) -> WindowInputs:
        return dataclasses.replace(self.unfolded, window=1)

    def _latest(self, pool: LayerPools, slots: Int[Array, "R"], accepted: Int[Array, "R"]) -> Vectors:
        """The features of the last token that stands."""
        both = self._last.load(pool, "last", slots), self.unfolded.load(pool, "window", slots)
        return jnp.concatenate(both, axis=1)[jnp.arange(len(slots)), accepted]


def _rotated(batch: ForwardBatch) -> ForwardBatch:
    return dataclasses.replace(batch, positions=batch.positions - 1)


def _new_entries(batch: ForwardBatch) -> ForwardBatch:
    """Leaves out first entries that exist: a decode's from `propose`, or a hit's that has no snapshot."""
    rows, table = batch.rows, batch.table
    decodes = jnp.arange(len(rows.starts)) < rows.num_decodes
    exists = (rows.lengths > 0) & (decodes | ((batch.slots.read == NULL_SLOT) & (table.contexts > 0)))
    return dataclasses.replace(
        _rotated(batch),
        rows=dataclasses.replace(rows, starts=rows.starts + exists, lengths=rows.lengths - exists),
        table=dataclasses.replace(table, contexts=table.contexts + exists),
    )
