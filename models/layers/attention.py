"""Grouped-query attention over paged keys and values."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from hybridserve.models.config import AttentionConfig, Formats, ModelConfig
from hybridserve.models.interface import Batch, Cache, LayerPools
from hybridserve.models.layers.basic import RMSNorm
from hybridserve.models.layers.linear import Linear
from hybridserve.models.sharding import Axis, Extent
from hybridserve.pallas_kernels import page_write, paged_attention
from hybridserve.pallas_kernels.dispatch import Kernels, Use
from hybridserve.pallas_kernels.rows import Windows
from hybridserve.pallas_kernels.shapes import AttentionShape


class Attention(nnx.Module):
    def __init__(
        self,
        name: str,
        config: AttentionConfig,
        model: ModelConfig,
        formats: Formats,
        *,
        inputs: int | None = None,
        first: int = 0,
    ) -> None:
        """`inputs` is the input's width, if not the model's. `first` is the first position attended to."""
        self.config = config
        queries = Axis("attention heads", config.heads, config.head_dim)
        keys = Axis("KV heads", config.kv_heads, config.head_dim)
        sizes = formats.layout.held(queries), formats.layout.held(keys), config.head_dim, formats.page_size
        self.shape = AttentionShape(*sizes, formats.dtype, formats.kv_dtype, formats.window, first)
        widths: dict[str, Extent] = {
            f"{name}.q_proj": queries.times(config.head_dim * (1 + config.gated)),
            f"{name}.k_proj": keys,
            f"{name}.v_proj": keys,
        }
        self.qkv = Linear(inputs or model.hidden_size, widths, formats, bias=config.bias)
        self.out = Linear(queries, {f"{name}.o_proj": model.hidden_size}, formats, bias=config.bias)
        if config.qk_norm:
            self.q_norm = RMSNorm(f"{name}.q_norm", config.head_dim, model.norm_eps, model.norm_offset)
            self.k_norm = RMSNorm(f"{name}.k_norm", config.head_dim, model.norm_eps, model.norm_offset)

    def caches(self) -> dict[str, Cache]:
        entry = Axis("KV heads", self.config.kv_heads), 2 * self.config.head_dim
        return {
            "kv": Cache("paged", self.shape.page, self.shape.kv_dtype, (0, "KV heads"), entry, tokens_at=1)
        }

    def ops(self) -> list[Use]:
        return [(page_write.OP, self.shape), (paged_attention.OP, self.shape)]

    def __call__(
        self, x: Float[Array, "T hidden"], pools: LayerPools, batch: Batch
    ) -> tuple[Float[Array, "T hidden"], LayerPools]:
        q, gate, pages = self._write(x, pools["kv"], batch)
        table = dataclasses.replace(batch.table, first=self.shape.first)
        out = batch.kernels(paged_attention.OP, self.shape)(pages, q, batch.rows, table)
        if self.config.gated:
            out = (out * jax.nn.sigmoid(gate.astype(jnp.float32))).astype(x.dtype)
        return self.out(out.reshape(len(x), -1), batch.kernels), {"kv": pages}

    def record(self, x: Float[Array, "T hidden"], pools: LayerPools, batch: Batch) -> LayerPools:
        """Stores the tokens' keys and values, and computes no output."""
        return {"kv": self._write(x, pools["kv"], batch)[-1]}

    def commit(self, pools: LayerPools, windows: Windows, kernels: Kernels) -> LayerPools:
        """A rejected token's entry lies past its row's end, where nothing looks."""
        return pools

    def _write(self, x: Float[Array, "T hidden"], pages: Array, batch: Batch) -> tuple[Array, Array, Array]:
        """Returns the queries, their gates and the pages."""
        config = self.config
        heads = self.shape.heads, self.shape.kv_heads, self.shape.kv_heads
        parts = self.qkv.parts(x, batch.kernels)
        q, k, v = (part.reshape(len(x), n, -1) for part, n in zip(parts, heads, strict=True))
        q, gate = q[..., : config.head_dim], q[..., config.head_dim :]
        if config.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = config.rope(q, batch.positions), config.rope(k, batch.positions)
        return q, gate, batch.kernels(page_write.OP, self.shape)(pages, k, v, batch.rows, batch.table)
