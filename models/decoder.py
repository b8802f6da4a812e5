"""A stack of blocks between an embedding and a head."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from hybridserve.models.config import Formats, ModelConfig
from hybridserve.models.interface import ForwardBatch, Layer
from hybridserve.models.layers.block import Block
from hybridserve.models.layers.linear import Embedding, output_head
from hybridserve.models.layers.residuals import residual
from hybridserve.models.pools import Cache, Pools
from hybridserve.pallas_kernels.common.dispatch import Kernels
from hybridserve.pallas_kernels.common.rows import Windows


class Decoder(nnx.Module):
    """A language model. It is built with shapes in place of weights, which `loading` fills in."""

    def __init__(self, config: ModelConfig, formats: Formats) -> None:
        hidden, vocab = config.hidden_size, config.vocab_size
        self.page_size, self.state_page = formats.page_size, formats.state_page
        self.streams = config.streams.count if config.streams else 1
        self.embedding_gain, self.logit_gain = config.embedding_gain, config.logit_gain
        self.embedding = Embedding("{body}" + config.embedding_name, vocab, hidden, formats)
        self.blocks = nnx.List(
            [
                Block(layer, config, dataclasses.replace(formats, layer=index))
                for index, layer in enumerate(config.layers)
            ]
        )
        self.final = residual("{body}" + config.final_norm_name, None, config, formats)
        self.head = None if config.tied_embeddings else output_head("lm_head", vocab, hidden, formats)

    def caches(self) -> list[dict[str, Cache]]:
        """What each layer caches."""
        return [block.caches() for block in self.blocks]

    def layers(self) -> list[Layer]:
        """The mixers and MLPs of all its blocks."""
        return [layer for block in self.blocks for layer in block.layers()]

    def __call__(
        self, pools: Pools, batch: ForwardBatch, taps: Sequence[int] = (), *, remat: bool = False
    ) -> tuple[Float[Array, "T hidden"], list[Array], Pools]:
        """Returns the final hidden vectors, the inputs of the layers named in `taps`, and the pools.

        With `remat`, a backward pass keeps only each block's input, and computes the rest again.
        """
        run = jax.checkpoint(Block.__call__) if remat else Block.__call__
        x = self.embed(batch.tokens)
        if batch.images is not None:
            x = jnp.where(batch.images.where[:, None], batch.images.vectors, x)
        inputs, chosen = [jnp.tile(x, self.streams)], None
        for layer, block in enumerate(self.blocks):
            layer_batch = dataclasses.replace(batch, blocks=chosen) if block.reuses_blocks else batch
            x, layer_pools, blocks = run(block, inputs[-1], pools[layer], layer_batch)
            chosen = chosen if blocks is None else blocks
            inputs.append(x)
            pools = pools.put(layer, layer_pools)
        return self.final(inputs[-1], batch.kernels)[0].normed, [inputs[layer] for layer in taps], pools

    def commit(self, pools: Pools, windows: Windows, kernels: Kernels) -> Pools:
        for layer, block in enumerate(self.blocks):
            pools = pools.put(layer, block.commit(pools[layer], windows, kernels))
        return pools

    def embed(self, tokens: Int[Array, "T"]) -> Float[Array, "T hidden"]:
        x = self.embedding(tokens)
        return (x.astype(jnp.float32) * self.embedding_gain).astype(x.dtype)

    def logits(self, hidden: Float[Array, "rows hidden"], kernels: Kernels) -> Float[Array, "rows vocab"]:
        return (self.embedding if self.head is None else self.head).logits(hidden, kernels) * self.logit_gain
