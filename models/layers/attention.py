"""Grouped-query attention over paged keys and values."""

import dataclasses

from jaxtyping import Array

from hybridserve.models.config import Formats, ModelConfig
from hybridserve.models.interface import MIXER_COPIES, ForwardBatch, Layer, Mixed
from hybridserve.models.layers.basic import RMSNorm, SublayerInput, sigmoid_gated
from hybridserve.models.layers.indexer import MeanIndexer, gathered_scratch
from hybridserve.models.layers.linear import Linear
from hybridserve.models.parts import AttentionConfig
from hybridserve.models.pools import Cache, LayerPools
from hybridserve.models.sharding import Axis, Extent
from hybridserve.pallas_kernels import page_write, paged_attention
from hybridserve.pallas_kernels.common.dispatch import Kernels, Use
from hybridserve.pallas_kernels.common.rows import Windows
from hybridserve.pallas_kernels.common.shapes import AttentionShape
from hybridserve.pallas_kernels.common.xla_attention import EntryLayout
from hybridserve.pallas_kernels.common.xla_sparse_attention import attend_to_blocks


class Attention(Layer):
    def __init__(
        self,
        layer: str,
        config: AttentionConfig,
        model: ModelConfig,
        formats: Formats,
        *,
        inputs: int | None = None,
        first: int = 0,
    ) -> None:
        """`inputs` is the input's width, if not the model's. `first` is the first position attended to."""
        name, self.config = f"{layer}.{config.name}", config
        queries = Axis("attention heads", config.heads, config.head_dim)
        keys = Axis("KV heads", config.kv_heads, config.head_dim)
        sizes = formats.layout.held(queries), formats.layout.held(keys), config.head_dim, formats.page_size
        self.shape = AttentionShape(*sizes, formats.dtype, formats.kv_dtype, formats.window, first)
        widths: dict[str, Extent] = {
            f"{name}.q_proj": queries.times(config.head_dim * (1 + config.gated)),
            f"{name}.k_proj": keys,
            f"{name}.v_proj": keys,
        }
        self.qkv = Linear(
            inputs or model.hidden_size, widths, formats, bias=config.bias, gains=config.gains[:3]
        )
        self.out = Linear(
            queries, {f"{name}.o_proj": model.hidden_size}, formats, bias=config.bias, gains=config.gains[3:]
        )
        if config.qk_norm:
            self.q_norm = RMSNorm(f"{name}.q_norm", config.head_dim, model.norm_eps, model.norm_offset)
            self.k_norm = RMSNorm(f"{name}.k_norm", config.head_dim, model.norm_eps, model.norm_offset)
        self.indexer = (
            MeanIndexer(f"{name}.indexer", config.indexer, config.rope, model, formats)
            if config.indexer and config.rope
            else None
        )

    def caches(self) -> dict[str, Cache]:
        entry = Axis("KV heads", self.config.kv_heads), 2 * self.config.head_dim
        pages = Cache("paged", self.shape.page, self.shape.kv_dtype, (0, "KV heads"), entry, tokens_at=1)
        return {"kv": pages} | (self.indexer.caches() if self.indexer else {})

    def ops(self) -> list[Use]:
        return [(op, self.shape) for op in ([page_write.OP] + [paged_attention.OP] * (not self.indexer))]

    def scratch(self, tokens: int, platform: str) -> int:
        held = MIXER_COPIES * tokens * self.qkv.outputs + gathered_scratch(
            self.config.indexer, self.shape.page
        )
        return max(held, self.indexer.scratch(tokens, platform) if self.indexer else 0)

    def __call__(self, x: SublayerInput, pools: LayerPools, batch: ForwardBatch) -> Mixed:
        q, gate, pages = self._write(x, pools["kv"], batch)
        pools = pools.put("kv", pages)
        table = dataclasses.replace(batch.table, first=self.shape.first)
        if self.indexer:
            blocks, pools = self.indexer(x.normed, pools, batch)
            dim, size = self.shape.head_dim, self.indexer.config.block_size
            out = attend_to_blocks(
                pools["kv"],
                q,
                blocks,
                batch.rows,
                table,
                block_size=size,
                entry=EntryLayout(dim, dim),
                scale=dim**-0.5,
            )
        else:
            out = batch.kernels(paged_attention.OP, self.shape)(pages, q, batch.rows, table)
        out = sigmoid_gated(out, gate) if self.config.gated else out
        return Mixed(self.out(out.reshape(len(x), -1), batch.kernels, x.residual), pools)

    def record(self, x: SublayerInput, pools: LayerPools, batch: ForwardBatch) -> LayerPools:
        """Stores the tokens' keys and values, and computes no output."""
        return pools.put("kv", self._write(x, pools["kv"], batch)[-1])

    def commit(self, pools: LayerPools, windows: Windows, kernels: Kernels) -> LayerPools:
        """A rejected token's entry lies past its row's end, where nothing looks."""
        return self.indexer.open_block.commit(pools, windows) if self.indexer else pools

    def _write(self, x: SublayerInput, pages: Array, batch: ForwardBatch) -> tuple[Array, Array, Array]:
        """Returns the queries, their gates and the pages."""
        config = self.config
        heads = self.shape.heads, self.shape.kv_heads, self.shape.kv_heads
        parts = self.qkv.parts(x, batch.kernels)
        q, k, v = (part.reshape(len(x), n, -1) for part, n in zip(parts, heads, strict=True))
        q, gate = q[..., : config.head_dim], q[..., config.head_dim :]
        if config.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        if config.rope:
            positions = batch.positions if batch.rotary is None else batch.rotary
            q, k = config.rope(q, positions), config.rope(k, positions)
        return q, gate, batch.kernels(page_write.OP, self.shape)(pages, k, v, batch.rows, batch.table)
