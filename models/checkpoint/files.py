"""Finds a checkpoint's folder, and reads its configs and tensors."""

import contextlib
import dataclasses
import json
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16 and fp8)
import numpy as np
import safetensors

from hybridserve.models import quantisation
from hybridserve.models.checkpoint import converted, hub, tensors
from hybridserve.models.checkpoint.kv_scales import KV_SCALE
from hybridserve.models.checkpoint.tensors import Region, Tensors, same_values, slices
from hybridserve.models.config import ModelConfig
from hybridserve.models.families import read_config
from hybridserve.models.overrides import apply_overrides, format_amendment
from hybridserve.models.quantisation.blocks import Blocks
from hybridserve.models.settings import Settings
from hybridserve.utils.checks import read_json
from hybridserve.utils.console import log

DEMO_FOLDER = Path(__file__).absolute().parents[2] / "demo_model"
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_MAPPED_BYTES = 2 << 20
_DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "I64": "int64",
    "I32": "int32",
    "I8": "int8",
    "U8": "uint8",
}
_PLAIN_DTYPES = "F64", "F32", "F16", "BF16", "I64"
_FORMER_DEFAULTS = {"do_sample": False, "top_k": 50}
"""Older versions of transformers wrote these into config.json, whether or not anyone chose them."""
_NOT_APPLIED = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(
        ("no_repeat_ngram_size", "min_length", "min_new_tokens", "epsilon_cutoff", "eta_cutoff"), 0
    ),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias")),
    **dict.fromkeys(("stop_strings", "forced_bos_token_id", "forced_eos_token_id", "top_h")),
}
"""The generation settings that the engine ignores, each with the value at which it does nothing."""
_ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_FILES = _ADAPTER_CONFIG, "adapter_model.safetensors", "adapter_model.bin"
_ADAPTER_TENSOR = re.compile(r"\.(lora_\w+|modules_to_save)(\.|$)")
_MERGE_IT = "merge it into its base model with PEFT's merge_and_unload(), and save that in a new folder"


def find_checkpoint(
    model: str, *, weights: bool, revision: str | None = None, also: Sequence[str] = ()
) -> Path:
    """Returns the folder of a local, hub or bucket checkpoint, or of "demo".

    From the hub it fetches the small files, the weights if `weights`, and the files that match `also`.
    """
    folder = find_folder(model, [*also, *["*.safetensors"] * weights], revision)
    _refuse_adapter_files(folder, model)
    if converted.is_converted(folder):
        converted.check_small_files(folder, contents=weights)
    return folder


def find_folder(model: str, further: Sequence[str] = (), revision: str | None = None) -> Path:
    """Like `find_checkpoint`, but the folder may hold anything, such as only a tokenizer."""
    path = DEMO_FOLDER if model == "demo" else Path(os.path.expanduser(model))
    if revision and (converted.is_url(model) or path.exists()):
        raise needless_revision()
    if converted.is_url(model):
        return converted.fetch_small_files(model)
    if path.is_dir():
        return path
    if path.exists():
        raise ValueError(f"{model} is a file; give the checkpoint's folder.")
    if model.startswith((".", "/", "~")) or model.count("/") > 1 or not model:
        raise ValueError(f"There is no folder {model!r}.")
    return hub.fetch(model, further, revision)


def needless_revision() -> ValueError:
    return ValueError("revision is only for a model on the hub, not a folder, URL or preset; leave it out.")


def read_settings(
    folder: Path, overrides: Mapping[str, Any] | None = None, name: str = "config.json"
) -> dict[str, Any]:
    """The keys of config.json and of any quantisation config beside it, with `hf_overrides` applied."""
    amendment = None if converted.is_converted(folder) else format_amendment(overrides)
    given = read_json(folder / name)
    given = quantisation.with_side_file(given, folder, lambda: _is_plain(folder), amendment)
    settings = apply_overrides(given, overrides)
    if converted.is_converted(folder) and _format_in(settings) != _format_in(given):
        raise ValueError(
            "hf_overrides cannot change the quantization_config of a converted checkpoint; "
            "convert its source again with that override."
        )
    return settings


def _is_plain(folder: Path) -> bool:
    """Whether the weights are at hand, and have no quantised tensor and no KV scale."""
    try:
        entries = (entry for path in weight_files(folder) for entry in _read_header(path)[0].items())
        return all(
            entry["dtype"] in _PLAIN_DTYPES and not KV_SCALE.fullmatch(name) for name, entry in entries
        )
    except ValueError:
        return False


def _format_in(settings: dict[str, Any]) -> Any:
    return Settings(settings).get("quantization_config", None)


def read_model_config(folder: Path, overrides: Mapping[str, Any] | None = None) -> ModelConfig:
    config = read_config(read_settings(folder, overrides))
    if not converted.is_converted(folder):
        return config
    stored = converted.finished_manifest(folder).quantisation
    if isinstance(stored, Blocks) and isinstance(config.quantisation, Blocks):
        # Older manifests do not say how activations are treated.
        stored = dataclasses.replace(stored, activations=config.quantisation.activations)
    return dataclasses.replace(config, quantisation=stored)


def open_tensors(folder: Path, *, as_stored: bool = False) -> Tensors:
    """Opens a checkpoint's tensors. Unless `as_stored`, their names are normalised to the published ones."""
    if converted.is_converted(folder):
        return converted.ConvertedTensors(folder)
    files: Tensors = TensorFiles(folder)
    if not as_stored:
        _refuse_adapter_tensors(files.shapes)
        _require_one_save(folder, files)
        files = tensors.Renamed(files, tensors.by_published_name(files.shapes))
    return tensors.JoinedShards(tensors.StackedExperts(files))


class TensorFiles:
    """The tensors of one or many safetensors files.

    The library checks each file, but its NumPy reader has no fp8, so the bytes are mapped here.
    """

    def __init__(self, folder: Path, paths: Sequence[Path] = ()) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}
        self._places: dict[str, tuple[Path, int]] = {}
        for path in paths or weight_files(folder):
            header, data_start = _read_header(path)
            for name, entry in header.items():
                if name in self._places:
                    raise ValueError(
                        f"The tensor {name} is in both {self._places[name][0].name} and {path.name}."
                    )
                self.shapes[name] = tuple(entry["shape"])
                self.dtypes[name] = _DTYPES.get(entry["dtype"], entry["dtype"])
                self._places[name] = path, data_start + entry["data_offsets"][0]

    def read(self, name: str, index: Region) -> np.ndarray:
        shape, dtype = self.shapes[name], np.dtype(self.dtypes[name])
        if all(len(span) == size for span, size in zip(index[1:], shape[1:], strict=True)):
            return self._mapped(name, index)
        # Columns touch all the pages of their rows, and each device's mapping would count those again.
        out = np.empty([len(span) for span in index], dtype)
        band = max(1, _MAPPED_BYTES // (math.prod(shape[1:]) * dtype.itemsize))
        for start in range(0, len(out), band):
            out[start : start + band] = self._mapped(name, (index[0][start : start + band], *index[1:]))
        return out

    def _mapped(self, name: str, index: Region) -> np.ndarray:
        # Mapped for each read, so that no file stays in memory beside the weights made from it.
        path, offset = self._places[name]
        return np.memmap(str(path), self.dtypes[name], "r", offset, self.shapes[name])[slices(index)]


def weight_files(folder: Path) -> list[Path]:
    """Lists a checkpoint's safetensors files, choosing among them as transformers does."""
    if named := _named_in_config(folder):
        return _shards(named) if named.name.endswith(".index.json") else [named]
    if (folder / _SINGLE).exists():
        return _with_extra_files(folder)
    paths = _shards(folder / _INDEX) if (folder / _INDEX).exists() else sorted(folder.glob("*.safetensors"))
    if not paths and (folder / "_METADATA").exists():
        raise ValueError(
            f"{folder} is an Orbax checkpoint, but lacks the {converted.MANIFEST} of `hybridserve convert`."
        )
    if not paths:
        raise ValueError(f"{folder} holds no safetensors files.")
    return paths


def _with_extra_files(folder: Path) -> list[Path]:
    """The single file, and those that an index lists with it. AutoRound saves an MTP head in such a file."""
    try:
        listed = _shards(folder / _INDEX)
    except ValueError:  # there is no usable index
        listed = []
    return [path for path in listed if path.exists()] if folder / _SINGLE in listed else [folder / _SINGLE]


def _named_in_config(folder: Path) -> Path | None:
    config = folder / "config.json"
    if (name := read_json(config).get("transformers_weights") if config.exists() else None) is None:
        return None
    if not isinstance(name, str) or Path(name).name != name:
        raise ValueError(f"transformers_weights in config.json must name a file beside it, not {name!r}.")
    return folder / name


def _shards(index: Path) -> list[Path]:
    files = read_json(index).get("weight_map")
    if not (isinstance(files, dict) and files and all(isinstance(name, str) for name in files.values())):
        raise ValueError(f"{index} must have a weight_map from tensors to their files.")
    return [index.parent / name for name in sorted(set(files.values()))]


def _require_one_save(folder: Path, chosen: Tensors) -> None:
    """Refuses a single file beside different shards. transformers would load one, and vLLM the other."""
    if _named_in_config(folder) or not (folder / _SINGLE).exists():
        return
    try:
        if folder / _SINGLE in (paths := _shards(folder / _INDEX)):
            return
        shards = TensorFiles(folder, paths)
    except ValueError:  # there is no index, or it has outlived its shards
        return
    if shards.shapes != chosen.shapes or not all(same_values(chosen, n, shards, n) for n in shards.shapes):
        raise ValueError(
            f"{folder} holds two different sets of weights, {_SINGLE} and the shards that {_INDEX} lists; "
            "remove the one that is out of date."
        )


def _read_header(path: Path) -> tuple[dict[str, Any], int]:
    """Returns a safetensors file's header, and the offset at which its data starts."""
    try:
        with safetensors.safe_open(path, framework="numpy"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            header.pop("__metadata__", None)
            return header, file.tell()
    except FileNotFoundError as error:
        raise ValueError(f"The weights file {path} is missing.") from error
    except (OSError, safetensors.SafetensorError) as error:
        raise ValueError(f"{path} is truncated or is not a safetensors file ({error}).") from error


def generation_settings(folder: Path, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Reads the checkpoint's sampling defaults, and warns of those that the engine ignores."""
    if (path := folder / "generation_config.json").exists():
        settings = read_json(path)
    else:
        path, given = folder / "config.json", read_settings(folder, overrides)
        settings = dict(item for item in given.items() if item not in _FORMER_DEFAULTS.items())
    if unused := [key for key, idle in _NOT_APPLIED.items() if settings.get(key) not in (None, [], idle)]:
        log.warning(
            f"{path.name} sets {', '.join(unused)}, which transformers would use. That is not applied here; "
            "give each request the sampling parameters that it needs."
        )
    return settings


def _refuse_adapter_files(folder: Path, model: str) -> None:
    if not (found := [name for name in _ADAPTER_FILES if (folder / name).exists()]):
        return
    if not (folder / "config.json").exists():
        raise ValueError(
            f"{model} is an adapter for {_adapters_base(folder)}, not a whole model. Load that model, "
            f"and give this as a LoRARequest or in --lora-modules; or {_MERGE_IT}."
        )
    raise ValueError(
        f"{model} holds an adapter ({found[0]}) beside a model, where it would not be applied; {_MERGE_IT}. "
        "If its weights are merged already, use a copy without the adapter_* files."
    )


def _refuse_adapter_tensors(names: Iterable[str]) -> None:
    if name := min(filter(_ADAPTER_TENSOR.search, names), default=None):
        raise ValueError(f"The checkpoint has {name}, from an adapter that was not merged; {_MERGE_IT}.")


def _adapters_base(folder: Path) -> str:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        if base := json.loads((folder / _ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"]:
            return str(base)
    return "another model"
