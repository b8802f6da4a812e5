"""Reads the config of Intel's AutoRound, which packs its weights as GPTQ or as AWQ does."""

import re
from collections import defaultdict

from hybridserve.models.checkpoint.tensors import published
from hybridserve.models.quantisation.packings import Awq, Gptq, Packing
from hybridserve.models.quantisation.rules import Rule, Rules
from hybridserve.models.quantisation.section import Section

_AS_GPTQ = "auto_round:auto_gptq", "auto_round:gptq"
_AS_GPTQ_V2 = "auto_round", "auto_round:gptqmodel"
_AS_AWQ = "auto_round:auto_awq", "auto_round:awq"
_PLAIN_NAME = re.compile(r"[\w.]+")


def read(config: Section) -> Rules:
    config.require_unset("rotation_config")
    default, extra = _packing(config), config.section("extra_config")
    names, by_pattern = defaultdict(set), []
    for key in extra.values:
        packing = _packing(extra.section(key).over(config))
        if _PLAIN_NAME.fullmatch(key):
            names[packing].add(published(key))
        else:
            by_pattern.append(Rule(packing, patterns=(config.pattern("extra_config", f".*(?:{key})"),)))
    exact = (Rule(packing, frozenset(some)) for packing, some in names.items())
    in_part = (
        Rule(packing, patterns=(rf"(?:.*\.)?(?:{_either(sorted(some))})(?:\.|$)",))
        for packing, some in names.items()
    )
    rules = *exact, *by_pattern, *in_part, Rule(default, patterns=(_blocks(config),))
    return Rules("auto-round", rules, unlisted=default)  # it packs mtp.fc, which is in none of its blocks


def _packing(config: Section) -> Packing | None:
    if config.choice("bits", (4, 8, 16, 32)) > 8:
        return None
    config.choice("data_type", ("int", "int_sym", "int_asym"), "int")
    key = config.spelling("packing_format", "backend")
    layout = config.choice(key, (*_AS_GPTQ, *_AS_GPTQ_V2, *_AS_AWQ), _AS_GPTQ[0])
    group, symmetric = config.group_size("group_size", 128), config.flag("sym", True)
    if layout in _AS_AWQ:
        return Awq(group, symmetric, config.choice("bits", (4,)))
    return Gptq(group, symmetric, config.bits("bits", symmetric=symmetric), zeros_less_one=layout in _AS_GPTQ)


def _blocks(config: Section) -> str:
    """A pattern for the modules that are quantised unless `extra_config` says otherwise."""
    key = config.spelling("block_name_to_quantize", "to_quant_block_names")
    given = config.values.get(key)
    blocks = given.split(",") if isinstance(given, str) else config.names(key)
    return _either([published(block.strip()) for block in blocks]) or "(?!lm_head)"


def _either(names: list[str]) -> str:
    return "|".join(map(re.escape, names))
