"""Reads the config of NVIDIA's ModelOpt: FP8, NVFP4, or a mixture of them."""

import fnmatch
import re
from collections import defaultdict

from hybridserve.models.checkpoint.tensors import published
from hybridserve.models.quantisation.packings import Fp8, Nvfp4, Packing
from hybridserve.models.quantisation.rules import EVERY_MODULE, Rule, Rules
from hybridserve.models.quantisation.section import Section

_NVFP4 = Nvfp4("weight", "weight_scale_2")
_PACKINGS: dict[str, Packing] = {"FP8": Fp8(), "NVFP4": _NVFP4, "W4A16_NVFP4": _NVFP4}
_MIXED = "MIXED_PRECISION"


def read(config: Section) -> Rules | None:
    if "quant_algo" not in config.values and config.values.keys() & {
        "kv_cache_quant_algo",
        "kv_cache_scheme",
    }:
        return None  # only the cache is quantised
    if config.choice("quant_algo", (*_PACKINGS, _MIXED)) == _MIXED:
        return Rules("modelopt", _listed(config))
    excluded = _any_part(config.names(config.spelling("ignore", "exclude_modules")))
    return Rules("modelopt", (Rule(None, patterns=excluded), Rule(_packing(config), patterns=EVERY_MODULE)))


def _packing(config: Section) -> Packing:
    packing = _PACKINGS[config.choice("quant_algo", _PACKINGS)]
    if packing == _NVFP4:
        config.choice("group_size", (Nvfp4.GROUP,), Nvfp4.GROUP)
    return packing


def _listed(config: Section) -> tuple[Rule, ...]:
    if not (layers := config.section("quantized_layers")).values:
        raise ValueError(f"{config.where} has no quantized_layers, which {_MIXED} needs.")
    modules = defaultdict(set)
    for name in layers.values:
        modules[_packing(layers.section(name))].add(published(name))

    def all_experts(names: set[str]) -> tuple[str, ...]:
        parents = "|".join(re.escape(name) for name in sorted(names) if name.endswith(".experts"))
        return (rf"(?:{parents})\.",) if parents else ()

    return tuple(Rule(packing, frozenset(names), all_experts(names)) for packing, names in modules.items())


def _any_part(wildcards: list[str]) -> tuple[str, ...]:
    """Matches whole dotted parts of a name, so that `mlp.gate` is not taken for `mlp.gate_proj`."""
    unanchored = (re.sub(r"\\[Zz]$", "", fnmatch.translate(published(name))) for name in wildcards)
    return (rf"(?:.*\.)?(?:{'|'.join(unanchored)})(?:\.|$)",) if wildcards else ()
