"""Granite 4: Mamba-2 and attention in series, each followed by a shared MLP and perhaps experts."""

import dataclasses

from hybridserve.models.config import ModelConfig
from hybridserve.models.families import common
from hybridserve.models.parts import ExpertsConfig, LayerConfig, MixerConfig, MlpConfig, MlpForm, RouterConfig
from hybridserve.models.settings import Settings

BODY_PREFIXES = ("model.",)
UNUSED_TENSORS = r".*\.rotary_emb\.inv_freq"

_FORM = MlpForm(inputs=("input_linear",), output="output_linear")


def read_config(settings: Settings) -> ModelConfig:
    gain = settings.number("residual_multiplier", 1.0)
    if rotated := settings.get("position_embedding_type", None) == "rope":
        common.require_whole_rope(settings)
    attention = common.attention(settings, rotated=1.0 if rotated else None)
    of_queries = settings.number("attention_multiplier", 1.0) * attention.head_dim**0.5
    attention = dataclasses.replace(attention, gains=(of_queries, 1.0, 1.0, gain))
    mamba = common.mamba(settings, output_gain=gain)
    kinds: dict[str, MixerConfig] = {"mamba": mamba, "attention": attention}
    kinds |= {"linear_attention": mamba, "full_attention": attention}
    mixers = settings.by_layer(settings.spelling("layer_types", "layers_block_type"), kinds)
    return ModelConfig(
        family="granitemoehybrid",
        layers=tuple(LayerConfig((mixer,), _mlp(settings, gain)) for mixer in mixers),
        embedding_gain=settings.number("embedding_multiplier", 1.0),
        logit_gain=1 / settings.number("logits_scaling", 1.0),
        **common.common_fields(settings),
    )


def _mlp(settings: Settings, gain: float) -> MlpConfig | ExpertsConfig:
    shared = MlpConfig(settings.size("shared_intermediate_size"), _FORM, gains=(1.0, gain), name="shared_mlp")
    if (count := settings.optional_size("num_local_experts")) is None:
        return shared
    return ExpertsConfig(
        count=count,
        chosen=settings.size("num_experts_per_tok"),
        size=settings.size("intermediate_size"),
        shared=shared,
        router=RouterConfig(gain=gain, name="router.layer"),
        stacked=("input_linear.weight", "output_linear.weight"),
        name="block_sparse_moe",
    )
