"""A checkpoint's own multi-token-prediction head, which shares its embedding and its output head."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from hybridserve.models.config import Formats, ModelConfig
from hybridserve.models.decoder import Decoder
from hybridserve.models.drafters.head import Head, Vectors
from hybridserve.models.interface import Batch
from hybridserve.models.layers.basic import model_norm
from hybridserve.models.layers.linear import Linear
from hybridserve.models.loading import Naming
from hybridserve.pallas_kernels.dispatch import Kernels

_LAYER = "mtp.layers.0"


class Mtp(Head):
    def __init__(self, config: ModelConfig, formats: Formats) -> None:
        if config.mtp is None:
            raise ValueError(
                f"This {config.family} checkpoint has no MTP head (mtp_num_hidden_layers or "
                'num_nextn_predict_layers in a Qwen3.5 config.json); the method "ngram" needs none.'
            )
        if config.mtp.own_embedding:
            raise ValueError("config.json sets mtp_use_dedicated_embeddings, which is not supported.")
        hidden = config.hidden_size
        super().__init__(_LAYER, config.mtp.attention, config.mtp.mlp, config, config, formats, inputs=hidden)
        self.embedding_norm = model_norm("mtp.pre_fc_norm_embedding", config)
        self.hidden_norm = model_norm("mtp.pre_fc_norm_hidden", config)
        self.mix = Linear(2 * hidden, {"mtp.fc": hidden}, formats)
        self.attention_norm = model_norm(f"{_LAYER}.input_layernorm", config)
        self.norm = model_norm("mtp.norm", config)
        later_layers = "".join(rf"|mtp\.layers\.{layer}\..*" for layer in range(1, config.mtp.depth))
        self.description = (
            "the MTP head" if config.mtp.depth == 1 else f"the first of {config.mtp.depth} MTP layers"
        )
        self.naming = Naming(("",), unused=rf"(?!mtp\.).*{later_layers}")

    def features(self, hidden: Array, taps: list[Array], kernels: Kernels) -> Vectors:
        return hidden

    def combine(self, target: Decoder, previous: Vectors, batch: Batch) -> tuple[Vectors, Array]:
        both = self.embedding_norm(target.embed(batch.tokens)), self.hidden_norm(previous)
        x = self.mix(jnp.concatenate(both, axis=-1), batch.kernels)
        return x, self.attention_norm(x)

    def finish(self, target: Decoder, x: Vectors) -> tuple[Vectors, Float[Array, "T vocab"]]:
        x = self.norm(x)
        return x, target.logits(x)
