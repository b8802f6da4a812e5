"""Finds a checkpoint's folder, and reads its JSON files and tensors."""

import dataclasses
import json
import math
import os
from pathlib import Path
from typing import Any

import huggingface_hub
import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16 and fp8)
import numpy as np
import safetensors

from hybridserve.models import converted
from hybridserve.models.config import ModelConfig
from hybridserve.models.converted_store import Store, is_url
from hybridserve.models.families import read_config
from hybridserve.models.tensors import Index, JoinedShards, StackedExperts, Tensors, slices

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "tokenizer.model", "tiktoken.model", "tokenization_*.py"]
DEMO_FOLDER = Path(__file__).absolute().parent.parent / "demo_model"
_INDEX = "model.safetensors.index.json"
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
}


def locate(model: str, *, weights: bool) -> Path:
    """The folder of a local, hub or bucket checkpoint, or of "demo". `weights` fetches a hub's too."""
    folder = converted.fetch_small_files(model) if is_url(model) else _local_or_hub(model, weights)
    if converted.is_converted(folder):
        converted.check_small_files(folder, contents=weights)
    return folder


def _local_or_hub(model: str, weights: bool) -> Path:
    path = DEMO_FOLDER if model == "demo" else Path(os.path.expanduser(model))
    if path.is_dir():
        return path
    if path.exists():
        raise ValueError(f"{model} is a file; give the checkpoint's folder.")
    if model.startswith((".", "/", "~")) or model.count("/") > 1 or not model:
        raise ValueError(f"There is no folder {model!r}.")
    patterns = _SMALL_FILES + ["*.safetensors"] * weights
    try:
        return Path(
            huggingface_hub.snapshot_download(model, allow_patterns=patterns, ignore_patterns=["*/*"])
        )
    except Exception as error:  # the hub's client raises its own errors and its HTTP library's
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
        raise ValueError(
            f"{model} is not a folder, and could not be fetched from the hub ({cause}); check its name."
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # from bytes, so that a BOM or UTF-16 is understood
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object.")
    return content


def model_config(folder: Path) -> ModelConfig:
    config = read_config(read_json(folder / "config.json"))
    if not converted.is_converted(folder):
        return config
    return dataclasses.replace(
        config, quantisation=converted.finished_manifest(Store(str(folder))).quantisation
    )


def open_tensors(folder: Path) -> Tensors:
    if converted.is_converted(folder):
        return converted.ConvertedTensors(folder)
    return JoinedShards(StackedExperts(TensorFiles(folder)))


class TensorFiles:
    """The tensors of one or many safetensors files.

    The library checks each file, but its NumPy reader has no fp8, so the bytes are mapped here.
    """

    def __init__(self, folder: Path) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}
        self._places: dict[str, tuple[Path, int]] = {}
        for path in _weight_files(folder):
            header, data_start = _read_header(path)
            for name, entry in header.items():
                if name in self._places:
                    raise ValueError(
                        f"The tensor {name} is in both {self._places[name][0].name} and {path.name}."
                    )
                self.shapes[name] = tuple(entry["shape"])
                self.dtypes[name] = _DTYPES.get(entry["dtype"], entry["dtype"])
                self._places[name] = path, data_start + entry["data_offsets"][0]

    def read(self, name: str, index: Index) -> np.ndarray:
        shape, dtype = self.shapes[name], np.dtype(self.dtypes[name])
        if all(len(span) == size for span, size in zip(index[1:], shape[1:], strict=True)):
            return self._mapped(name, index)
        # Columns touch all the pages of their rows, and each device's mapping would count those again.
        out = np.empty([len(span) for span in index], dtype)
        band = max(1, _MAPPED_BYTES // (math.prod(shape[1:]) * dtype.itemsize))
        for start in range(0, len(out), band):
            out[start : start + band] = self._mapped(name, (index[0][start : start + band], *index[1:]))
        return out

    def _mapped(self, name: str, index: Index) -> np.ndarray:
        # Mapped for each read, so that no file stays in memory beside the weights made from it.
        path, offset = self._places[name]
        return np.memmap(path, self.dtypes[name], "r", offset, self.shapes[name])[slices(index)]


def _weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    if (folder / _INDEX).exists():
        names = set(read_json(folder / _INDEX).get("weight_map", {}).values())
        paths = [folder / name for name in sorted(names)]
    else:
        paths = sorted(folder.glob("*.safetensors"))
    if not paths and (folder / "_METADATA").exists():
        raise ValueError(
            f"{folder} is an Orbax checkpoint, but lacks the {converted.MANIFEST} of `hybridserve convert`."
        )
    if not paths:
        raise ValueError(f"{folder} holds no safetensors files.")
    return paths


def _read_header(path: Path) -> tuple[dict[str, Any], int]:
    """Each tensor's entry, and where the data starts."""
    try:
        with safetensors.safe_open(path, framework="numpy"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            header.pop("__metadata__", None)
            return header, file.tell()
    except FileNotFoundError as error:
        raise ValueError(f"The weights file {path} is missing.") from error
    except (OSError, safetensors.SafetensorError) as error:
        raise ValueError(f"{path} is truncated or is not a safetensors file ({error}).") from error
