"""Reads the config of NVIDIA's ModelOpt: FP8, NVFP4, or a mixture of them."""

import fnmatch
import re
from collections import defaultdict

from hybridserve.models.checkpoint.tensors import published
from hybridserve.models.quantisation.packings import BY_CHANNEL, Bytes, Nvfp4, Packing
from hybridserve.models.quantisation.rules import EVERY_MODULE, Rule, Rules
from hybridserve.models.quantisation.scheme import FP8
from hybridserve.models.quantisation.section import Section

_NVFP4 = Nvfp4("weight", "weight_scale_2")
_BLOCK = 128
_IN_BLOCKS = Bytes(FP8, (_BLOCK, _BLOCK))
_PACKINGS: dict[str, Packing] = {
    "FP8": Bytes(FP8),
    "FP8_PER_CHANNEL_PER_TOKEN": Bytes(FP8, BY_CHANNEL),
    **dict.fromkeys(("FP8_PB_WO", "FP8_BLOCK_SCALES"), _IN_BLOCKS),
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4"), _NVFP4),
}
_GROUP_SIZES: dict[Packing, int] = {_NVFP4: Nvfp4.GROUP, _IN_BLOCKS: _BLOCK}
_CACHE_KEYS = {"kv_cache_quant_algo", "kv_cache_scheme"}
_MIXED = "MIXED_PRECISION"


def read(config: Section) -> Rules | None:
    if "quant_algo" not in config.values and config.values.keys() & _CACHE_KEYS:
        return None  # only the cache is quantised
    if config.choice("quant_algo", (*_PACKINGS, _MIXED)) == _MIXED:
        return Rules("modelopt", _listed(config))
    excluded = _any_part(config.names(config.spelling("ignore", "exclude_modules")))
    return Rules("modelopt", (Rule(None, patterns=excluded), Rule(_packing(config), patterns=EVERY_MODULE)))


def _packing(config: Section) -> Packing:
    packing = _PACKINGS[config.choice("quant_algo", _PACKINGS)]
    if size := _GROUP_SIZES.get(packing):
        config.choice("group_size", (size,), size)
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
