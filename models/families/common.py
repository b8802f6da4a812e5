"""What several families spell alike."""

import dataclasses
import math
from typing import Any

from hybridserve.models.parts import (
    AttentionConfig,
    ExpertsConfig,
    KdaConfig,
    LatentConfig,
    MambaConfig,
    MlpConfig,
    MtpConfig,
    MtpNames,
    RouterConfig,
)
from hybridserve.models.settings import Settings


def common_fields(settings: Settings, eps: float = 1e-6) -> dict[str, Any]:
    """Of `ModelConfig`. `eps` is the family's default."""
    settings.require("hidden_act", "silu")
    settings.require("is_causal", True)
    settings.require("per_layer_config", {})
    ends = (end if isinstance(end, list) else [end] for end in settings.at_every_level("eos_token_id"))
    end_tokens = [token for some in ends for token in some]
    return {
        "vocab_size": settings.size("vocab_size"),
        "hidden_size": settings.size("hidden_size"),
        "norm_eps": settings.number(settings.spelling("rms_norm_eps", "layer_norm_epsilon"), eps),
        "tied_embeddings": any(settings.at_every_level("tie_word_embeddings")),
        "context_length": settings.size(settings.spelling("max_position_embeddings", "model_max_length")),
        "dtype": settings.get("dtype", settings.get("torch_dtype", "float32")),
        "end_tokens": tuple(token for at, token in enumerate(end_tokens) if token not in end_tokens[:at]),
    }


def attention(settings: Settings, rotated: float | None = 1.0, **fields: Any) -> AttentionConfig:
    """`rotated` is the share of a head that RoPE covers by default, and None if it has no positions."""
    heads = settings.size("num_attention_heads")
    head_dim = settings.size("head_dim", settings.size("hidden_size") // heads)
    return AttentionConfig(
        heads=heads,
        kv_heads=settings.size("num_key_value_heads", heads),
        head_dim=head_dim,
        rope=None if rotated is None else settings.rope(head_dim, default_fraction=rotated),
        bias=settings.get("attention_bias", False),
        **fields,
    )


def require_whole_rope(settings: Settings) -> None:
    """For the families in which transformers ignores this setting, and other engines may not."""
    for section in settings, settings.section(settings.spelling("rope_scaling", "rope_parameters")):
        section.require("partial_rotary_factor", 1.0)


def latent_attention(settings: Settings, norm_eps: float) -> LatentConfig:
    settings.require("attention_bias", False)
    settings.require("mla_use_nope", True)
    return LatentConfig(
        heads=settings.size("num_attention_heads"),
        latent_dim=settings.size("kv_lora_rank"),
        key_dim=settings.size("qk_nope_head_dim"),
        extra_dim=settings.optional_size("qk_rope_head_dim") or 0,
        value_dim=settings.size("v_head_dim"),
        query_rank=settings.optional_size("q_lora_rank"),
        norm_eps=norm_eps,
    )


def kda(settings: Settings, **fields: Any) -> KdaConfig:
    nested = settings.section("linear_attn_config")

    def size(nested_key: str, key: str) -> int:
        return nested.optional_size(nested_key) or settings.size(key)

    return KdaConfig(
        heads=size("num_heads", "linear_num_heads"),
        head_dim=size("head_dim", "linear_head_dim"),
        conv_width=size("short_conv_kernel_size", "linear_conv_kernel_dim"),
        **fields,
    )


def mamba(settings: Settings, width: int | None = None, **fields: Any) -> MambaConfig:
    """From the keys that start with `mamba_`."""
    heads = settings.size("mamba_n_heads")
    width = width or int(settings.number("mamba_expand", 2) * settings.size("hidden_size"))
    if width % heads or settings.get("mamba_d_head", "auto") not in ("auto", width // heads):
        raise ValueError(f"mamba_n_heads times mamba_d_head in config.json must be Mamba's width, {width}.")
    return MambaConfig(
        heads=heads,
        head_dim=width // heads,
        groups=settings.size("mamba_n_groups", 1),
        state_dim=settings.size("mamba_d_state"),
        conv_width=settings.size("mamba_d_conv", 4),
        conv_bias=settings.get("mamba_conv_bias", True),
        bias=settings.get("mamba_proj_bias", False),
        step_limits=step_limits(settings),
        **fields,
    )


def step_limits(settings: Settings) -> tuple[float, float]:
    least, most = settings.numbers(settings.spelling("time_step_limit", "mamba_dt_limit"), (0.0, math.inf))
    return least, most


def sigmoid_experts(settings: Settings, shared: MlpConfig, **fields: Any) -> ExpertsConfig:
    """Unless `shared` has a size, it is as wide as the shared experts together."""
    size, spelling = settings.size("moe_intermediate_size"), settings.spelling
    width = shared.size or size * settings.get(spelling("n_shared_experts", "num_shared_experts"), 1)
    return ExpertsConfig(
        count=settings.size(spelling("n_routed_experts", "num_experts", "num_local_experts")),
        chosen=settings.size(spelling("num_experts_per_tok", "num_experts_per_token")),
        size=size,
        shared=dataclasses.replace(shared, size=width) if width else None,
        router=RouterConfig(
            "sigmoid",
            renormalise=settings.get(spelling("norm_topk_prob", "moe_renormalize"), True),
            gain=settings.number("routed_scaling_factor"),
            groups=settings.size(spelling("n_group", "num_expert_group"), 1),
            chosen_groups=settings.size("topk_group", 1),
        ),
        **fields,
    )


def dense_then_sparse(
    settings: Settings, dense: MlpConfig, sparse: ExpertsConfig, first: int
) -> list[MlpConfig | ExpertsConfig]:
    """By default the `first` layers are dense."""
    first = int(settings.number("first_k_dense_replace", first))
    default = ["dense" if layer < first else "sparse" for layer in range(settings.size("num_hidden_layers"))]
    return settings.by_layer("mlp_layer_types", {"dense": dense, "sparse": sparse}, default)


def at_intervals(settings: Settings) -> list[str]:
    """The `layer_types` of a config that gives none."""
    layers, interval = settings.size("num_hidden_layers"), settings.size("full_attention_interval", 4)
    return ["linear_attention" if (index + 1) % interval else "full_attention" for index in range(layers)]


def mtp_config(
    settings: Settings, attention: AttentionConfig, mlp: MlpConfig | ExpertsConfig
) -> MtpConfig | None:
    """A head with the default names."""
    if not (depth := mtp_depth(settings)):
        return None
    names = MtpNames(unused=tuple(f"mtp.layers.{later}" for later in range(1, depth)))
    if settings.get(key := "mtp_use_dedicated_embeddings", False):
        return MtpConfig(
            depth, attention, mlp, names, refusal=f"config.json sets {key}, which is not supported."
        )
    return MtpConfig(depth, attention, mlp, names)


def mtp_depth(settings: Settings) -> int | None:
    return settings.optional_size("mtp_num_hidden_layers") or settings.optional_size(
        "num_nextn_predict_layers"
    )
