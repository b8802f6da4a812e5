"""Finds a checkpoint's folder, and reads its JSON files and tensors."""

import json
import os
from pathlib import Path
from typing import Any

import huggingface_hub
import ml_dtypes  # noqa: F401  (teaches NumPy, and so safetensors, bfloat16)
import numpy as np
import safetensors

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "tokenizer.model"]
DEMO_FOLDER = Path(__file__).absolute().parent.parent / "demo_model"
_INDEX = "model.safetensors.index.json"


def locate(model: str, *, weights: bool) -> Path:
    """The folder of a local or hub checkpoint, or of "demo". `weights` says whether to fetch those too."""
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


class TensorFiles:
    """The tensors of one or many safetensors files."""

    def __init__(self, folder: Path) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}
        self._files: dict[str, Path] = {}
        for path in _weight_files(folder):
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118  (not a dict)
                    if name in self._files:
                        raise ValueError(
                            f"The tensor {name} is in both {self._files[name].name} and {path.name}."
                        )
                    header = file.get_slice(name)
                    self.shapes[name], self.dtypes[name] = tuple(header.get_shape()), header.get_dtype()
                    self._files[name] = path

    def read(self, name: str) -> np.ndarray:
        # Opened for each tensor, so that no file stays mapped beside the weights made from it.
        with _open(self._files[name]) as file:
            tensor: np.ndarray = file.get_tensor(name)
        return tensor


def _weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    if (folder / _INDEX).exists():
        names = set(read_json(folder / _INDEX).get("weight_map", {}).values())
        paths = [folder / name for name in sorted(names)]
    else:
        paths = sorted(folder.glob("*.safetensors"))
    if not paths:
        raise ValueError(f"{folder} holds no safetensors files.")
    return paths


def _open(path: Path) -> Any:
    try:
        return safetensors.safe_open(path, framework="numpy")
    except FileNotFoundError as error:
        raise ValueError(f"The weights file {path} is missing.") from error
    except (OSError, safetensors.SafetensorError) as error:
        raise ValueError(f"{path} is truncated or is not a safetensors file ({error}).") from error
