"""Kimi Linear: KDA layers, with latent attention at intervals, and experts after the first layer."""

from hybridserve.models.config import ModelConfig
from hybridserve.models.families import common
from hybridserve.models.parts import LayerConfig, MixerConfig, MlpConfig, MlpForm
from hybridserve.models.settings import Settings

BODY_PREFIXES = ("model.",)
UNUSED_TENSORS = r".*\.rotary_emb\.inv_freq"

_LATENT_NORM_EPS = 1e-6
"""Transformers ignores rms_norm_eps there."""


def read_config(settings: Settings) -> ModelConfig:
    settings.require("moe_router_activation_func", "sigmoid")
    kinds: dict[str, MixerConfig] = {
        "full_attention": common.latent_attention(settings, _LATENT_NORM_EPS),
        "linear_attention": common.kda(settings, padded_rates=True),
    }
    mixers = settings.by_layer("layer_types", kinds, settings.get("layer_types", None) or _listed(settings))
    experts = common.sigmoid_experts(
        settings,
        MlpConfig(0, name="block_sparse_moe.shared_experts"),
        form=MlpForm(inputs=("w1", "w3"), output="w2"),
        name="block_sparse_moe",
    )
    mlps = common.dense_then_sparse(settings, MlpConfig(settings.size("intermediate_size")), experts, first=1)
    return ModelConfig(
        family="kimi_linear",
        layers=tuple(LayerConfig((mixer,), mlp) for mixer, mlp in zip(mixers, mlps, strict=True)),
        **common.common_fields(settings, eps=1e-5),
    )


def _listed(settings: Settings) -> list[str]:
    """These lists count from 1."""
    nested, numbers = settings.section("linear_attn_config"), range(1, 1 + settings.size("num_hidden_layers"))
    full = nested.get("full_attn_layers")
    if sorted(full + nested.get("kda_layers")) != list(numbers):
        raise ValueError(
            f"kda_layers and full_attn_layers in config.json must share out the layers 1 to {len(numbers)}."
        )
    return ["full_attention" if number in full else "linear_attention" for number in numbers]
