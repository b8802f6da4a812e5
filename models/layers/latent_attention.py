"""Multi-head latent attention, cached in its latent form.

No head's keys or values are ever made. Queries go into the latent space instead, and results come out of it.
"""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from hybridserve.models.config import Formats, ModelConfig
from hybridserve.models.interface import MIXER_COPIES, ForwardBatch, Layer, Mixed
from hybridserve.models.layers.attention import kv_scales_of
from hybridserve.models.layers.basic import RMSNorm, SublayerInput, added
from hybridserve.models.layers.indexer import GatedIndexer, gathered_scratch
from hybridserve.models.layers.linear import Linear, LowRank
from hybridserve.models.parts import LatentConfig
from hybridserve.models.pools import Cache, LayerPools
from hybridserve.models.sharding import Axis, Extent
from hybridserve.models.weights import weight
from hybridserve.pallas_kernels import latent_attention, page_write
from hybridserve.pallas_kernels.common.dispatch import Kernels, Use
from hybridserve.pallas_kernels.common.qkv import Qkv
from hybridserve.pallas_kernels.common.rows import Windows
from hybridserve.pallas_kernels.common.shapes import LatentShape
from hybridserve.pallas_kernels.common.xla_attention import EntryLayout
from hybridserve.pallas_kernels.common.xla_support import product


class LatentAttention(Layer):
    def __init__(
        self, layer: str, config: LatentConfig, model: ModelConfig, formats: Formats, *, first: int = 0
    ) -> None:
        """`first` is the first position attended to."""
        self.config = config
        name, hidden, rank = f"{layer}.{config.name}", model.hidden_size, config.query_rank
        heads = Axis("attention heads", config.heads)
        sizes = formats.layout.held(heads), config.latent_dim, config.extra_dim, formats.page_size
        self.shape = LatentShape(*sizes, formats.dtype, formats.kv_dtype, formats.window, first)
        self.kv_scales = kv_scales_of(name, model, formats)
        inputs: dict[str, Extent] = {f"{name}.kv_a_proj_with_mqa": config.latent_dim + config.extra_dim}
        if rank:
            inputs[f"{name}.q_a_proj"] = rank
            self.q_norm = RMSNorm(f"{name}.q_a_layernorm", rank, config.norm_eps)
        self.narrow = Linear(hidden, inputs, formats)
        self.latent_norm = RMSNorm(f"{name}.kv_a_layernorm", config.latent_dim, config.norm_eps)
        dim = config.key_dim + config.extra_dim
        queries: dict[str, Extent] = {f"{name}.{'q_b_proj' if rank else 'q_proj'}": heads.times(dim)}
        self.queries = Linear(rank or hidden, queries, formats, gains=(dim**-0.5,))
        both = heads.times(config.key_dim + config.value_dim)
        # Its halves are applied head by head, so a quantised one is widened as it loads.
        self.expand = weight(
            {f"{name}.kv_b_proj.weight": (both, config.latent_dim)}, formats.dtype, formats.layout
        )
        self.adaptable = config.latent_dim, ((f"{name}.kv_b_proj", both),)
        self.low_rank: LowRank | None = nnx.data(None)
        """Adapters' updates to `expand`, as in a `Linear`."""
        self.out = Linear(heads.times(config.value_dim), {f"{name}.o_proj": hidden}, formats)
        self.indexer = (
            GatedIndexer(f"{name}.indexer", config.indexer, rank or hidden, hidden, formats)
            if config.indexer and not config.reuses_blocks
            else None
        )

    def caches(self) -> dict[str, Cache]:
        """Every device of a rank holds all of the latent."""
        entry = 1, self.config.latent_dim + self.config.extra_dim
        pages = Cache("paged", self.shape.page, self.shape.kv_dtype, content=entry, tokens_at=1)
        return {"latent": pages} | (self.indexer.caches() if self.indexer else {})

    def ops(self) -> list[Use]:
        writing: list[Use] = [(page_write.OP, self.shape.as_written)]
        return writing if self.config.indexer else [*writing, (latent_attention.OP, self.shape)]

    def scratch(self, tokens: int, platform: str) -> int:
        per_token = MIXER_COPIES * self.shape.heads * self.shape.page[2] + self.queries.outputs
        held = tokens * per_token + gathered_scratch(self.config.indexer, self.shape.page)
        return max(held, self.indexer.scratch(tokens, platform) if self.indexer else 0)

    def __call__(self, x: SublayerInput, pools: LayerPools, batch: ForwardBatch) -> Mixed:
        config, heads = self.config, self.shape.heads
        entries, *narrowed = self.narrow.parts(x, batch.kernels)
        pools = pools.put("latent", self._write(entries, pools["latent"], batch))
        source = self.q_norm(narrowed[0]) if narrowed else x.normed
        queries = self._scaled(self.queries(source, batch.kernels), jnp.multiply)
        q, extra = jnp.split(queries.reshape(len(x), heads, -1), [config.key_dim], axis=-1)
        to_keys, to_values = jnp.split(
            self.expand[...].reshape(heads, -1, config.latent_dim), [config.key_dim], axis=1
        )
        update = self.low_rank and self.low_rank.back_by_head(q, slice(config.key_dim))
        q = added(update, product("thk,hkl->thl", q, to_keys)).astype(x.dtype)

        table = dataclasses.replace(batch.table, first=self.shape.first)
        blocks, pools = (
            self.indexer(x.normed, source, pools, batch) if self.indexer else (batch.blocks, pools)
        )
        pages = pools["latent"]
        if config.indexer:
            assert blocks is not None
            q, size = jnp.concatenate([q, extra], axis=-1), config.indexer.block_size
            entry = EntryLayout(0, config.latent_dim)
            out = batch.attend_to_blocks(
                pages, q, blocks, batch.rows, table, block_size=size, entry=entry, scale=1.0
            )
        else:
            out = batch.kernels(latent_attention.OP, self.shape)(pages, q, extra, batch.rows, table)
        to_values = self._scaled(to_values, jnp.multiply)  # on the result, it would take a launch of its own
        update = self.low_rank and self.low_rank.by_head(out, slice(config.key_dim, None))
        update = None if update is None else self._scaled(update, jnp.multiply)
        out = added(update, product("thl,hvl->thv", out, to_values)).astype(x.dtype)
        return Mixed(self.out(out.reshape(len(x), -1), batch.kernels, x.residual), pools, blocks)

    def record(self, x: SublayerInput, pools: LayerPools, batch: ForwardBatch) -> LayerPools:
        """Stores the tokens' latents, and computes no output."""
        return pools.put(
            "latent", self._write(self.narrow.parts(x, batch.kernels)[0], pools["latent"], batch)
        )

    def commit(self, pools: LayerPools, windows: Windows, kernels: Kernels) -> LayerPools:
        return self.indexer.open_block.commit(pools, windows) if self.indexer else pools

    def _scaled(self, x: Array, apply: Callable[[Array, Array], Array]) -> Array:
        """An entry is both key and value, so as in vLLM only the keys' scale counts."""
        return x if self.kv_scales is None else apply(x, self.kv_scales[...][0]).astype(x.dtype)

    def _write(self, entries: Float[Array, "T latent+extra"], pages: Array, batch: ForwardBatch) -> Array:
        latent, extra = jnp.split(entries, [self.config.latent_dim], axis=-1)
        padding = jnp.zeros((len(entries), self.shape.page[2] - entries.shape[1]), entries.dtype)
        padded = jnp.concatenate([self.latent_norm(latent), extra, padding], axis=-1)
        padded, shape = self._scaled(padded, jnp.divide), self.shape.as_written
        write = batch.kernels(page_write.OP, shape)
        written: Array = write(
            pages, Qkv(padded, shape.heads, shape.head_dim), None, None, batch.rows, batch.table
        )[0]
        return written
