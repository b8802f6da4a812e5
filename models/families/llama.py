"""Llama and its look-alikes, such as SmolLM2: attention alone."""

from hybridserve.models.config import ModelConfig
from hybridserve.models.families import common
from hybridserve.models.parts import LayerConfig, MlpConfig
from hybridserve.models.settings import Settings

BODY_PREFIXES = ("model.",)
UNUSED_TENSORS = r".*\.rotary_emb\.inv_freq"


def read_config(settings: Settings) -> ModelConfig:
    common.require_whole_rope(settings)
    return with_any_rope(settings)


def with_any_rope(settings: Settings) -> ModelConfig:
    mlp = MlpConfig(settings.size("intermediate_size"), bias=settings.get("mlp_bias", False))
    layers = (LayerConfig((common.attention(settings),), mlp),) * settings.size("num_hidden_layers")
    return ModelConfig(family="llama", layers=layers, **common.common_fields(settings))
