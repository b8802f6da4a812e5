"""The model families, by the `model_type` in their configs."""

import dataclasses
from types import ModuleType
from typing import Any

from hybridserve.models import quantisation
from hybridserve.models.config import ModelConfig
from hybridserve.models.families import (
    falcon_h1,
    glm5_next,
    granitemoehybrid,
    kimi_linear,
    llama,
    nemotron_h,
    qwen3_5,
    qwen3_5_moe,
    qwen3_next,
    qwen4_exp,
)
from hybridserve.models.parts import AttentionConfig
from hybridserve.models.quantisation.blocks import Blocks
from hybridserve.models.settings import Settings

FAMILIES: dict[str, ModuleType] = {
    "falcon_h1": falcon_h1,
    "glm5_next": glm5_next,
    "glm5_next_text": glm5_next,
    "granitemoehybrid": granitemoehybrid,
    "kimi_linear": kimi_linear,
    "llama": llama,
    "nemotron_h": nemotron_h,
    "qwen3_5": qwen3_5,
    "qwen3_5_text": qwen3_5,
    "qwen3_5_moe": qwen3_5_moe,
    "qwen3_5_moe_text": qwen3_5_moe,
    "qwen3_next": qwen3_next,
    "qwen4_exp": qwen4_exp,
    "qwen4_exp_text": qwen4_exp,
}


def read_config(raw: dict[str, Any]) -> ModelConfig:
    settings = Settings(raw)
    if settings.model_type not in FAMILIES:
        raise ValueError(
            f"The model_type {settings.model_type!r} is not supported; choose among {', '.join(FAMILIES)}."
        )
    given = settings.get("quantization_config", None)
    stored = quantisation.read(given)
    config: ModelConfig = FAMILIES[settings.model_type].read_config(settings)
    return dataclasses.replace(
        config,
        context_length=_longest_context(config),
        quantisation=stored,
        kv_scales=quantisation.kv_scale_type(given),
        # A guess, for when there are no tensors to tell.
        fp8_tables=isinstance(stored, Blocks) and bool(stored.scheme(["ple.ple_embedding.ngram_embedding"])),
    )


def _longest_context(config: ModelConfig) -> int:
    """YaRN lengthens the context, though `max_position_embeddings` may still give the original one."""
    mixers = (mixer for layer in config.layers for mixer in layer.mixers)
    ropes = (mixer.rope for mixer in mixers if isinstance(mixer, AttentionConfig) and mixer.rope)
    return max([config.context_length, *(rope.extended_length for rope in ropes)])
