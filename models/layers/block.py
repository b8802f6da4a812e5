"""One layer of a model: token mixers and then an MLP, either of which may be missing."""

from dataclasses import replace

import jax
from flax import nnx

from hybridserve.models.config import Formats, ModelConfig
from hybridserve.models.interface import ForwardBatch, Layer, Mixed
from hybridserve.models.layers.attention import Attention
from hybridserve.models.layers.experts import feed_forward
from hybridserve.models.layers.gated_delta_net import GatedDeltaNet
from hybridserve.models.layers.kda import Kda
from hybridserve.models.layers.latent_attention import LatentAttention
from hybridserve.models.layers.mamba import Mamba2
from hybridserve.models.layers.ngram_embedding import NgramEmbedding
from hybridserve.models.layers.residuals import Streams, residual
from hybridserve.models.parts import (
    AttentionConfig,
    DeltaConfig,
    KdaConfig,
    LatentConfig,
    LayerConfig,
    MambaConfig,
    MixerConfig,
)
from hybridserve.models.pools import Cache, LayerPools
from hybridserve.pallas_kernels.common.dispatch import Kernels
from hybridserve.pallas_kernels.common.rows import Windows

type Mixer = Attention | LatentAttention | GatedDeltaNet | Kda | Mamba2

_LAYER = "{body}layers.{layer}"


class Block(nnx.Module):
    def __init__(self, config: LayerConfig, model: ModelConfig, formats: Formats) -> None:
        before_mixers, before_mlp = (f"{_LAYER}.{name}" for name in config.norms)
        self.ngrams = NgramEmbedding(_LAYER, config.ngrams, model, formats) if config.ngrams else None
        self.mixers = nnx.List([_mixer(mixer, model, formats) for mixer in config.mixers])
        self.around_mixers = (
            residual(before_mixers, f"{_LAYER}.hc_attn", model, formats) if config.mixers else None
        )
        self.mlp = feed_forward(_LAYER, config.mlp, model.hidden_size, formats) if config.mlp else None
        self.around_mlp = residual(before_mlp, f"{_LAYER}.hc_ffn", model, formats) if config.mlp else None
        self.reuses_blocks = any(
            isinstance(mixer, LatentConfig) and mixer.reuses_blocks for mixer in config.mixers
        )

    def caches(self) -> dict[str, Cache]:
        return {name: cache for part in self._cached for name, cache in part.caches().items()}

    def layers(self) -> list[Layer]:
        return [*self._cached, *([self.mlp] if self.mlp else [])]

    @jax.jit  # so that blocks of one kind are traced once
    def __call__(self, x: Streams, pools: LayerPools, batch: ForwardBatch) -> Mixed:
        blocks = None
        if self.ngrams:
            added, pools, _ = self.ngrams(x, pools, batch.for_layer(self.ngrams))
            x = x + added
        if self.around_mixers:
            inputs, write = self.around_mixers(x, batch.kernels)
            first, *others = self.mixers
            out, pools, blocks = first(inputs, pools, batch.for_layer(first))
            for mixer in others:
                pools, out = pools.after(out)  # one mixer's states may lie in the pages that the other reads
                out, pools, blocks = mixer(replace(inputs, residual=out), pools, batch.for_layer(mixer))
            x = write(out)
        if self.around_mlp and self.mlp:
            inputs, write = self.around_mlp(x, batch.kernels)
            x = write(self.mlp(inputs, batch))
        return Mixed(x, pools, blocks)

    def commit(self, pools: LayerPools, windows: Windows, kernels: Kernels) -> LayerPools:
        for part in self._cached:
            pools = part.commit(pools, windows, kernels)
        return pools

    @property
    def _cached(self) -> list[Mixer | NgramEmbedding]:
        return [*self.mixers, *([self.ngrams] if self.ngrams else [])]


def _mixer(config: MixerConfig, model: ModelConfig, formats: Formats) -> Mixer:
    match config:
        case AttentionConfig():
            return Attention(_LAYER, config, model, formats)
        case LatentConfig():
            return LatentAttention(_LAYER, config, model, formats)
        case DeltaConfig():
            return GatedDeltaNet(_LAYER, config, model, formats)
        case KdaConfig():
            return Kda(_LAYER, config, model, formats)
        case MambaConfig():
            return Mamba2(_LAYER, config, model, formats)
