"""Dense Qwen3.5 and Qwen3.6: Gated DeltaNet layers, with gated attention at intervals."""

import dataclasses
import math
from typing import Any

from hybridserve.models.config import ModelConfig, VisionConfig
from hybridserve.models.families import common
from hybridserve.models.parts import (
    AttentionConfig,
    DeltaConfig,
    ExpertsConfig,
    LayerConfig,
    MixerConfig,
    MlpConfig,
)
from hybridserve.models.rope import Rope
from hybridserve.models.settings import Settings

BODY_PREFIXES = ("model.language_model.", "model.")
UNUSED_TENSORS = r"(model\.visual|mtp)\..*"  # the vision tower and the draft head load apart


def read_config(settings: Settings) -> ModelConfig:
    return with_vision(with_mlp("qwen3_5", settings, MlpConfig(settings.size("intermediate_size"))), settings)


def with_vision(config: ModelConfig, settings: Settings) -> ModelConfig:
    """A size that `vision_config` leaves out is transformers' default."""
    if not settings.get("vision_config", None):
        return config
    section = settings.section("vision_config")
    section.require("hidden_act", "gelu_pytorch_tanh")
    section.require("in_channels", 3)
    section.require("deepstack_visual_indexes", [])
    hidden, heads = section.size("hidden_size", 1152), section.size("num_heads", 16)
    theta = section.section("rope_parameters").number("rope_theta", 10000.0)
    one_axis = Rope.from_parameters({"partial_rotary_factor": 0.5, "rope_theta": theta}, hidden // heads)
    vision = VisionConfig(
        name="model.visual.",
        depth=section.size("depth", 27),
        hidden_size=hidden,
        mlp_size=section.size("intermediate_size", 4304),
        heads=heads,
        rope=Rope(one_axis.frequencies * 2),
        patch_size=section.size("patch_size", 16),
        frames=section.size("temporal_patch_size", 2),
        merge_size=section.size("spatial_merge_size", 2),
        table_side=math.isqrt(section.size("num_position_embeddings", 2304)),
        output_size=config.hidden_size,
        placeholder=settings.size("image_token_id", 248056),
        text_axes=_interleaved_axes(settings),
    )
    return dataclasses.replace(config, vision=vision)


def _interleaved_axes(settings: Settings) -> tuple[int, ...]:
    """The axes take turns, each until its section is full. What is left over turns with time."""
    rope = gated_attention(settings).rope
    assert rope
    given = settings.section(settings.spelling("rope_scaling", "rope_parameters"))
    sections = given.numbers("mrope_section", (11, 11, 10))
    return tuple(pair % 3 * (pair // 3 < sections[pair % 3]) for pair in range(len(rope.frequencies)))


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
