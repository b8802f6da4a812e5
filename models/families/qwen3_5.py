"""Dense Qwen3.5 and Qwen3.6: Gated DeltaNet layers, with gated attention at intervals."""

from typing import Any

from hybridserve.models.config import ModelConfig
from hybridserve.models.families import common
from hybridserve.models.parts import (
    AttentionConfig,
    DeltaConfig,
    ExpertsConfig,
    LayerConfig,
    MixerConfig,
    MlpConfig,
)
from hybridserve.models.settings import Settings

BODY_PREFIXES = ("model.language_model.", "model.")
UNUSED_TENSORS = r"(model\.visual|mtp)\..*"  # the vision tower and the draft head


def read_config(settings: Settings) -> ModelConfig:
    return with_mlp("qwen3_5", settings, MlpConfig(settings.size("intermediate_size")))


def with_mlp(family: str, settings: Settings, mlp: MlpConfig | ExpertsConfig, **fields: Any) -> ModelConfig:
    """`fields` are the recurrent layers'."""
    if settings.get("output_gate_type", "silu") != "swish":  # two names for one function
        settings.require("output_gate_type", "silu")
    attention = gated_attention(settings)
    kinds: dict[str, MixerConfig] = {
        "full_attention": attention,
        "linear_attention": delta_net(settings, **fields),
    }
    mixers = settings.by_layer("layer_types", kinds, common.at_intervals(settings))
    return ModelConfig(
        family=family,
        layers=tuple(LayerConfig((mixer,), mlp) for mixer in mixers),
        norm_offset=1.0,
        mtp=common.mtp_config(settings, attention, mlp),
        **common.common_fields(settings),
    )


def gated_attention(settings: Settings, **fields: Any) -> AttentionConfig:
    settings.require("attn_output_gate", True)
    settings.size("head_dim")  # here it is not the hidden size over the heads
    return common.attention(settings, rotated=0.25, gated=True, qk_norm=True, **fields)


def delta_net(settings: Settings, **fields: Any) -> DeltaConfig:
    return DeltaConfig(
        key_heads=settings.size("linear_num_key_heads"),
        value_heads=settings.size("linear_num_value_heads"),
        key_dim=settings.size("linear_key_head_dim"),
        value_dim=settings.size("linear_value_head_dim"),
        conv_width=settings.size("linear_conv_kernel_dim"),
        **fields,
    )
