"""A checkpoint's own multi-token-prediction head, which shares its embedding and its output head."""

import dataclasses

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from hybridserve.models.checkpoint.loading import Naming
from hybridserve.models.config import Formats, ModelConfig
from hybridserve.models.decoder import Decoder
from hybridserve.models.drafters.head import Head, Vectors
from hybridserve.models.interface import ForwardBatch
from hybridserve.models.layers.basic import model_norm
from hybridserve.models.layers.linear import Linear
from hybridserve.models.layers.residuals import Around, residual
from hybridserve.models.parts import tensors_in
from hybridserve.pallas_kernels.common.dispatch import Kernels


class Mtp(Head):
    def __init__(self, target: ModelConfig, formats: Formats) -> None:
        if (mtp := target.mtp) is None:
            raise ValueError(
                f"This {target.family} checkpoint has no MTP head that the engine knows of "
                '(mtp_num_hidden_layers or num_nextn_predict_layers); the method "ngram" needs none.'
            )
        if mtp.refusal:
            raise ValueError(f"The MTP head of this {target.family} checkpoint cannot run: {mtp.refusal}")
        names, config = mtp.names, dataclasses.replace(target, streams=mtp.streams)
        # Attending to everything spares an indexer's caches, and can change only which drafts are accepted.
        dense = dataclasses.replace(mtp.attention, indexer=None)
        super().__init__(names.layer, dense, mtp.mlp, config, target, formats, before_mlp=names.norms[1])
        self.taps = (len(target.layers),) if mtp.streams else ()
        self.embedding_norm = model_norm(names.input_norms[0], config)
        self.hidden_norm = model_norm(names.input_norms[1], config, groups=self.streams)
        hidden = config.hidden_size
        inputs = hidden if mtp.streams else 2 * hidden
        self.mix = nnx.List([Linear(inputs, {name: hidden}, formats) for name in names.mix])
        self.around_attention = residual(
            f"{names.layer}.{names.norms[0]}", f"{names.layer}.hc_attn", config, formats
        )
        self.final = residual(names.final_norm, None, config, formats)
        self.description = "the MTP head" if mtp.depth == 1 else f"the first of {mtp.depth} MTP layers"
        in_head, unused = (
            tensors_in(some, formats.bodies) for some in (names.modules, (*names.unused, mtp.indexer_name))
        )
        self.naming = Naming(formats.bodies, unused=f"(?!{in_head}).*|{unused}")

    def features(self, hidden: Array, taps: list[Array], kernels: Kernels) -> Vectors:
        return taps[0] if self.taps else hidden

    def combine(self, target: Decoder, previous: Vectors, batch: ForwardBatch) -> Around:
        embedded, previous = self.embedding_norm(target.embed(batch.tokens)), self.hidden_norm(previous)
        if self.taps:  # the streams share one projection, and each gets the embedding's
            each = self.mix[1](previous.reshape(-1, embedded.shape[1]), batch.kernels)
            x = each.reshape(previous.shape) + jnp.tile(self.mix[0](embedded, batch.kernels), self.streams)
        else:
            x = self.mix[0](jnp.concatenate([embedded, previous], axis=-1), batch.kernels)
        return self.around_attention(x, batch.kernels)

    def finish(
        self, target: Decoder, x: Vectors, kernels: Kernels
    ) -> tuple[Vectors, Float[Array, "T vocab"]]:
        hidden = self.final(x, kernels)[0].normed
        return self.features(hidden, [x], kernels), target.logits(hidden, kernels)
