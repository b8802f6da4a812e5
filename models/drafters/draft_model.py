"""A separate small model that reads the same tokens as the target, with caches of its own."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from hybridserve.models.config import Formats, ModelConfig
from hybridserve.models.decoder import Decoder
from hybridserve.models.drafters.base import Drafter, Drafts, Tips
from hybridserve.models.interface import ForwardBatch, Layer
from hybridserve.models.pools import Cache, Pools
from hybridserve.pallas_kernels.common.dispatch import Kernels
from hybridserve.pallas_kernels.common.rows import Windows


class DraftModel(Drafter):
    def __init__(self, config: ModelConfig, formats: Formats) -> None:
        self.model = Decoder(config, formats)
        self.description = f"a {config.family} model"

    def caches(self) -> list[dict[str, Cache]]:
        return self.model.caches()

    def layers(self) -> list[Layer]:
        return self.model.layers()

    def follow(
        self, target: Decoder, pools: Pools, batch: ForwardBatch, hidden: Array, taps: list[Array]
    ) -> Pools:
        return self.model(pools, batch)[-1]

    def propose(self, target: Decoder, pools: Pools, tips: Tips) -> tuple[Drafts, Int[Array, "R"], Pools]:
        """Each pass reads the window so far from the frozen state, so drafting needs no second state."""

        def extend(index: Array, carry: tuple[Drafts, Pools]) -> tuple[Drafts, Pools]:
            drafts, pools = carry
            tokens = jnp.concatenate([tips.tokens[:, None], drafts], axis=1)
            hidden, _, pools = self.model(
                pools, tips.batch(tokens, jnp.where(index < tips.wanted, index + 1, 0))
            )
            logits = self.model.logits(hidden.reshape(*tokens.shape, -1)[:, index], tips.kernels)
            return drafts.at[:, index].set(tips.choose(logits, index, drafts)), pools

        drafts, pools = jax.lax.fori_loop(0, tips.most, extend, (tips.no_drafts(), pools))
        return drafts, tips.wanted, pools

    def commit(self, pools: Pools, windows: Windows, kernels: Kernels) -> Pools:
        return self.model.commit(pools, windows, kernels)
