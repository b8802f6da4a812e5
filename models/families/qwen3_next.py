"""Qwen3-Next: Qwen3.5's mixture of experts, with fused projections and perhaps some dense layers."""

import dataclasses

from hybridserve.models.config import ModelConfig
from hybridserve.models.families import qwen3_5, qwen3_5_moe
from hybridserve.models.parts import MlpConfig, MtpConfig
from hybridserve.models.settings import Settings

BODY_PREFIXES = ("model.",)
UNUSED_TENSORS = r"mtp\..*"


def read_config(settings: Settings) -> ModelConfig:
    experts = qwen3_5_moe.experts(settings, renormalise=settings.get("norm_topk_prob", True))
    config = qwen3_5.with_mlp("qwen3_next", settings, experts, by_key_head=True)
    dense, step = settings.get("mlp_only_layers", []), settings.size("decoder_sparse_step", 1)
    layers = (
        dataclasses.replace(layer, mlp=MlpConfig(settings.size("intermediate_size")))
        if index in dense or (index + 1) % step
        else layer
        for index, layer in enumerate(config.layers)
    )
    # The published checkpoints have a head, of which their configs say nothing.
    mtp = config.mtp or MtpConfig(1, qwen3_5.gated_attention(settings), experts, declared=False)
    return dataclasses.replace(config, layers=tuple(layers), mtp=mtp)
