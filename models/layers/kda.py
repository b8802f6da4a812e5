"""Kimi Delta Attention: the delta rule, with a decay for each key channel from a low-rank gate."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from hybridserve.models.config import Formats, ModelConfig
from hybridserve.models.interface import MIXER_COPIES, ForwardBatch, Mixed
from hybridserve.models.layers.basic import RMSNorm, SublayerInput
from hybridserve.models.layers.linear import Linear
from hybridserve.models.layers.recurrent import (
    VALUE_HEADS,
    Convolution,
    Projected,
    Recurrent,
    delta_parts,
)
from hybridserve.models.parts import KdaConfig
from hybridserve.models.pools import LayerPools
from hybridserve.models.sharding import Axis, Extent
from hybridserve.models.weights import weight
from hybridserve.pallas_kernels.common.columns import View
from hybridserve.pallas_kernels.common.dispatch import Kernels
from hybridserve.pallas_kernels.common.gates import GatedNorm, Gates

_DECAY_COPIES = 8
"""For the scratch estimate: each channel's decay is in float32, and so are its running sums."""


class Kda(Recurrent):
    def __init__(self, layer: str, config: KdaConfig, model: ModelConfig, formats: Formats) -> None:
        name, layout, rank, self.config = f"{layer}.{config.name}", formats.layout, config.head_dim, config
        channels = Axis(VALUE_HEADS, config.heads, config.head_dim)
        heads = channels.times(1)
        conv = Convolution({f"{name}.{part}_conv1d": (channels,) for part in "qkv"}, config.conv_width)
        widths: dict[str, Extent] = {"q": channels, "k": channels, "v": channels, "b": heads}
        self.project = Linear(
            model.hidden_size, {f"{name}.{part}_proj": n for part, n in widths.items()}, formats
        )
        self.narrow = Linear(model.hidden_size, {f"{name}.{part}_a_proj": rank for part in "fg"}, formats)
        (q, k, v, self.b), (self.f, self.z) = self.project.columns(), self.narrow.columns()
        # A window keeps the decay's input, which is far narrower than the decay.
        parts, gates = delta_parts(q, k, v, config.head_dim), (self.f, self.b)
        projected = Projected(self.project.outputs, parts, gates, gates_apart=True)
        super().__init__("kda", channels, channels, conv, projected, formats)
        self.decay = Linear(rank, {f"{name}.f_b_proj": channels}, formats)
        self.gate = Linear(rank, {f"{name}.g_b_proj": channels}, formats)
        stored, at = ((1, 1, heads, 1), 2) if config.padded_rates else ((heads,), 0)
        self.log_rate = weight({f"{name}.A_log": stored}, "float32", layout, order=(at,), dummy_mean=-2.0)
        self.step_bias = weight({f"{name}.dt_bias": (channels,)}, "float32", layout)
        self.norm = RMSNorm(f"{name}.o_norm", config.head_dim, model.norm_eps)
        self.out = Linear(channels, {f"{name}.o_proj": model.hidden_size}, formats)

    def scratch(self, tokens: int, platform: str) -> int:
        return tokens * (MIXER_COPIES * self.project.outputs + _DECAY_COPIES * self.decay.outputs)

    def __call__(self, x: SublayerInput, pools: LayerPools, batch: ForwardBatch) -> Mixed:
        projected, narrow = self.project(x, batch.kernels), self.narrow(x, batch.kernels)
        gate = View.whole(self.gate(self.z.of(narrow), batch.kernels))
        norm = GatedNorm(gate, self.norm.scale[...], self.norm.eps, "sigmoid")
        out, pools = self.scan(projected, [View(narrow, self.f), View(projected, self.b)], pools, batch, norm)
        return Mixed(self.out(out, batch.kernels, x.residual), pools)

    def gates(self, views: Sequence[View], kernels: Kernels) -> Gates:
        f, b = views[0].sliced(), views[1]
        wide = self.decay.partial(f.reshape(-1, f.shape[-1]), kernels) + self.step_bias[...]
        rate, bound = (
            jnp.repeat(jnp.exp(self.log_rate[...]), self.config.head_dim),
            self.config.least_log_decay,
        )
        g = -rate * jax.nn.softplus(wide) if bound is None else bound * jax.nn.sigmoid(rate * wide)
        return Gates(View.whole(g.reshape(*f.shape[:-1], -1)), b)
