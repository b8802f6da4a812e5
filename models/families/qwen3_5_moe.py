"""Qwen3.5 with a mixture of experts for every MLP, the MTP head's too."""

from hybridserve.models.config import ModelConfig
from hybridserve.models.families import qwen3_5
from hybridserve.models.parts import ExpertsConfig, MlpConfig, RouterConfig
from hybridserve.models.settings import Settings

BODY_PREFIXES, UNUSED_TENSORS = qwen3_5.BODY_PREFIXES, qwen3_5.UNUSED_TENSORS


def read_config(settings: Settings) -> ModelConfig:
    settings.require("mlp_only_layers", [])
    config = qwen3_5.with_mlp("qwen3_5_moe", settings, experts(settings, renormalise=True))
    return qwen3_5.with_vision(config, settings)


def experts(settings: Settings, *, renormalise: bool) -> ExpertsConfig:
    return ExpertsConfig(
        count=settings.size("num_experts"),
        chosen=settings.size("num_experts_per_tok"),
        size=settings.size("moe_intermediate_size"),
        shared=MlpConfig(settings.size("shared_expert_intermediate_size"), name="mlp.shared_expert"),
        router=RouterConfig(renormalise=renormalise),
        shared_gate=True,
    )
