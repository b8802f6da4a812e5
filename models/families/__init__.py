"""The model families, by the `model_type` in their configs."""

from types import ModuleType
from typing import Any

from hybridserve.models.config import ModelConfig, Settings
from hybridserve.models.families import llama, qwen3_5

FAMILIES: dict[str, ModuleType] = {"llama": llama, "qwen3_5": qwen3_5, "qwen3_5_text": qwen3_5}


def read_config(raw: dict[str, Any]) -> ModelConfig:
    settings = Settings(raw)
    if settings.model_type not in FAMILIES:
        raise ValueError(
            f"The model_type {settings.model_type!r} is not supported; choose among {', '.join(FAMILIES)}."
        )
    if quantization := settings.get("quantization_config", None):
        raise ValueError(f"Quantised checkpoints ({quantization.get('quant_method')}) are not supported.")
    config: ModelConfig = FAMILIES[settings.model_type].read_config(settings)
    return config
