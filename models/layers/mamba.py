"""Mamba-2: a state that decays, takes in each token as it is, and is read by its group's C."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from hybridserve.models.config import Formats, ModelConfig
from hybridserve.models.interface import MIXER_COPIES, ForwardBatch, Mixed
from hybridserve.models.layers.basic import SublayerInput
from hybridserve.models.layers.linear import Linear
from hybridserve.models.layers.recurrent import (
    KEY_HEADS,
    VALUE_HEADS,
    Convolution,
    RecurrenceInputs,
    Recurrent,
)
from hybridserve.models.parts import MambaConfig
from hybridserve.models.pools import LayerPools
from hybridserve.models.sharding import Axis, Extent
from hybridserve.models.weights import weight
from hybridserve.pallas_kernels.common.dispatch import Kernels
from hybridserve.pallas_kernels.common.xla_projection import silu_gated


class Mamba2(Recurrent):
    def __init__(self, layer: str, config: MambaConfig, model: ModelConfig, formats: Formats) -> None:
        name, layout = f"{layer}.{config.name}", formats.layout
        self.config, self.layout, self.eps = config, layout, model.norm_eps
        groups = Axis(KEY_HEADS, config.groups, config.state_dim)
        channels = Axis(VALUE_HEADS, config.heads, config.head_dim)
        heads = self.heads = channels.times(1)
        conv = Convolution(
            {f"{name}.conv1d": (channels, groups, groups)}, config.conv_width, config.conv_bias
        )
        super().__init__("mamba2", groups, channels, conv, heads, formats)
        inputs: dict[str, Extent] = {f"{name}.in_proj": (channels, channels, groups, groups, heads)}
        self.project = Linear(model.hidden_size, inputs, formats, bias=config.bias, gains=config.input_gains)
        self.log_rate = weight({f"{name}.A_log": (heads,)}, "float32", layout, dummy_mean=-2.0)
        self.step_bias = weight({f"{name}.dt_bias": (heads,)}, "float32", layout)
        self.skip = weight({f"{name}.D": (heads,)}, "float32", layout, dummy_mean=1.0)
        if config.norm:
            self.scale = weight({f"{name}.norm.weight": (channels,)}, "float32", layout, dummy_mean=1.0)
        self.out = Linear(
            channels,
            {f"{name}.out_proj": model.hidden_size},
            formats,
            bias=config.bias,
            gains=(config.output_gain,),
        )

    def scratch(self, tokens: int, platform: str) -> int:
        return MIXER_COPIES * tokens * self.project.outputs

    def __call__(self, x: SublayerInput, pools: LayerPools, batch: ForwardBatch) -> Mixed:
        splits = [self._width, self._width + self.conv_shape.channels]
        z, xbc, dt = jnp.split(self.project(x, batch.kernels), splits, axis=-1)
        out, pools = self.scan(xbc, dt, pools, batch)
        out = out.reshape(len(x), -1).astype(jnp.float32)
        out = silu_gated(self._normed(out) if self.config.norm == "before gate" else out, z)
        out = self._normed(out) if self.config.norm == "after gate" else out
        return Mixed(self.out(out.astype(x.dtype), batch.kernels, x.residual), pools)

    def step(self, convolved: Array, gates: Array, kernels: Kernels) -> RecurrenceInputs:
        tokens, shape = convolved.shape[:-1], self.shape
        b, c = (
            x.reshape(*tokens, shape.key_heads, -1)
            for x in jnp.split(convolved[..., self._width :], 2, axis=-1)
        )
        dt = jnp.clip(
            jax.nn.softplus(gates.astype(jnp.float32) + self.step_bias[...]), *self.config.step_limits
        )
        written = (self._by_head(convolved) * dt[..., None]).astype(convolved.dtype)
        return RecurrenceInputs(c, b, written, -jnp.exp(self.log_rate[...]) * dt, None)

    def with_skip(self, out: Array, convolved: Array) -> Array:
        return (out + self._by_head(convolved) * self.skip[...][:, None]).astype(out.dtype)

    @property
    def _width(self) -> int:
        return self.shape.value_heads * self.shape.value_dim

    def _by_head(self, convolved: Array) -> Array:
        return convolved[..., : self._width].reshape(*convolved.shape[:-1], self.shape.value_heads, -1)

    def _normed(self, x: Float[Array, "T channels"]) -> Float[Array, "T channels"]:
        """By group, even where several devices share one."""
        config, grouped = self.config, x.reshape(len(x), self.shape.key_heads, -1)
        squares = jnp.sum(grouped * grouped, axis=-1, keepdims=True)
        if self.layout.tensor > config.groups:
            local_group = self.layout.first(self.heads) * config.groups // config.heads
            is_local = jnp.arange(config.groups)[:, None] == local_group
            squares = jnp.where(is_local, self.layout.total(jnp.where(is_local, squares, 0)), 0).sum(
                axis=1, keepdims=True
            )
        mean = squares * (config.groups / (config.heads * config.head_dim))
        return (grouped * jax.lax.rsqrt(mean + self.eps)).reshape(x.shape) * self.scale[...]
