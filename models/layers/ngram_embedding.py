"""Adds an embedding of each token's last few to the residual streams, through a gate and a convolution."""

import jax
import jax.numpy as jnp
from jax.experimental.compute_on import compute_on
from jaxtyping import Array, Float, Int

from hybridserve.models.config import Formats, ModelConfig
from hybridserve.models.interface import ForwardBatch, Layer, Mixed
from hybridserve.models.layers.basic import model_norm
from hybridserve.models.layers.history import History, Recent
from hybridserve.models.layers.linear import Linear
from hybridserve.models.layers.ngram_hash import hashed_rows
from hybridserve.models.parts import NgramConfig
from hybridserve.models.pools import Cache, LayerPools
from hybridserve.models.quantisation import FP8
from hybridserve.models.sharding import Axis
from hybridserve.models.weights import WeightSource, weight, weight_from
from hybridserve.pallas_kernels.common.dispatch import Kernels
from hybridserve.pallas_kernels.common.rows import Windows

_SCRATCH_COPIES = 8
"""Keys, gated values in float32, and the convolution's shifted inputs, each as wide as the streams."""


class NgramEmbedding(Layer):
    def __init__(self, layer: str, config: NgramConfig, model: ModelConfig, formats: Formats) -> None:
        self.config, self.layout = config, formats.layout
        name, layout = f"{layer}.{config.name}", formats.layout
        self.count = model.streams.count if model.streams else 1
        self.rows, width = Axis("n-gram rows", config.rows), self.count * model.hidden_size
        table = f"{name}.ple_embedding.ngram_embedding.weight"
        source = WeightSource(
            (((table, (self.rows, config.size // len(config.head_rows))),),), layout, on_host=True
        )
        self.table, self.dtype = (
            weight_from(source, FP8 if model.fp8_tables else formats.dtype),
            formats.dtype,
        )
        self.on_host = source.on_host
        self.table_scale = weight({f"{table}_scale": (1,)}, "float32") if model.fp8_tables else None
        multipliers = f"{name}.ple_embedding.layer_multipliers", (config.longest,)
        self.multipliers = weight_from(
            WeightSource(((multipliers,),), layout, in_words=True, dummy_mean=40503), "uint32"
        )
        self.project = Linear(
            config.size, {f"{name}.key_proj": width, f"{name}.value_proj": model.hidden_size}, formats
        )
        self.key_norm = model_norm(f"{name}.norm_key", model, self.count)
        self.query_norm = model_norm(f"{name}.norm_query", model, self.count)
        self.conv_norm = model_norm(f"{name}.norm_conv", model, self.count)
        self.taps = weight({f"{name}.conv1d.weight": (width, 1, config.conv_width)}, "float32", order=(2, 0))
        self.tokens = History("ngram_tokens", config.longest - 1, 1, "int32", formats.window)
        reach = (config.conv_width - 1) * config.longest
        self.inputs = History("ngram_conv", reach, width, formats.dtype, formats.window)

    def caches(self) -> dict[str, Cache]:
        return self.tokens.caches() | self.inputs.caches()

    def scratch(self, tokens: int, platform: str) -> int:
        return _SCRATCH_COPIES * tokens * self.project.outputs

    def __call__(self, x: Float[Array, "T streams*hidden"], pools: LayerPools, batch: ForwardBatch) -> Mixed:
        pools, x = pools.after(x)  # its states may lie in the pages that the layer before is reading
        # Tokens are kept plus 1, so that the zeros before a sequence stand for none.
        tokens, pools = self.tokens(batch.tokens[:, None] + 1, pools, batch)
        key, value = self.project.parts(self._embedded(self._ngrams(tokens)), batch.kernels)
        overlaps = self.key_norm(key).astype(jnp.float32) * self.query_norm(x)
        gated = jnp.concatenate(
            [_gate(overlap) * value for overlap in jnp.split(overlaps, self.count, axis=-1)], axis=-1
        )

        inputs, pools = self.inputs(self.conv_norm(gated).astype(x.dtype), pools, batch)
        lags, everyone = range(self.inputs.length, -1, -self.config.longest), jnp.arange(len(x))
        taps = zip(lags, self.taps[...], strict=True)
        convolved = sum((inputs.before(everyone, [lag])[:, 0] * tap for lag, tap in taps), jnp.zeros(()))
        return Mixed((gated + jax.nn.silu(convolved)).astype(x.dtype), pools)

    def commit(self, pools: LayerPools, windows: Windows, kernels: Kernels) -> LayerPools:
        return self.inputs.commit(self.tokens.commit(pools, windows), windows)

    def _ngrams(self, recent: Recent) -> Int[Array, "T longest"]:
        """From the latest token back. What lies before an end token, or before the start, reads as that."""
        end = self.config.end_token
        latest, *earlier = (
            recent.before(jnp.arange(len(recent.tokens.row)), range(self.config.longest))[..., 0].T - 1
        )
        tokens, cut = [latest], jnp.zeros(latest.shape, bool)
        for token in earlier:
            cut |= (token < 0) | (token == end)
            tokens.append(jnp.where(cut, end, token))
        return jnp.stack(tokens, axis=1)

    def _embedded(self, ngrams: Int[Array, "T longest"]) -> Float[Array, "T size"]:
        rows = hashed_rows(ngrams, self.multipliers[...], self.config.head_rows) - self.layout.first(
            self.rows
        )
        table = self.table.get_value()
        held = (rows >= 0) & (rows < table.shape[0])
        wanted = jnp.where(held, rows, 0).reshape(-1)
        found = (_rows_of(table, wanted) if self.on_host else table[wanted]).reshape(*rows.shape, -1)
        if self.table_scale is not None:
            found = (found.astype(jnp.float32) * self.table_scale[...]).astype(self.dtype)
        return self.layout.total(jnp.where(held[..., None], found, 0).reshape(len(rows), -1))


def _rows_of(table: Array, rows: Int[Array, "n"]) -> Array:
    """The host does the gathering, inside the step's program, so only these rows cross to the device."""

    def gather(table: Array, rows: Array) -> Array:
        return table.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)

    on_host = compute_on(gather, compute_type="device_host", out_memory_spaces=jax.memory.Space.Device)
    found: Array = on_host(table, jax.device_put(rows, jax.typeof(table).memory_space))
    return found


def _gate(overlaps: Float[Array, "T hidden"]) -> Float[Array, "T 1"]:
    score = overlaps.sum(axis=-1, keepdims=True) * overlaps.shape[-1] ** -0.5
    return jax.nn.sigmoid(jnp.sign(score) * jnp.sqrt(jnp.maximum(jnp.abs(score), 1e-6)))
