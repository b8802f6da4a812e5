"""Reads the config of compressed-tensors, which llm-compressor writes: INT4, NVFP4 and FP8."""

import itertools

from hybridserve.models.checkpoint.tensors import published
from hybridserve.models.quantisation.packings import Fp8, Nvfp4, PackedInt4, Packing
from hybridserve.models.quantisation.rules import Rule, Rules
from hybridserve.models.quantisation.scheme import WHOLE_ROW
from hybridserve.models.quantisation.section import Section

_EMBEDDING = r".*(?:embed_tokens|embeddings|pos_embed)$"
_CLASSES = {"Embedding": _EMBEDDING, "Linear": f"(?!{_EMBEDDING})"}
_MIXED = "mixed-precision"
_INT4, _NVFP4, _FP8 = ("pack-quantized",), ("nvfp4-pack-quantized",), ("float-quantized", "naive-quantized")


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
        level.choice("format", (*_INT4, *_NVFP4, *_FP8, _MIXED), _MIXED)
    packing: Packing
    formats: tuple[str, ...]
    if weights.choice("type", ("int", "float"), "int") == "int":
        packing, formats = _int4(weights), _INT4
    elif weights.choice("num_bits", (4, 8), 8) == 4:
        weights.choice("group_size", (Nvfp4.GROUP,))
        weights.choice("strategy", ("tensor_group",))
        packing = Nvfp4("weight_packed", "weight_global_scale", divides=True)
        formats = _NVFP4
    else:
        strategy = weights.choice("strategy", ("tensor", "channel", "block"), "tensor")
        packing = Fp8(
            strategy == "channel", weights.block("block_structure") if strategy == "block" else None
        )
        formats = _FP8
    if not isinstance(packing, PackedInt4):
        weights.choice("symmetric", (True,), True)
    if weights.values.get("actorder"):  # "static" and "weight" leave the inputs in their order
        weights.choice("actorder", ("static", "weight"))
    (group if "format" in group.values else config).choice("format", (*formats, _MIXED), _MIXED)
    return packing


def _int4(weights: Section) -> PackedInt4:
    weights.choice("num_bits", (4,))
    by_group = weights.choice("strategy", ("group", "channel"), "group") == "group"
    return PackedInt4(
        weights.group_size("group_size") if by_group else WHOLE_ROW, weights.flag("symmetric", True)
    )
