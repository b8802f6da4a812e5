"""Grouped-query attention over paged keys and values."""

import dataclasses

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from hybridserve.models.config import Formats, ModelConfig
from hybridserve.models.interface import MIXER_COPIES, ForwardBatch, Layer, Mixed
from hybridserve.models.layers.basic import RMSNorm, SublayerInput
from hybridserve.models.layers.indexer import MeanIndexer, gathered_scratch
from hybridserve.models.layers.linear import Linear
from hybridserve.models.parts import AttentionConfig
from hybridserve.models.pools import Cache, LayerPools
from hybridserve.models.quantisation import FP8
from hybridserve.models.sharding import Axis, Extent
from hybridserve.models.weights import weight
from hybridserve.pallas_kernels import page_write, paged_attention
from hybridserve.pallas_kernels.common.dispatch import Kernels, Use
from hybridserve.pallas_kernels.common.qkv import QkNorms, Qkv, Queries
from hybridserve.pallas_kernels.common.rows import Windows
from hybridserve.pallas_kernels.common.shapes import AttentionShape
from hybridserve.pallas_kernels.common.xla_attention import EntryLayout


def kv_scales_of(module: str, model: ModelConfig, formats: Formats) -> nnx.Param | None:
    """The scales of a layer's cached keys and values, if the checkpoint has any and the cache is in FP8."""
    if not model.kv_scales or formats.kv_dtype != FP8:
        return None
    if model.kv_scales != "FP8":
        raise ValueError(
            f"The checkpoint's KV scales are for {model.kv_scales}, so kv_cache_dtype cannot be fp8."
        )
    return weight({f"{module}.k_scale": (1,), f"{module}.v_scale": (1,)}, "float32", dummy_mean=1.0)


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
        self.kv_scales = kv_scales_of(name, model, formats)
        self.shape = AttentionShape(
            *sizes,
            formats.dtype,
            formats.kv_dtype,
            formats.window,
            first,
            gated=config.gated,
            normed=config.qk_norm,
            rotated=2 * len(config.rope.frequencies) if config.rope else 0,
            scaled=self.kv_scales is not None,
        )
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
        qkv = self._project(x, batch.kernels)
        pages, queries = self._write(qkv, pools["kv"], batch)
        pools = pools.put("kv", pages)
        table = dataclasses.replace(batch.table, first=self.shape.first)
        if self.indexer:
            blocks, pools = self.indexer(x.normed, pools, batch)
            dim, size = self.shape.head_dim, self.indexer.config.block_size
            out = batch.attend_to_blocks(
                pools["kv"],
                queries.by_token(),
                blocks,
                batch.rows,
                table,
                block_size=size,
                entry=EntryLayout(dim, dim),
                scale=dim**-0.5,
            )
            out = qkv.gate(out)
        else:
            out = batch.kernels(paged_attention.OP, self.shape)(pages, queries, qkv, batch.rows, table)
        return Mixed(self.out(out.reshape(len(x), -1), batch.kernels, x.residual), pools)

    def record(self, x: SublayerInput, pools: LayerPools, batch: ForwardBatch) -> LayerPools:
        """Stores the tokens' keys and values, and computes no output."""
        return pools.put("kv", self._write(self._project(x, batch.kernels), pools["kv"], batch)[0])

    def commit(self, pools: LayerPools, windows: Windows, kernels: Kernels) -> LayerPools:
        """A rejected token's entry lies past its row's end, where nothing looks."""
        return self.indexer.open_block.commit(pools, windows) if self.indexer else pools

    def _project(self, x: SublayerInput, kernels: Kernels) -> Qkv:
        # XLA drops the split and the join, unless only some parts are quantised and so lie out of order.
        values = jnp.concatenate(self.qkv.parts(x, kernels), axis=-1)
        scales = None if self.kv_scales is None else self.kv_scales[...]
        return Qkv(values, self.shape.heads, self.shape.head_dim, self.shape.gated, scales)

    def _write(self, qkv: Qkv, pages: Array, batch: ForwardBatch) -> tuple[Array, Queries]:
        norms = rotation = None
        if self.config.qk_norm:
            norms = QkNorms(
                self.q_norm.scale[...], self.k_norm.scale[...], self.q_norm.eps, self.q_norm.offset
            )
        if self.config.rope:  # the same in every layer, so XLA computes it once per step
            rotation = self.config.rope.at(batch.positions if batch.rotary is None else batch.rotary)
        write = batch.kernels(page_write.OP, self.shape)
        pages, queries = write(pages, qkv, norms, rotation, batch.rows, batch.table)
        return pages, queries
