"""Qwen4-Exp: Gated DeltaNet and sparse attention on several streams, with n-gram embeddings. Text only."""

import dataclasses
import itertools
import math

from hybridserve.models.config import ModelConfig
from hybridserve.models.families import common, qwen3_5, qwen3_5_moe
from hybridserve.models.parts import (
    GatedStreams,
    IndexerConfig,
    LayerConfig,
    MixerConfig,
    MtpConfig,
    NgramConfig,
)
from hybridserve.models.settings import Settings

BODY_PREFIXES = qwen3_5.BODY_PREFIXES
UNUSED_TENSORS = qwen3_5.UNUSED_TENSORS + r"|.*\.ngram_heads_(offsets|vocab_sizes)"  # the config gives those

_NORMS = "attn_hyper_connection", "mlp_hyper_connection"


def read_config(settings: Settings) -> ModelConfig:
    size, fields = settings.size, common.common_fields(settings)
    settings.require("indexer_kv_heads", 1)
    if (gate := settings.get("output_gate_type", "silu")) != "sigmoid":
        settings.require("output_gate_type", "silu")
    sizes = (size(f"indexer_{key}") for key in ("n_heads", "head_dim", "compress_ratio", "budget"))
    attention = qwen3_5.gated_attention(settings, indexer=IndexerConfig(*sizes))
    kinds: dict[str, MixerConfig] = {"full_attention": attention, "indexed_attention": attention}
    kinds["linear_attention"] = qwen3_5.delta_net(settings, gate=gate)
    mixers = settings.by_layer("layer_types", kinds, common.at_intervals(settings))
    experts = qwen3_5_moe.experts(settings, renormalise=settings.get("norm_topk_prob", True))
    ngrams = _ngrams(settings, fields["end_tokens"])
    streams = GatedStreams(size("hc_count", 4), size("hc_lowrank"))
    head = common.mtp_config(settings, attention, experts)
    return ModelConfig(
        family="qwen4_exp",
        layers=tuple(
            LayerConfig((mixer,), experts, _NORMS, ngrams.get(n)) for n, mixer in enumerate(mixers, 1)
        ),
        norm_offset=1.0,
        streams=streams,
        final_norm_name="hyper_connection_mixer",
        mtp=_on_streams(head, streams) if head else None,
        **fields,
    )


def _on_streams(head: MtpConfig, streams: GatedStreams) -> MtpConfig:
    names = dataclasses.replace(
        head.names,
        unused=(*head.names.unused, "mtp.hyper_connection_mixer.block_inject_weight"),
        mix=("mtp.fc_embedding", "mtp.fc_hidden"),
        norms=_NORMS,
        final_norm="mtp.hyper_connection_mixer",
    )
    return dataclasses.replace(head, names=names, streams=streams)


def _ngrams(settings: Settings, end_tokens: tuple[int, ...]) -> dict[int, NgramConfig]:
    """By layer, counting from 1. Each head of each layer takes the next prime."""
    size, configs = settings.size, {}
    longest, multiple = size("ngram_size", 3), size("make_ngram_vocab_size_divisible_by", 128)
    numbers = itertools.count(max(size("ngram_vocab_size_base", 20_000_000), 2))
    primes = (n for n in numbers if all(n % factor for factor in range(2, math.isqrt(n) + 1)))
    for layer in sorted(set(settings.get("ple_layer_ids", []))):
        if not end_tokens:
            raise ValueError("config.json has no eos_token_id, at which n-grams start afresh.")
        head_rows = tuple(itertools.islice(primes, (longest - 1) * size("heads_per_ngram", 8)))
        configs[layer] = NgramConfig(
            longest=longest,
            head_rows=head_rows,
            rows=sum(head_rows) + -sum(head_rows) % multiple,
            size=size("ple_embed_dim", size("hidden_size")),
            conv_width=size("ple_conv_kernel_size", 4),
            end_token=end_tokens[0],
        )
    return configs
