"""Mamba-2: a state that decays, takes in each token as it is, and is read by its group's C."""

from collections.abc import Sequence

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
    Projected,
    Recurrent,
)
from hybridserve.models.parts import MambaConfig
from hybridserve.models.pools import LayerPools
from hybridserve.models.sharding import Axis, Extent
from hybridserve.models.weights import weight
from hybridserve.pallas_kernels import gated_norm
from hybridserve.pallas_kernels.common.columns import View
from hybridserve.pallas_kernels.common.conv_inputs import ConvPart
from hybridserve.pallas_kernels.common.dispatch import Kernels, Use
from hybridserve.pallas_kernels.common.gates import Gates
from hybridserve.pallas_kernels.common.shapes import GatedNormShape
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
        parts = channels, channels, groups, groups, heads
        inputs: dict[str, Extent] = {f"{name}.in_proj": parts}
        self.project = Linear(model.hidden_size, inputs, formats, bias=config.bias, gains=config.input_gains)
        (whole,) = self.project.columns()
        self.z, *xbc, self.dt = whole.split([layout.size(part) for part in parts])
        projected = Projected(self.project.outputs, tuple(map(ConvPart, xbc)), (self.dt,))
        super().__init__("mamba2", groups, channels, conv, projected, formats)
        self.log_rate = weight({f"{name}.A_log": (heads,)}, "float32", layout, dummy_mean=-2.0)
        self.step_bias = weight({f"{name}.dt_bias": (heads,)}, "float32", layout)
        self.skip = weight({f"{name}.D": (heads,)}, "float32", layout, dummy_mean=1.0)
        if config.norm:
            self.scale = weight({f"{name}.norm.weight": (channels,)}, "float32", layout, dummy_mean=1.0)
        has_one_group = config.norm and layout.tensor == config.groups
        lone_norm = GatedNormShape(self.z, self.project.outputs, config.norm == "before gate", formats.dtype)
        self.lone_norm = lone_norm if has_one_group and formats.window == 1 else None
        """For a step of one token."""
        self.out = Linear(
            channels,
            {f"{name}.out_proj": model.hidden_size},
            formats,
            bias=config.bias,
            gains=(config.output_gain,),
        )

    def ops(self) -> list[Use]:
        return [*super().ops(), *([(gated_norm.OP, self.lone_norm)] if self.lone_norm else [])]

    def scratch(self, tokens: int, platform: str) -> int:
        return MIXER_COPIES * tokens * self.project.outputs

    def __call__(self, x: SublayerInput, pools: LayerPools, batch: ForwardBatch) -> Mixed:
        projected = self.project(x, batch.kernels)
        out, pools = self.scan(projected, [View(projected, self.dt)], pools, batch)
        return Mixed(
            self.out(self._gated(out, View(projected, self.z), batch.kernels), batch.kernels, x.residual),
            pools,
        )

    def gates(self, views: Sequence[View], kernels: Kernels) -> Gates:
        (dt,) = views
        return Gates(
            dt, None, self.log_rate[...], self.step_bias[...], self.skip[...], self.config.step_limits
        )

    def _gated(
        self, out: Float[Array, "T channels"], z: View, kernels: Kernels
    ) -> Float[Array, "T channels"]:
        if self.lone_norm and len(out) == 1:
            form = gated_norm.Form(self.eps, self.lone_norm.before_gate)
            return kernels(gated_norm.OP, self.lone_norm)(self.scale[...], out, z, form)
        wide, norm = out.astype(jnp.float32), self.config.norm
        wide = silu_gated(self._normed(wide) if norm == "before gate" else wide, z.sliced())
        return (self._normed(wide) if norm == "after gate" else wide).astype(out.dtype)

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
