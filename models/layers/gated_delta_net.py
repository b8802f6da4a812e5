"""Gated DeltaNet: a short convolution, then the gated delta rule, each with a fixed state."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from hybridserve.models.config import DeltaConfig, Formats, ModelConfig
from hybridserve.models.interface import Batch, Cache, LayerPools
from hybridserve.models.layers.basic import RMSNorm, silu_gated
from hybridserve.models.layers.linear import Linear
from hybridserve.models.layers.window_inputs import WindowInputs
from hybridserve.models.sharding import Axis, Extent
from hybridserve.models.weights import weight
from hybridserve.pallas_kernels import (
    causal_conv,
    causal_conv_verify,
    gated_delta_decode,
    gated_delta_prefill,
    gated_delta_verify,
)
from hybridserve.pallas_kernels.dispatch import Kernels, Use
from hybridserve.pallas_kernels.rows import Windows
from hybridserve.pallas_kernels.shapes import ConvShape, DeltaShape


class GatedDeltaNet(nnx.Module):
    def __init__(self, name: str, config: DeltaConfig, model: ModelConfig, formats: Formats) -> None:
        layout = formats.layout
        keys = Axis("recurrent key heads", config.key_heads, config.key_dim)
        values = Axis("recurrent value heads", config.value_heads, config.value_dim)
        heads, channels = values.times(1), (keys, keys, values)
        sizes = layout.held(keys), layout.held(values), config.key_dim, config.value_dim
        self.shape = DeltaShape(*sizes, formats.dtype, formats.window, formats.state_dtype)
        self.conv_shape = ConvShape(layout.size(channels), config.conv_width, formats.dtype, formats.window)
        self.content = heads, config.value_dim, config.key_dim
        self.conv_content = config.conv_width - 1, channels
        inputs = layout.size((*channels, heads, heads))
        self.unfolded = WindowInputs(formats.window, inputs) if formats.window > 1 else None
        widths: dict[str, Extent] = {"qkv": channels, "z": values, "b": heads, "a": heads}
        self.project = Linear(
            model.hidden_size, {f"{name}.in_proj_{part}": n for part, n in widths.items()}, formats
        )
        self.taps = weight(
            {f"{name}.conv1d.weight": (channels, 1, config.conv_width)},
            "float32",
            layout,
            order=(2, 0),
            dummy_mean=1 / config.conv_width,
        )
        self.log_rate = weight({f"{name}.A_log": (heads,)}, "float32", layout, dummy_mean=-2.0)
        self.step_bias = weight({f"{name}.dt_bias": (heads,)}, "float32", layout)
        self.norm = RMSNorm(f"{name}.norm", config.value_dim, model.norm_eps)
        self.out = Linear(values, {f"{name}.out_proj": model.hidden_size}, formats)

    def caches(self) -> dict[str, Cache]:
        heads = "recurrent value heads"
        caches = {
            "conv": Cache(
                "state", self.conv_shape.state, self.conv_shape.dtype, (1, heads), self.conv_content
            ),
            "delta": Cache("state", self.shape.state, self.shape.state_dtype, (0, heads), self.content),
        }
        if self.unfolded:
            caches["window"] = Cache("state", self.unfolded.slot_shape, self.shape.dtype, (0, heads))
        return caches

    def ops(self) -> list[Use]:
        decoding: list[Use] = [(gated_delta_decode.OP, self.shape)]
        if self.unfolded:
            decoding = [(causal_conv_verify.OP, self.conv_shape), (gated_delta_verify.OP, self.shape)]
        return [(causal_conv.OP, self.conv_shape), *decoding, (gated_delta_prefill.OP, self.shape)]

    def __call__(
        self, x: Float[Array, "T hidden"], pools: LayerPools, batch: Batch
    ) -> tuple[Float[Array, "T hidden"], LayerPools]:
        qkv, z, b, a = self.project.parts(x, batch.kernels)
        mix = self._mix_with_windows if self.unfolded else self._mix
        out, pools = mix(qkv, b, a, pools, batch)
        return self.out(silu_gated(self.norm(out).reshape(len(x), -1), z), batch.kernels), pools

    def commit(self, pools: LayerPools, windows: Windows, kernels: Kernels) -> LayerPools:
        assert self.unfolded
        shape = len(windows.read), self.unfolded.window, self.unfolded.width
        return self._verify(jnp.zeros(shape, self.shape.dtype), pools, windows, kernels)[1]

    def _mix(
        self, qkv: Array, b: Array, a: Array, pools: LayerPools, batch: Batch
    ) -> tuple[Array, LayerPools]:
        places = batch.rows, batch.slots
        conv, qkv = batch.kernels(causal_conv.OP, self.conv_shape)(
            pools["conv"], qkv, self.taps[...], *places
        )
        inputs = self._delta_inputs(qkv, b, a)
        delta, out = batch.kernels(gated_delta_decode.OP, self.shape)(pools["delta"], *inputs, *places)
        if not batch.rows.decode_only:
            delta, prefilled = batch.kernels(gated_delta_prefill.OP, self.shape)(delta, *inputs, *places)
            out = _joined(out, prefilled, batch)
        return out, {"conv": conv, "delta": delta}

    def _mix_with_windows(
        self, qkv: Array, b: Array, a: Array, pools: LayerPools, batch: Batch
    ) -> tuple[Array, LayerPools]:
        fresh = jnp.concatenate([batch.in_windows(x) for x in (qkv, b, a)], axis=-1)
        out, pools = self._verify(fresh, pools, batch.windows(), batch.kernels)
        out = out.reshape(-1, *out.shape[2:])
        if batch.rows.decode_only:
            return out, pools
        places = batch.prefills()
        conv, qkv = batch.kernels(causal_conv.OP, self.conv_shape)(
            pools["conv"], qkv, self.taps[...], *places
        )
        inputs = self._delta_inputs(qkv, b, a)
        delta, prefilled = batch.kernels(gated_delta_prefill.OP, self.shape)(pools["delta"], *inputs, *places)
        return _joined(out, prefilled, batch), pools | {"conv": conv, "delta": delta}

    def _verify(
        self, fresh: Float[Array, "R W width"], pools: LayerPools, windows: Windows, kernels: Kernels
    ) -> tuple[Array, LayerPools]:
        assert self.unfolded
        both = jnp.concatenate([self.unfolded.load(pools["window"], windows.read), fresh], axis=1)
        # Writing from behind the barrier ends the read first. Side by side, they would copy the pool.
        both = jax.lax.optimization_barrier(both)
        window = self.unfolded.store(pools["window"], windows.write, both[:, self.unfolded.window :])
        channels = self.conv_shape.channels
        qkv, b, a = jnp.split(both, [channels, channels + self.shape.value_heads], axis=-1)
        conv, qkv = kernels(causal_conv_verify.OP, self.conv_shape)(
            pools["conv"], qkv, self.taps[...], windows
        )
        inputs = self._delta_inputs(qkv, b, a)
        delta, out = kernels(gated_delta_verify.OP, self.shape)(pools["delta"], *inputs, windows)
        return out, {"conv": conv, "delta": delta, "window": window}

    def _delta_inputs(self, qkv: Array, b: Array, a: Array) -> tuple[Array, ...]:
        shape, tokens = self.shape, qkv.shape[:-1]
        keys = shape.key_heads * shape.key_dim
        q, k, v = jnp.split(qkv, [keys, 2 * keys], axis=-1)
        q = _scaled_to(q.reshape(*tokens, shape.key_heads, -1), shape.key_dim**-0.5)
        k = _scaled_to(k.reshape(*tokens, shape.key_heads, -1), 1.0)
        g = -jnp.exp(self.log_rate[...]) * jax.nn.softplus(a.astype(jnp.float32) + self.step_bias[...])
        return q, k, v.reshape(*tokens, shape.value_heads, -1), g, jax.nn.sigmoid(b.astype(jnp.float32))


def _joined(decoded: Array, prefilled: Array, batch: Batch) -> Array:
    decoded = jnp.pad(decoded, ((0, len(prefilled) - len(decoded)), (0, 0), (0, 0)))
    is_decode = jnp.arange(len(prefilled)) < batch.rows.num_decodes * batch.rows.window
    return jnp.where(is_decode[:, None, None], decoded, prefilled)


def _scaled_to(x: Array, length: float) -> Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.sum(wide * wide, axis=-1, keepdims=True) + 1e-6) * length).astype(
        x.dtype
    )
