"""An EAGLE-3 head: one Llama layer over three of the target's layers, often with a smaller vocabulary."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from hybridserve.models.checkpoint.loading import Naming
from hybridserve.models.config import Formats, ModelConfig
from hybridserve.models.decoder import Decoder
from hybridserve.models.drafters.eagle3_config import Eagle3Config
from hybridserve.models.drafters.head import Head, Vectors
from hybridserve.models.interface import ForwardBatch
from hybridserve.models.layers.basic import SublayerInput, model_norm
from hybridserve.models.layers.linear import Embedding, Linear
from hybridserve.models.layers.residuals import Around
from hybridserve.models.weights import weight
from hybridserve.pallas_kernels.common.dispatch import Kernels


class Eagle3(Head):
    def __init__(self, config: Eagle3Config, target: ModelConfig, formats: Formats) -> None:
        name, layer = config.layer_name, config.layer
        hidden, tokens = layer.hidden_size, config.draft_vocab_size
        super().__init__(name, config.attention, config.mlp, layer, target, formats, inputs=2 * hidden)
        self.taps, self.vocab_size = config.taps, target.vocab_size
        self.norm_before_residual = config.norm_before_residual
        self.mix = Linear(len(self.taps) * target.hidden_size, {"fc": hidden}, formats)
        self.embedding = (
            Embedding("embed_tokens", target.vocab_size, hidden, formats) if config.own_embedding else None
        )
        self.embedding_norm = model_norm(f"{name}.input_layernorm", layer)
        self.hidden_norm = model_norm(f"{name}.hidden_norm", layer)
        self.norm = model_norm("norm", layer)
        self.head = Embedding("lm_head", tokens, hidden, formats)
        self.token_offsets = weight({"d2t": (tokens,)}, "int32") if config.maps_tokens else None
        self.description = f"an EAGLE-3 head on the inputs of layers {self.taps}"
        self.naming = Naming(("",), unused=r"t2d|.*\.rotary_emb\.inv_freq")

    def features(self, hidden: Array, taps: list[Array], kernels: Kernels) -> Vectors:
        return self.mix(jnp.concatenate(taps, axis=-1), kernels)

    def combine(self, target: Decoder, previous: Vectors, batch: ForwardBatch) -> Around:
        embedded = (self.embedding or target.embedding)(batch.tokens)
        normed = self.hidden_norm(previous)
        inputs = jnp.concatenate([self.embedding_norm(embedded), normed], axis=-1)
        residual = normed if self.norm_before_residual else previous
        return SublayerInput(inputs, residual=residual), lambda out: out

    def finish(
        self, target: Decoder, x: Vectors, kernels: Kernels
    ) -> tuple[Vectors, Float[Array, "T vocab"]]:
        logits = self.head.logits(self.norm(x), kernels)
        if self.token_offsets is None:
            return x, logits
        tokens = jnp.arange(logits.shape[1]) + self.token_offsets[...]
        return x, jnp.full((len(x), self.vocab_size), -jnp.inf).at[:, tokens].set(logits, mode="drop")
