"""Reads the config of compressed-tensors, which llm-compressor writes: INT4, INT8, NVFP4 and FP8."""

import itertools

from hybridserve.models.checkpoint.tensors import published
from hybridserve.models.quantisation.packings import BY_CHANNEL, Bytes, Nvfp4, Packing, PackQuantized
from hybridserve.models.quantisation.rules import Rule, Rules
from hybridserve.models.quantisation.scheme import FP8, INT8, WHOLE_ROW
from hybridserve.models.quantisation.section import Section

_EMBEDDING = r".*(?:embed_tokens|embeddings|pos_embed)$"
_CLASSES = {"Embedding": _EMBEDDING, "Linear": f"(?!{_EMBEDDING})"}
_MIXED = "mixed-precision"
_IN_WORDS, _NVFP4 = "pack-quantized", "nvfp4-pack-quantized"
_IN_BYTES = "float-quantized", "int-quantized", "naive-quantized"


def read(config: Section) -> Rules | None:
    config.require_unset("transform_config")
    config.section("sparsity_config").choice("format", ("dense",), "dense")
    groups = config.section("config_groups")
    packings: dict[str, Packing | None] = {}
    for group in map(groups.section, groups.values):
        packings |= dict.fromkeys(group.names("targets"), _packing(group, config))
    if not any(packings.values()):
        if not config.values.get("kv_cache_scheme"):
            raise ValueError(f"{config.where} has no config_groups that quantise weights.")
        return None
    # Where groups overlap, the library takes a name before a pattern before a class, each in sorted order.
    ordered = sorted(packings, key=lambda target: (target in _CLASSES, target.startswith("re:"), target))
    runs = itertools.groupby(ordered, packings.__getitem__)
    rules = [_rule(packing, list(targets), config, "config_groups") for packing, targets in runs]
    return Rules("compressed-tensors", (_rule(None, config.names("ignore"), config, "ignore"), *rules))


def _rule(packing: Packing | None, targets: list[str], config: Section, key: str) -> Rule:
    patterns = [config.pattern(key, target[3:]) for target in targets if target.startswith("re:")]
    patterns += [_CLASSES[target] for target in targets if target in _CLASSES]
    return Rule(packing, frozenset(map(published, targets)), tuple(patterns))


def _packing(group: Section, config: Section) -> Packing | None:
    if not (weights := group.section("weights")).values:
        return None  # it quantises activations or the cache
    for level in config, group:
        level.choice("format", (_IN_WORDS, _NVFP4, *_IN_BYTES, _MIXED), _MIXED)
    if weights.values.get("actorder"):  # "static" and "weight" leave the inputs in their order
        weights.choice("actorder", ("static", "weight"))
    stored = group if "format" in group.values else config
    if weights.choice("type", ("int", "float"), "int") == "int":
        return _integers(weights, stored, weights_only="input_activations" not in group.values)
    weights.choice("symmetric", (True,), True)
    if weights.choice("num_bits", (4, 8), 8) == 4:
        stored.choice("format", (_NVFP4, _MIXED), _MIXED)
        weights.choice("group_size", (Nvfp4.GROUP,))
        weights.choice("strategy", ("tensor_group",))
        return Nvfp4("weight_packed", "weight_global_scale", divides=True)
    stored.choice("format", (*_IN_BYTES, _MIXED), _MIXED)
    if (strategy := weights.choice("strategy", ("tensor", "channel", "block"), "tensor")) == "block":
        return Bytes(FP8, weights.block("block_structure"))
    return Bytes(FP8, BY_CHANNEL if strategy == "channel" else None)


def _integers(weights: Section, stored: Section, *, weights_only: bool) -> Packing:
    """`stored` gives the format. Where it does not, the library packs unless activations are quantised."""
    symmetric = weights.flag("symmetric", True)
    bits = weights.bits("num_bits", symmetric=symmetric)
    by_group = weights.choice("strategy", ("group", "channel"), "group") == "group"
    group = weights.group_size("group_size") if by_group else WHOLE_ROW
    given = stored.choice("format", (_IN_WORDS, _MIXED, *(_IN_BYTES if bits == 8 else ())), _MIXED)
    if bits == 4 or given == _IN_WORDS or (given == _MIXED and weights_only):
        return PackQuantized(group, symmetric, bits)
    return Bytes(INT8, (1, group))
