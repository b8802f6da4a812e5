"""Dense Qwen3.5 and Qwen3.6: Gated DeltaNet layers, with gated attention at intervals."""

from hybridserve.models.config import (
    AttentionConfig,
    DeltaConfig,
    ModelConfig,
    Settings,
    common_fields,
    mtp_config,
)

BODY_PREFIXES = ("model.language_model.", "model.")
UNUSED_TENSORS = r"(model\.visual|mtp)\..*"  # the vision tower and the draft head


def read_config(settings: Settings, mlp_key: str = "intermediate_size") -> ModelConfig:
    settings.require("attn_output_gate", True)
    if settings.get("output_gate_type", "silu") != "swish":  # two names for one function
        settings.require("output_gate_type", "silu")
    head_dim = settings.size("head_dim")
    attention = AttentionConfig(
        heads=settings.size("num_attention_heads"),
        kv_heads=settings.size("num_key_value_heads"),
        head_dim=head_dim,
        rope=settings.rope(head_dim, default_fraction=0.25),
        bias=settings.get("attention_bias", False),
        gated=True,
        qk_norm=True,
    )
    mixers: dict[str, AttentionConfig | DeltaConfig] = {
        "full_attention": attention,
        "linear_attention": DeltaConfig(
            key_heads=settings.size("linear_num_key_heads"),
            value_heads=settings.size("linear_num_value_heads"),
            key_dim=settings.size("linear_key_head_dim"),
            value_dim=settings.size("linear_value_head_dim"),
            conv_width=settings.size("linear_conv_kernel_dim"),
        ),
    }
    layers, interval = settings.size("num_hidden_layers"), settings.size("full_attention_interval", 4)
    regular = ["linear_attention" if (index + 1) % interval else "full_attention" for index in range(layers)]
    kinds = settings.get("layer_types", regular)
    if len(kinds) != layers or not set(kinds) <= set(mixers):
        raise ValueError(f"layer_types in config.json must list {layers} of {' and '.join(mixers)}.")
    return ModelConfig(
        family="qwen3_5",
        mixers=tuple(mixers[kind] for kind in kinds),
        norm_offset=1.0,
        mtp=mtp_config(settings, attention),
        **common_fields(settings, mlp_key),
    )
