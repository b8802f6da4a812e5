"""Nemotron-H: each layer is just one of Mamba-2, attention with no positions, an MLP, and experts."""

from hybridserve.models.config import ModelConfig
from hybridserve.models.families import common
from hybridserve.models.parts import (
    ExpertsConfig,
    LayerConfig,
    MambaConfig,
    MlpConfig,
    MlpForm,
    MtpConfig,
    MtpNames,
)
from hybridserve.models.settings import Settings

BODY_PREFIXES = ("backbone.", "model.")
UNUSED_TENSORS = r"mtp\..*"

_FORM = MlpForm(gated=False, inputs=("up_proj",))
_NORMS = "norm", "norm"
_LETTERS = {"M": "M", "*": "*", "-": "-", "E": "E"}
_WORDS = {
    "mamba": "M",
    "linear_attention": "M",
    "attention": "*",
    "full_attention": "*",
    "mlp": "-",
    "moe": "E",
}


def read_config(settings: Settings) -> ModelConfig:
    settings.require("mamba_hidden_act", "silu")
    settings.require("mlp_hidden_act", "relu2")
    key = settings.spelling("layers_block_type", "layer_types", "hybrid_override_pattern")
    pattern = settings.by_layer(key, _LETTERS if key == "hybrid_override_pattern" else _WORDS)
    return ModelConfig(
        family="nemotron_h",
        layers=tuple(_layer(settings, letter) for letter in pattern),
        embedding_name="embeddings",
        final_norm_name="norm_f",
        mtp=_mtp(settings),
        **common.common_fields(settings, eps=1e-5),
    )


def _layer(settings: Settings, letter: str) -> LayerConfig:
    if letter == "M":
        return LayerConfig((_mamba(settings),), None, _NORMS)
    if letter == "*":
        return LayerConfig((common.attention(settings, rotated=None, name="mixer"),), None, _NORMS)
    return LayerConfig((), _mlp(settings, "mixer", sparse=letter == "E"), _NORMS)


def _mlp(settings: Settings, name: str, *, sparse: bool) -> MlpConfig | ExpertsConfig:
    if not sparse:
        return MlpConfig(
            settings.size("intermediate_size"), _FORM, settings.get("mlp_bias", False), name=name
        )
    settings.require("mlp_bias", False)
    return common.sigmoid_experts(
        settings,
        MlpConfig(settings.size("moe_shared_expert_intermediate_size"), _FORM, name=f"{name}.shared_experts"),
        form=_FORM,
        stacked=("experts.up_proj", "experts.down_proj"),
        latent_size=settings.optional_size("moe_latent_size"),
        name=name,
    )


def _mtp(settings: Settings) -> MtpConfig | None:
    """Each MTP layer is two entries of `mtp.layers`: attention, and then experts."""
    if not (depth := common.mtp_depth(settings)):
        return None
    key = settings.spelling("mtp_layers_block_type", "mtp_hybrid_override_pattern")
    kinds = settings.get(key, "*E")
    is_known = kinds in ("*E", ["attention", "moe"], ["full_attention", "moe"])
    refusal = f"config.json sets {key} to {kinds!r}, and only attention and then experts ('*E') is supported."
    names = MtpNames(
        unused=tuple(f"mtp.layers.{later}" for later in range(2, 2 * depth)),
        input_norms=("mtp.layers.0.enorm", "mtp.layers.0.hnorm"),
        mix=("mtp.layers.0.eh_proj",),
        layer="mtp.layers",
        norms=("0.norm", "1.norm"),
        final_norm="mtp.layers.1.final_layernorm",
    )
    attention = common.attention(settings, rotated=None, name="0.mixer")
    mlp = _mlp(settings, "1.mixer", sparse=is_known)
    return MtpConfig(depth, attention, mlp, names, refusal=None if is_known else refusal)


def _mamba(settings: Settings) -> MambaConfig:
    return MambaConfig(
        heads=settings.size("mamba_num_heads"),
        head_dim=settings.size("mamba_head_dim"),
        groups=settings.size(settings.spelling("mamba_n_groups", "n_groups")),
        state_dim=settings.size("ssm_state_size"),
        conv_width=settings.size(settings.spelling("mamba_d_conv", "conv_kernel"), 4),
        conv_bias=settings.get(settings.spelling("mamba_conv_bias", "use_conv_bias"), True),
        bias=settings.get("use_bias", False),
        step_limits=common.step_limits(settings),
        name="mixer",
    )
