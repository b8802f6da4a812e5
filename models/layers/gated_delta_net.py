"""Gated DeltaNet: the delta rule, with one decay for each head."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from hybridserve.models.config import Formats, ModelConfig
from hybridserve.models.interface import MIXER_COPIES, ForwardBatch, Mixed
from hybridserve.models.layers.basic import RMSNorm, SublayerInput, sigmoid_gated
from hybridserve.models.layers.linear import Linear
from hybridserve.models.layers.recurrent import (
    KEY_HEADS,
    VALUE_HEADS,
    Convolution,
    RecurrenceInputs,
    Recurrent,
    delta_probes,
)
from hybridserve.models.parts import DeltaConfig
from hybridserve.models.pools import LayerPools
from hybridserve.models.sharding import Axis, Extent
from hybridserve.models.weights import weight
from hybridserve.pallas_kernels.common.dispatch import Kernels
from hybridserve.pallas_kernels.common.xla_projection import silu_gated


class GatedDeltaNet(Recurrent):
    def __init__(self, layer: str, config: DeltaConfig, model: ModelConfig, formats: Formats) -> None:
        name, layout, self.config = f"{layer}.{config.name}", formats.layout, config
        keys = Axis(KEY_HEADS, config.key_heads, config.key_dim)
        values = Axis(VALUE_HEADS, config.value_heads, config.value_dim)
        heads, channels = values.times(1), (keys, keys, values)
        conv = Convolution({f"{name}.conv1d": channels}, config.conv_width)
        super().__init__("delta", keys, values, conv, (heads, heads), formats)
        widths: dict[str, Extent] = {"qkv": channels, "z": values, "b": heads, "a": heads}
        if config.by_key_head:
            group = Axis("fused recurrent key heads", config.key_heads)
            each = config.value_heads // config.key_heads
            widths = {
                "qkvz": group.times(2 * (config.key_dim + each * config.value_dim)),
                "ba": group.times(2 * each),
            }
        self.project = Linear(
            model.hidden_size, {f"{name}.in_proj_{part}": n for part, n in widths.items()}, formats
        )
        self.log_rate = weight({f"{name}.A_log": (heads,)}, "float32", layout, dummy_mean=-2.0)
        self.step_bias = weight({f"{name}.dt_bias": (heads,)}, "float32", layout)
        self.norm = RMSNorm(f"{name}.norm", config.value_dim, model.norm_eps)
        self.out = Linear(values, {f"{name}.out_proj": model.hidden_size}, formats)

    def scratch(self, tokens: int, platform: str) -> int:
        return MIXER_COPIES * tokens * self.project.outputs

    def __call__(self, x: SublayerInput, pools: LayerPools, batch: ForwardBatch) -> Mixed:
        parts = self.project.parts(x, batch.kernels)
        qkv, z, b, a = self._ungrouped(*parts) if self.config.by_key_head else parts
        out, pools = self.scan(qkv, jnp.concatenate([b, a], axis=-1), pools, batch)
        gated = silu_gated if self.config.gate == "silu" else sigmoid_gated
        return Mixed(self.out(gated(self.norm(out).reshape(len(x), -1), z), batch.kernels, x.residual), pools)

    def step(self, convolved: Array, gates: Array, kernels: Kernels) -> RecurrenceInputs:
        b, a = jnp.split(gates.astype(jnp.float32), 2, axis=-1)
        g = -jnp.exp(self.log_rate[...]) * jax.nn.softplus(a + self.step_bias[...])
        return RecurrenceInputs(*delta_probes(convolved, self.shape), g, jax.nn.sigmoid(b))

    def _ungrouped(self, qkvz: Array, ba: Array) -> list[Array]:
        tokens, groups, key = len(qkvz), self.shape.key_heads, self.shape.key_dim
        q, k, vz = jnp.split(qkvz.reshape(tokens, groups, -1), [key, 2 * key], axis=-1)
        halves = *jnp.split(vz, 2, axis=-1), *jnp.split(ba.reshape(tokens, groups, -1), 2, axis=-1)
        q, k, v, z, b, a = (x.reshape(tokens, -1) for x in (q, k, *halves))
        return [jnp.concatenate([q, k, v], axis=-1), z, b, a]
