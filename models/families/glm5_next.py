"""GLM-5-Next: KDA layers and sparse latent attention, on several residual streams. Text only."""

import dataclasses

from hybridserve.models.config import ModelConfig
from hybridserve.models.families import common
from hybridserve.models.parts import (
    ExpertsConfig,
    IndexerConfig,
    LatentConfig,
    LayerConfig,
    MixedStreams,
    MixerConfig,
    MlpConfig,
    MlpForm,
    MtpConfig,
    MtpNames,
)
from hybridserve.models.settings import Settings

BODY_PREFIXES = ("model.language_model.", "model.")
UNUSED_TENSORS = r"model\.visual\..*"

_SPARSE = "deepseek_sparse_attention", "indexed_attention", "full_attention"


def read_config(settings: Settings) -> ModelConfig:
    settings.require("index_kpool_always_select_tail", True)
    settings.require("qk_rope_head_dim", 0)
    fields = common.common_fields(settings, eps=1e-5)
    form = MlpForm(limit=settings.number("swiglu_limit", 10))
    experts = common.sigmoid_experts(settings, MlpConfig(0, form, name="mlp.shared_experts"), form=form)
    dense = MlpConfig(settings.size("intermediate_size"), form)
    attention = common.latent_attention(settings, fields["norm_eps"])
    mixers = _mixers(settings, attention)
    mlps = common.dense_then_sparse(settings, dense, experts, first=3)
    return ModelConfig(
        family="glm5_next",
        layers=tuple(LayerConfig((mixer,), mlp) for mixer, mlp in zip(mixers, mlps, strict=True)),
        streams=MixedStreams(
            settings.size("hc_mult", 4),
            settings.size("hc_sinkhorn_iters", 20),
            settings.number("hc_eps", 1e-6),
        ),
        mtp=_mtp(settings, attention, experts, first=len(mixers)),
        **fields,
    )


def _mtp(settings: Settings, attention: LatentConfig, experts: ExpertsConfig, first: int) -> MtpConfig | None:
    """Its layers are further entries of `layers`, from `first` on, and have one plain residual."""
    if not (depth := common.mtp_depth(settings)):
        return None
    layer, *later = (f"{{body}}layers.{first + index}" for index in range(depth))
    names = MtpNames(
        modules=(layer, *later),
        unused=(*later, f"{layer}.embed_tokens", f"{layer}.shared_head.head"),
        input_norms=(f"{layer}.enorm", f"{layer}.hnorm"),
        mix=(f"{layer}.eh_proj",),
        layer=layer,
        final_norm=f"{layer}.shared_head.norm",
    )
    return MtpConfig(depth, attention, experts, names)


def _mixers(settings: Settings, dense: LatentConfig) -> list[MixerConfig]:
    nested, size = settings.section("linear_attn_config"), settings.size
    bound = nested.get("gate_lower_bound", settings.get("linear_lower_bound", None))
    kda = common.kda(
        settings, least_log_decay=-5.0 if bound is None and nested.get("safe_gate", True) else bound
    )
    indexer = IndexerConfig(
        size("index_n_heads"), size("index_head_dim"), size("index_kpool"), size("index_topk")
    )
    sparse = dataclasses.replace(dense, indexer=indexer, query_rank=size("q_lora_rank"))
    kinds = {"linear_attention": False} | dict.fromkeys(_SPARSE, True)
    attends = settings.by_layer("layer_types", kinds, common.at_intervals(settings))
    reuses = _reuses_blocks(settings)
    if True in attends and reuses[attends.index(True)]:
        raise ValueError("config.json shares an indexer in the first sparse layer, which has none before it.")
    return [
        dataclasses.replace(sparse, reuses_blocks=reuse) if is_sparse else kda
        for is_sparse, reuse in zip(attends, reuses, strict=True)
    ]


def _reuses_blocks(settings: Settings) -> list[bool]:
    every, offset = settings.size("index_topk_freq", 1), int(settings.number("index_skip_topk_offset", 2))
    default = [
        "S" if max(n - offset + 1, 0) % every else "F" for n in range(settings.size("num_hidden_layers"))
    ]
    kinds = {"full": False, "shared": True, "F": False, "S": True}
    return settings.by_layer(settings.spelling("indexer_types", "index_topk_pattern"), kinds, default)
