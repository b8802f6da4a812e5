"""Kimi Delta Attention: the delta rule, with a decay for each key channel from a low-rank gate."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from hybridserve.models.config import Formats, ModelConfig
from hybridserve.models.interface import MIXER_COPIES, ForwardBatch, Mixed
from hybridserve.models.layers.basic import RMSNorm, SublayerInput, sigmoid_gated
from hybridserve.models.layers.linear import Linear
from hybridserve.models.layers.recurrent import (
    VALUE_HEADS,
    Convolution,
    RecurrenceInputs,
    Recurrent,
    delta_probes,
)
from hybridserve.models.parts import KdaConfig
from hybridserve.models.pools import LayerPools
from hybridserve.models.sharding import Axis, Extent
from hybridserve.models.weights import weight
from hybridserve.pallas_kernels.common.dispatch import Kernels

_DECAY_COPIES = 8
"""For the scratch estimate: each channel's decay is in float32, and so are its running sums."""


class Kda(Recurrent):
    def __init__(self, layer: str, config: KdaConfig, model: ModelConfig, formats: Formats) -> None:
        name, layout, rank, self.config = f"{layer}.{config.name}", formats.layout, config.head_dim, config
        channels = Axis(VALUE_HEADS, config.heads, config.head_dim)
        heads = channels.times(1)
        conv = Convolution({f"{name}.{part}_conv1d": (channels,) for part in "qkv"}, config.conv_width)
        # A window keeps the decay's input, which is far narrower than the decay.
        super().__init__("kda", channels, channels, conv, rank + layout.held(heads), formats)
        widths: dict[str, Extent] = {"q": channels, "k": channels, "v": channels, "b": heads}
        self.project = Linear(
            model.hidden_size, {f"{name}.{part}_proj": n for part, n in widths.items()}, formats
        )
        self.narrow = Linear(model.hidden_size, {f"{name}.{part}_a_proj": rank for part in "fg"}, formats)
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
        (*qkv, b), (f, z) = (linear.parts(x, batch.kernels) for linear in (self.project, self.narrow))
        out, pools = self.scan(jnp.concatenate(qkv, axis=-1), jnp.concatenate([f, b], axis=-1), pools, batch)
        gated = sigmoid_gated(self.norm(out).reshape(len(x), -1), self.gate(z, batch.kernels))
        return Mixed(self.out(gated, batch.kernels, x.residual), pools)

    def step(self, convolved: Array, gates: Array, kernels: Kernels) -> RecurrenceInputs:
        q, k, v = delta_probes(convolved, self.shape)
        f, b = jnp.split(gates, [self.config.head_dim], axis=-1)
        f = (self.decay.partial(f.reshape(-1, f.shape[-1]), kernels) + self.step_bias[...]).reshape(k.shape)
        rate, bound = jnp.exp(self.log_rate[...])[:, None], self.config.least_log_decay
        g = -rate * jax.nn.softplus(f) if bound is None else bound * jax.nn.sigmoid(rate * f)
        return RecurrenceInputs(q, k, v, g, jax.nn.sigmoid(b.astype(jnp.float32)))
