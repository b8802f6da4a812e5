"""The readers of quantised checkpoints. Only this package knows a format's name.

A reader turns its format's config into `Rules`, which give each module a `Packing`: the layout of its tensors
in the file. A packing shows them in the common layout, which a `Scheme` describes and the layers load.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from hybridserve.models.quantisation import auto_round, blocks, compressed_tensors, gptq, modelopt
from hybridserve.models.quantisation.scheme import FP8, Quantisation, Scheme
from hybridserve.models.quantisation.section import Section
from hybridserve.utils.checks import read_json

__all__ = ["FP8", "SIDE_FILES", "Quantisation", "Scheme", "chosen", "kv_scale_type", "read", "with_side_file"]

SIDE_FILES = "hf_quant_config.json", "quantize_config.json", "quant_config.json"
"""They may hold the format in place of config.json, or add to what that says."""

_KEY = "quantization_config"
_READERS: dict[str, Callable[[Section], Quantisation | None]] = {
    "fp8": blocks.read,
    "modelopt": modelopt.read,
    "compressed-tensors": compressed_tensors.read,
    "gptq": gptq.read_gptq,
    "awq": gptq.read_awq,
    "auto-round": auto_round.read,
}
_OTHER_SPELLINGS = {
    **dict.fromkeys(("modelopt_fp4", "modelopt_mixed"), "modelopt"),
    **dict.fromkeys(("auto_round", "intel/auto-round"), "auto-round"),
    "compressed_tensors": "compressed-tensors",
}
_BY_KERNEL = {"gptq_marlin": ("gptq",), "awq_marlin": ("awq",), "moe_wna16": ("gptq", "awq")}
"""vLLM's `quantization` may name a kernel, which serves these formats."""
_DECISIVE = (
    *(("bits", "w_bit"), ("group_size", "q_group_size"), ("checkpoint_format", "format")),
    ("packing_format", "backend"),
    *((key,) for key in ("quant_algo", "sym", "zero_point", "desc_act", "static_groups", "version")),
)
"""The settings that say what the stored numbers mean, each with its spellings in the order they are read."""


def read(given: Any) -> Quantisation | None:
    """Reads a `quantization_config`."""
    if not given:
        return None
    config = Section(_flattened(Section(given, _KEY)), _KEY)
    if (method := _method(config.values)) not in _READERS:
        raise config.unsupported("quant_method", f"the formats are {', '.join(_READERS)}")
    return _READERS[method](Section(config.values, f"The {method} checkpoint's {_KEY}"))


def kv_scale_type(given: Any) -> str | None:
    """The type of cache for which a `quantization_config` declares scales, such as FP8 or INT8."""
    config = _flattened(Section(given or {}, _KEY))
    declared = config.get("kv_cache_quant_algo") or config.get("kv_cache_scheme")
    if isinstance(declared, dict):
        return f"{'FP' if declared.get('type', 'float') == 'float' else 'INT'}{declared.get('num_bits', 8)}"
    return str(declared).upper() if declared else None


def chosen(stored: Quantisation | None, option: str | None) -> Quantisation | None:
    """What a model is built with, given its checkpoint's quantisation and the option `quantization`."""
    if option is None:
        return stored
    if stored is None and option in blocks.DTYPES:
        return blocks.Blocks(blocks.DTYPES[option], stored=False)
    if stored is None:
        raise ValueError(
            f"quantization is {option!r}, but the checkpoint is not quantised. "
            f"Only {' and '.join(blocks.DTYPES)} can be applied while loading."
        )
    if stored.name not in _BY_KERNEL.get(option, [(blocks.DTYPES | _OTHER_SPELLINGS).get(option, option)]):
        raise ValueError(
            f"The checkpoint is in {stored.name} already, so quantization cannot be {option!r}; leave it out."
        )
    return stored


def with_side_file(
    config: dict[str, Any], folder: Path, is_plain: Callable[[], bool], amendment: dict[str, Any] | None
) -> dict[str, Any]:
    """Adds what a file beside config.json says of the format. Where both give a key, config.json wins.

    They may not disagree on what the weights mean, unless `amendment`, from `hf_overrides`, settles it.
    If that is None, the format is settled already.

    Such a file is often left beside weights that have been dequantised. `is_plain` tells if they have.
    """
    text = config.get("text_config")
    if isinstance(text, dict) and text.get(_KEY):
        return config | {"text_config": with_side_file(text, folder, is_plain, amendment)}
    given = config.get(_KEY) or {}
    if not isinstance(given, dict) or _method(given) == "fp8":
        return config
    paths = [path for name in SIDE_FILES if (path := folder / name).exists()]
    if paths and not given and is_plain():
        return config
    for path in paths:
        side = _flattened(Section(read_json(path), path.name))
        if not given or _method(side) == _method(given):
            own = _flattened(Section(given, _KEY))
            if amendment is not None:
                _require_agreement(own, side, path.name, amendment)
            return config | {_KEY: side | own}
    return config


def _require_agreement(
    own: dict[str, Any], side: dict[str, Any], file: str, amendment: dict[str, Any]
) -> None:
    merged = side | own | amendment

    def meaning(spellings: tuple[str, ...], value: Any) -> Quantisation | None:
        try:
            return read(merged | dict.fromkeys(spellings, value))
        except ValueError:
            return None

    for spellings in _DECISIVE:
        ours, theirs, key = (next((k for k in spellings if k in each), "") for each in (own, side, merged))
        if not (ours and theirs) or own[ours] == side[theirs] or key in amendment:
            continue
        if merged.get("sym", True) and {str(own[ours]), str(side[theirs])} == {"gptq", "gptq_v2"}:
            continue  # symmetric zero points load in either version
        if meaning(spellings, own[ours]) != meaning(spellings, side[theirs]):
            raise ValueError(
                f"config.json sets {ours} to {own[ours]!r}, but {file} sets {theirs} to {side[theirs]!r}, "
                "which changes what the weights mean. Correct the wrong file, or give the right value in "
                f'hf_overrides, as {{"{_KEY}": {{"{key}": ...}}}}.'
            )


def _flattened(config: Section) -> dict[str, Any]:
    """ModelOpt's own file has its settings one level down."""
    outer = {key: value for key, value in config.values.items() if key != "quantization"}
    return outer | config.section("quantization").values


def _method(config: dict[str, Any]) -> str | None:
    """Older files do not name their method, which their keys then tell."""
    if method := config.get("quant_method") or config.get("method"):
        return _OTHER_SPELLINGS.get(name := str(method).lower(), name)
    if config.keys() & {"quant_algo", "kv_cache_quant_algo", "quantization"}:
        return "modelopt"
    return "awq" if "zero_point" in config else "gptq" if "bits" in config else None
