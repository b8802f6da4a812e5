"""All that an engine runs: the model that answers, and a drafter if it speculates."""

import dataclasses

from flax import nnx
from jaxtyping import Array, Float, Int

from hybridserve.models.config import Formats, VisionConfig
from hybridserve.models.decoder import Decoder
from hybridserve.models.drafters.base import Drafter, Drafts, Tips
from hybridserve.models.interface import Cache, ForwardBatch, Pools
from hybridserve.models.layers.linear import matmul_ops
from hybridserve.models.sharding import Layout
from hybridserve.models.vision import Tower
from hybridserve.pallas_kernels.common.dispatch import Kernels, Use
from hybridserve.pallas_kernels.common.rows import Windows


class Model(nnx.Module):
    """Its pools are the target's layers', and then the drafter's."""

    def __init__(
        self,
        target: Decoder,
        drafter: Drafter | None = None,
        *,
        drafts: int = 0,
        sidecar: bool = False,
        vision: VisionConfig | None = None,
    ) -> None:
        """With `sidecar`, the drafter's pages have a table of their own. With `vision`, it takes images."""
        self.target, self.drafter, self.vision = target, drafter, vision
        self.drafts, self.sidecar = drafts, sidecar

    @property
    def layout(self) -> Layout:
        return self.target.embedding.layout

    def tower(self) -> Tower:
        """With shapes for weights. It is no part of this module, so that steps run before it is loaded."""
        assert self.vision
        dtype = self.target.embedding.dtype
        return Tower(self.vision, Formats(dtype, dtype, page_size=0, layout=self.layout))

    def caches(self) -> list[dict[str, Cache]]:
        return self.target.caches() + (self.drafter.caches() if self.drafter else [])

    def has_cache(self, kind: str) -> bool:
        return any(cache.kind == kind for layer in self.caches() for cache in layer.values())

    @property
    def draft_group(self) -> int:
        return int(self.sidecar)

    def paged_group(self, layer: int) -> int:
        return 0 if layer < len(self.target.blocks) else self.draft_group

    def ops(self) -> list[Use]:
        return [*self.target.ops(), *(self.drafter.ops() if self.drafter else ()), *matmul_ops(self)]

    def __call__(
        self, pools: Pools, batch: ForwardBatch, draft_owners: Int[Array, "R"]
    ) -> tuple[Float[Array, "T hidden"], Pools]:
        """`draft_owners` are the drafter's rows of the page table."""
        own, drafters = self._split(pools)
        hidden, taps, own = self.target(own, batch, self.drafter.taps if self.drafter else ())
        if self.drafter:
            # A drafter sees no image, and only its own positions need agree with each other.
            table = dataclasses.replace(batch.table, owners=draft_owners)
            batch = dataclasses.replace(batch, table=table, rotary=None, images=None)
            drafters = self.drafter.follow(self.target, drafters, batch, hidden, taps)
        return hidden, own + drafters

    def propose(self, pools: Pools, tips: Tips) -> tuple[Drafts, Int[Array, "R"], Pools]:
        assert self.drafter
        own, drafters = self._split(pools)
        drafts, counts, drafters = self.drafter.propose(self.target, drafters, tips)
        return drafts, counts, own + drafters

    def commit(self, pools: Pools, windows: Windows, kernels: Kernels) -> Pools:
        assert self.drafter
        own, drafters = self._split(pools)
        return self.target.commit(own, windows, kernels) + self.drafter.commit(drafters, windows, kernels)

    def _split(self, pools: Pools) -> tuple[Pools, Pools]:
        return pools[: len(self.target.blocks)], pools[len(self.target.blocks) :]
