"""Gated DeltaNet: the delta rule, with one decay for each head."""

from collections.abc import Sequence

from hybridserve.models.config import Formats, ModelConfig
from hybridserve.models.interface import MIXER_COPIES, ForwardBatch, Mixed
from hybridserve.models.layers.basic import RMSNorm, SublayerInput
from hybridserve.models.layers.linear import Linear
from hybridserve.models.layers.recurrent import (
    KEY_HEADS,
    VALUE_HEADS,
    Convolution,
    Projected,
    Recurrent,
    delta_parts,
)
from hybridserve.models.parts import DeltaConfig
from hybridserve.models.pools import LayerPools
from hybridserve.models.sharding import Axis, Extent
from hybridserve.models.weights import weight
from hybridserve.pallas_kernels.common.columns import Columns, View
from hybridserve.pallas_kernels.common.dispatch import Kernels
from hybridserve.pallas_kernels.common.gates import GatedNorm, Gates


class GatedDeltaNet(Recurrent):
    def __init__(self, layer: str, config: DeltaConfig, model: ModelConfig, formats: Formats) -> None:
        name, layout, self.config = f"{layer}.{config.name}", formats.layout, config
        keys = Axis(KEY_HEADS, config.key_heads, config.key_dim)
        values = Axis(VALUE_HEADS, config.value_heads, config.value_dim)
        heads, channels = values.times(1), (keys, keys, values)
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
        q, k, v, self.z, self.b, self.a = self._columns([layout.size(axis) for axis in channels])
        projected = Projected(self.project.outputs, delta_parts(q, k, v, config.key_dim), (self.a, self.b))
        conv = Convolution({f"{name}.conv1d": channels}, config.conv_width)
        super().__init__("delta", keys, values, conv, projected, formats)
        self.log_rate = weight({f"{name}.A_log": (heads,)}, "float32", layout, dummy_mean=-2.0)
        self.step_bias = weight({f"{name}.dt_bias": (heads,)}, "float32", layout)
        self.norm = RMSNorm(f"{name}.norm", config.value_dim, model.norm_eps)
        self.out = Linear(values, {f"{name}.out_proj": model.hidden_size}, formats)

    def scratch(self, tokens: int, platform: str) -> int:
        return MIXER_COPIES * tokens * self.project.outputs

    def __call__(self, x: SublayerInput, pools: LayerPools, batch: ForwardBatch) -> Mixed:
        projected = self.project(x, batch.kernels)
        z, a, b = (View(projected, columns) for columns in (self.z, self.a, self.b))
        norm = GatedNorm(z, self.norm.scale[...], self.norm.eps, self.config.gate)
        out, pools = self.scan(projected, [a, b], pools, batch, norm)
        return Mixed(self.out(out, batch.kernels, x.residual), pools)

    def gates(self, views: Sequence[View], kernels: Kernels) -> Gates:
        a, b = views
        return Gates(a, b, self.log_rate[...], self.step_bias[...])

    def _columns(self, widths: list[int]) -> list[Columns]:
        """Of q, k, v, z, b and a in the projection. `widths` are those of q, k and v on one device."""
        config, each = self.config, self.config.value_heads // self.config.key_heads
        if not config.by_key_head:
            qkv, *others = self.project.columns()
            return [*qkv.split(widths), *others]
        qkvz, ba = self.project.columns()
        sizes = config.key_dim, config.key_dim, each * config.value_dim
        return [*qkvz.split([*sizes, sizes[-1]]), *ba.split([each, each])]
