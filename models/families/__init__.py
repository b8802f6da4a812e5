"""The model families, by the `model_type` in their configs."""

import dataclasses
from types import ModuleType
from typing import Any

from hybridserve.models.config import ModelConfig, Settings
from hybridserve.models.families import llama, qwen3_5, qwen3_5_moe
from hybridserve.models.quantisation import Quantisation

FAMILIES: dict[str, ModuleType] = {
    "llama": llama,
    "qwen3_5": qwen3_5,
    "qwen3_5_text": qwen3_5,
    "qwen3_5_moe": qwen3_5_moe,
    "qwen3_5_moe_text": qwen3_5_moe,
}


def read_config(raw: dict[str, Any]) -> ModelConfig:
    settings = Settings(raw)
    if settings.model_type not in FAMILIES:
        raise ValueError(
            f"The model_type {settings.model_type!r} is not supported; choose among {', '.join(FAMILIES)}."
        )
    given = settings.get("quantization_config", None)
    quantisation = Quantisation.from_config(given) if given else None
    config: ModelConfig = FAMILIES[settings.model_type].read_config(settings)
    return dataclasses.replace(config, quantisation=quantisation)
