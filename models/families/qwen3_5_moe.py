"""Qwen3.5 with a mixture of experts for every MLP, the MTP head's too."""

import dataclasses

from hybridserve.models.config import ExpertsConfig, ModelConfig, Settings
from hybridserve.models.families import qwen3_5

BODY_PREFIXES, UNUSED_TENSORS = qwen3_5.BODY_PREFIXES, qwen3_5.UNUSED_TENSORS


def read_config(settings: Settings) -> ModelConfig:
    settings.require("mlp_only_layers", [])
    experts = ExpertsConfig(
        count=settings.size("num_experts"),
        chosen=settings.size("num_experts_per_tok"),
        size=settings.size("moe_intermediate_size"),
    )
    dense = qwen3_5.read_config(settings, mlp_key="shared_expert_intermediate_size")
    return dataclasses.replace(dense, family="qwen3_5_moe", experts=experts)
