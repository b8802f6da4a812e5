"""The model that an engine runs: the target, which answers, and a drafter if it speculates."""

import dataclasses

from flax import nnx
from jaxtyping import Array, Float, Int

from hybridserve.models.config import Formats, VisionConfig
from hybridserve.models.decoder import Decoder
from hybridserve.models.drafters.base import Drafter, Drafts, Tips
from hybridserve.models.interface import ForwardBatch, Layer
from hybridserve.models.layers.linear import linear_ops
from hybridserve.models.lora import LoraLayout, LoraLimits
from hybridserve.models.pools import (
    DRAFT_GROUP,
    KV_GROUP,
    Cache,
    CacheKind,
    Pools,
    StateLayout,
    lay_out_states,
)
from hybridserve.models.vision import Tower
from hybridserve.pallas_kernels.common.dispatch import Kernels, Use
from hybridserve.pallas_kernels.common.rows import Windows


class Model(nnx.Module):
    """A target and its drafter, if any."""

    def __init__(
        self,
        target: Decoder,
        drafter: Drafter | None = None,
        *,
        drafts: int = 0,
        sidecar: bool = False,
        vision: VisionConfig | None = None,
        lora: LoraLimits | None = None,
    ) -> None:
        """With `sidecar`, the drafter's pages form a group of their own. With `vision`, it takes images."""
        self.target, self.drafter, self.vision = target, drafter, vision
        self.lora = lora
        self.drafts, self.sidecar, self.layout = drafts, sidecar, target.embedding.layout
        named = [
            cache.group for layer in target.caches() for cache in layer.values() if cache.kind == "paged"
        ]
        # The first group exists even with no attention, since the prefix tree is evicted by the page.
        self.paged_groups = tuple(dict.fromkeys([KV_GROUP, *named, *[DRAFT_GROUP] * sidecar]))
        self.draft_group = self.paged_groups.index(DRAFT_GROUP if sidecar else KV_GROUP)
        """The index of the one group that holds all the drafter's pages."""

    def tower(self) -> Tower:
        """The vision tower, with shapes for weights. It is no submodule, so steps run before it is loaded."""
        assert self.vision
        dtype = self.target.embedding.dtype
        return Tower(self.vision, Formats(dtype, dtype, page_size=0, layout=self.layout))

    def lora_layout(self) -> LoraLayout | None:
        return LoraLayout(self.target, self.lora) if self.lora else None

    def layers(self) -> list[Layer]:
        return self.target.layers() + (self.drafter.layers() if self.drafter else [])

    def caches(self) -> list[dict[str, Cache]]:
        return self.target.caches() + (self.drafter.caches() if self.drafter else [])

    def has_cache(self, kind: CacheKind) -> bool:
        return any(cache.kind == kind for layer in self.caches() for cache in layer.values())

    def group_of(self, layer: int, cache: Cache) -> int:
        """The index in `paged_groups` of the group that holds a layer's pages."""
        return self.paged_groups.index(cache.group) if layer < len(self.target.blocks) else self.draft_group

    def state_layout(self) -> StateLayout:
        """States lie in the main group's pools of the largest pages."""
        caches = self.caches()
        homes = [
            (layer, name)
            for layer, declared in enumerate(caches)
            for name, cache in declared.items()
            if cache.kind == "paged"
            and cache.page == self.target.state_page
            and not self.group_of(layer, cache)
        ]
        return lay_out_states(caches, homes)

    def paged_specs(self) -> tuple[tuple[str, int], ...]:
        """Each paged group's name, and the largest lookahead that one of its layers declares."""
        lookaheads = [0] * len(self.paged_groups)
        for layer, caches in enumerate(self.caches()):
            for cache in caches.values():
                if cache.kind == "paged":
                    group = self.group_of(layer, cache)
                    lookaheads[group] = max(lookaheads[group], cache.lookahead)
        return tuple(zip(self.paged_groups, lookaheads, strict=True))

    def scratch(self, tokens: int, platform: str) -> int:
        """The largest of the layers' estimates, since they run in turn."""
        return max(layer.scratch(tokens, platform) for layer in self.layers())

    def ops(self) -> list[Use]:
        return [*(use for layer in self.layers() for use in layer.ops()), *linear_ops(self)]

    def __call__(
        self, pools: Pools, batch: ForwardBatch, draft_owners: Int[Array, "R"]
    ) -> tuple[Float[Array, "T hidden"], Pools]:
        """`draft_owners` are the rows of the block table that hold the drafter's pages."""
        grouped = dataclasses.replace(batch, paged_groups=self.paged_groups)
        hidden, taps, pools = self.target(pools, grouped, self.drafter.taps if self.drafter else ())
        if self.drafter:
            # A drafter sees no image, and only its own positions need agree with each other.
            table = dataclasses.replace(batch.table, owners=draft_owners)
            batch = dataclasses.replace(batch, table=table, rotary=None, images=None)
            pools = self.drafter.follow(self.target, self._for_drafter(pools), batch, hidden, taps)
        return hidden, pools.from_layer(0)

    def propose(self, pools: Pools, tips: Tips) -> tuple[Drafts, Int[Array, "R"], Pools]:
        assert self.drafter
        drafts, counts, pools = self.drafter.propose(self.target, self._for_drafter(pools), tips)
        return drafts, counts, pools.from_layer(0)

    def commit(self, pools: Pools, windows: Windows, kernels: Kernels) -> Pools:
        """Folds the accepted tokens of verify windows into their states, which can then be snapshots."""
        assert self.drafter
        pools = self.target.commit(pools, windows, kernels)
        return self.drafter.commit(self._for_drafter(pools), windows, kernels).from_layer(0)

    def _for_drafter(self, pools: Pools) -> Pools:
        return pools.from_layer(len(self.target.blocks))
