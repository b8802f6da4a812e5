"""Gated DeltaNet: a short convolution, then the gated delta rule, each with a fixed state."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from hybridserve.models.config import DeltaConfig, Formats, ModelConfig
from hybridserve.models.interface import Batch, Cache, LayerPools
from hybridserve.models.layers.basic import Linear, RMSNorm, silu_gated
from hybridserve.models.weights import weight
from hybridserve.pallas_kernels import causal_conv, gated_delta_decode, gated_delta_prefill
from hybridserve.pallas_kernels.dispatch import Use
from hybridserve.pallas_kernels.shapes import ConvShape, DeltaShape


class GatedDeltaNet(nnx.Module):
    def __init__(self, name: str, config: DeltaConfig, model: ModelConfig, formats: Formats) -> None:
        heads, values = config.value_heads, config.value_heads * config.value_dim
        channels = 2 * config.key_heads * config.key_dim + values
        self.shape = DeltaShape(config.key_heads, heads, config.key_dim, config.value_dim, formats.dtype)
        self.conv_shape = ConvShape(channels, config.conv_width, formats.dtype)
        widths = {"qkv": channels, "z": values, "b": heads, "a": heads}
        self.project = Linear(
            model.hidden_size, {f"{name}.in_proj_{part}": n for part, n in widths.items()}, formats.dtype
        )
        self.taps = weight(
            {f"{name}.conv1d.weight": (channels, 1, config.conv_width)},
            "float32",
            rearrange=_taps_first,
            dummy_mean=1 / config.conv_width,
        )
        self.log_rate = weight({f"{name}.A_log": (heads,)}, "float32", dummy_mean=-2.0)
        self.step_bias = weight({f"{name}.dt_bias": (heads,)}, "float32")
        self.norm = RMSNorm(f"{name}.norm", config.value_dim, model.norm_eps)
        self.out = Linear(values, {f"{name}.out_proj": model.hidden_size}, formats.dtype)

    def caches(self) -> dict[str, Cache]:
        return {
            "conv": Cache("state", self.conv_shape.state, self.conv_shape.dtype),
            "delta": Cache("state", self.shape.state, "float32"),
        }

    def ops(self) -> list[Use]:
        return [
            (causal_conv.OP, self.conv_shape),
            (gated_delta_decode.OP, self.shape),
            (gated_delta_prefill.OP, self.shape),
        ]

    def __call__(
        self, x: Float[Array, "T hidden"], pools: LayerPools, batch: Batch
    ) -> tuple[Float[Array, "T hidden"], LayerPools]:
        shape, num_tokens = self.shape, len(x)
        qkv, z, b, a = self.project.parts(x)
        convolve = batch.kernels(causal_conv.OP, self.conv_shape)
        conv, qkv = convolve(pools["conv"], qkv, self.taps[...], batch.rows, batch.slots)

        keys = shape.key_heads * shape.key_dim
        q, k, v = jnp.split(qkv, [keys, 2 * keys], axis=-1)
        q = _scaled_to(q.reshape(num_tokens, shape.key_heads, -1), shape.key_dim**-0.5)
        k = _scaled_to(k.reshape(num_tokens, shape.key_heads, -1), 1.0)
        v = v.reshape(num_tokens, shape.value_heads, -1)
        g = -jnp.exp(self.log_rate[...]) * jax.nn.softplus(a.astype(jnp.float32) + self.step_bias[...])
        beta = jax.nn.sigmoid(b.astype(jnp.float32))

        delta, out = self._delta_rule(pools["delta"], (q, k, v, g, beta), batch)
        out = silu_gated(self.norm(out).reshape(num_tokens, -1), z)
        return self.out(out), {"conv": conv, "delta": delta}

    def _delta_rule(self, pool: Array, inputs: tuple[Array, ...], batch: Batch) -> tuple[Array, Array]:
        rows = batch.rows
        pool, decoded = batch.kernels(gated_delta_decode.OP, self.shape)(pool, *inputs, rows, batch.slots)
        if rows.decode_only:
            return pool, decoded
        pool, out = batch.kernels(gated_delta_prefill.OP, self.shape)(pool, *inputs, rows, batch.slots)
        decoded = jnp.pad(decoded, ((0, len(out) - len(decoded)), (0, 0), (0, 0)))
        return pool, jnp.where((jnp.arange(len(out)) < rows.num_decodes)[:, None, None], decoded, out)


def _taps_first(stored: np.ndarray) -> np.ndarray:
    return stored[:, 0].T


def _scaled_to(x: Array, length: float) -> Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.sum(wide * wide, axis=-1, keepdims=True) + 1e-6) * length).astype(
        x.dtype
    )
