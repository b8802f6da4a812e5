"""A stack of pre-norm blocks, each a token mixer and an MLP, between an embedding and a head."""

import dataclasses
from collections.abc import Iterable, Sequence

import jax
from flax import nnx
from jaxtyping import Array, Float, Int

from hybridserve.models.config import AttentionConfig, DeltaConfig, Formats, ModelConfig
from hybridserve.models.interface import Batch, Cache, LayerPools, Pools
from hybridserve.models.layers.attention import Attention
from hybridserve.models.layers.basic import RMSNorm
from hybridserve.models.layers.experts import feed_forward
from hybridserve.models.layers.gated_delta_net import GatedDeltaNet
from hybridserve.models.layers.linear import Embedding
from hybridserve.pallas_kernels.dispatch import Kernels, Use
from hybridserve.pallas_kernels.rows import Windows

_LAYER = "{body}layers.{layer}"


class Block(nnx.Module):
    def __init__(self, mixer: AttentionConfig | DeltaConfig, config: ModelConfig, formats: Formats) -> None:
        self.mixer_norm = model_norm(f"{_LAYER}.input_layernorm", config)
        self.mixer = (
            Attention(f"{_LAYER}.self_attn", mixer, config, formats)
            if isinstance(mixer, AttentionConfig)
            else GatedDeltaNet(f"{_LAYER}.linear_attn", mixer, config, formats)
        )
        self.mlp_norm = model_norm(f"{_LAYER}.post_attention_layernorm", config)
        self.mlp = feed_forward(f"{_LAYER}.mlp", config, formats)

    @jax.jit  # so that blocks of one kind are traced once
    def __call__(
        self, x: Float[Array, "T hidden"], pools: LayerPools, batch: Batch
    ) -> tuple[Float[Array, "T hidden"], LayerPools]:
        mixed, pools = self.mixer(self.mixer_norm(x), pools, batch)
        x += mixed
        return x + self.mlp(self.mlp_norm(x), batch), pools


class Decoder(nnx.Module):
    """Built with shapes in place of weights. `loading` fills them in."""

    def __init__(self, config: ModelConfig, formats: Formats) -> None:
        hidden, vocab = config.hidden_size, config.vocab_size
        self.embedding = Embedding("{body}embed_tokens", vocab, hidden, formats)
        self.blocks = nnx.List(
            [
                Block(mixer, config, dataclasses.replace(formats, layer=layer))
                for layer, mixer in enumerate(config.mixers)
            ]
        )
        self.norm = model_norm("{body}norm", config)
        self.head = None if config.tied_embeddings else Embedding("lm_head", vocab, hidden, formats)

    def caches(self) -> list[dict[str, Cache]]:
        """What each layer caches, in the structure of `Pools`."""
        return [block.mixer.caches() for block in self.blocks]

    def ops(self) -> Iterable[Use]:
        return (use for block in self.blocks for use in block.mixer.ops())

    def __call__(
        self, pools: Pools, batch: Batch, taps: Sequence[int] = ()
    ) -> tuple[Float[Array, "T hidden"], list[Array], Pools]:
        """Returns the final hidden vectors, the inputs of the layers named in `taps`, and the pools."""
        inputs, updated = [self.embed(batch.tokens)], []
        for block, layer_pools in zip(self.blocks, pools, strict=True):
            x, layer_pools = block(inputs[-1], layer_pools, batch)
            inputs.append(x)
            updated.append(layer_pools)
        return self.norm(inputs[-1]), [inputs[layer] for layer in taps], updated

    def commit(self, pools: Pools, windows: Windows, kernels: Kernels) -> Pools:
        return [
            block.mixer.commit(own, windows, kernels) for block, own in zip(self.blocks, pools, strict=True)
        ]

    def embed(self, tokens: Int[Array, "T"]) -> Float[Array, "T hidden"]:
        return self.embedding(tokens)

    def logits(self, hidden: Float[Array, "rows hidden"]) -> Float[Array, "rows vocab"]:
        return (self.embedding if self.head is None else self.head).logits(hidden)


def model_norm(name: str, config: ModelConfig) -> RMSNorm:
    return RMSNorm(name, config.hidden_size, config.norm_eps, config.norm_offset)
