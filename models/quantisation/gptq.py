"""Reads the configs of GPTQ and AWQ, which GPTQModel and AutoAWQ write."""

import re
from collections.abc import Callable

from hybridserve.models.quantisation.packings import Awq, Gptq, Packing
from hybridserve.models.quantisation.rules import EVERY_MODULE, Rule, Rules
from hybridserve.models.quantisation.scheme import WHOLE_ROW
from hybridserve.models.quantisation.section import Section


def read_gptq(config: Section) -> Rules:
    return Rules("gptq", _rules(config, _gptq))


def read_awq(config: Section) -> Rules:
    return Rules("awq", _rules(config, _awq))


def _gptq(config: Section) -> Gptq:
    config.require_unset("is_marlin_format")
    version = config.choice(config.spelling("checkpoint_format", "format"), ("gptq", "gptq_v2"), "gptq")
    group = _group(config)
    if config.flag("desc_act", False) and group != WHOLE_ROW and not config.flag("static_groups", False):
        raise config.unsupported(
            "desc_act", "it scatters each group's inputs, so use a checkpoint without it"
        )
    symmetric = config.flag("sym", True)
    return Gptq(group, symmetric, config.bits("bits", symmetric=symmetric), zeros_less_one=version == "gptq")


def _awq(config: Section) -> Awq:
    config.choice(config.spelling("version", "checkpoint_format", "format"), ("gemm",), "gemm")
    config.choice(config.spelling("bits", "w_bit"), (4,))
    return Awq(_group(config), symmetric=not config.flag("zero_point", True))


def _group(config: Section) -> int:
    return config.group_size(config.spelling("group_size", "q_group_size"), 128)


def _rules(config: Section, packing: Callable[[Section], Packing]) -> tuple[Rule, ...]:
    config.require_unset("rotation", "adapter")
    default, dynamic = packing(config), config.section("dynamic")
    substrings = "|".join(map(re.escape, config.names("modules_to_not_convert")))
    head = frozenset(() if config.flag("lm_head", False) else ["lm_head"])
    rules = [Rule(None, head, (f".*(?:{substrings})",) if substrings else ())]
    for key in dynamic.values:
        own = None if key.startswith("-:") else packing(dynamic.section(key).over(config))
        rules.append(Rule(own, patterns=(config.pattern("dynamic", re.sub(r"^[-+]:", "", key)),)))
    return *rules, Rule(default, patterns=EVERY_MODULE)
