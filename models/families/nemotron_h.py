"""Nemotron-H: each layer is just one of Mamba-2, attention with no positions, an MLP, and experts."""

from hybridserve.models.config import ModelConfig
from hybridserve.models.families import common
from hybridserve.models.parts import LayerConfig, MambaConfig, MlpConfig, MlpForm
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
        **common.common_fields(settings, eps=1e-5),
    )


def _layer(settings: Settings, letter: str) -> LayerConfig:
    if letter == "M":
        return LayerConfig((_mamba(settings),), None, _NORMS)
    if letter == "*":
        return LayerConfig((common.attention(settings, rotated=None, name="mixer"),), None, _NORMS)
    if letter == "-":
        size, bias = settings.size("intermediate_size"), settings.get("mlp_bias", False)
        return LayerConfig((), MlpConfig(size, _FORM, bias, name="mixer"), _NORMS)
    settings.require("mlp_bias", False)
    experts = common.sigmoid_experts(
        settings,
        MlpConfig(settings.size("moe_shared_expert_intermediate_size"), _FORM, name="mixer.shared_experts"),
        form=_FORM,
        stacked=("experts.up_proj", "experts.down_proj"),
        latent_size=settings.optional_size("moe_latent_size"),
        name="mixer",
    )
    return LayerConfig((), experts, _NORMS)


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
