"""Refuses LoRA and other adapters. Leaving one out would serve the model as it was before its training."""

import contextlib
import json
import re
from collections.abc import Iterable
from pathlib import Path

_CONFIG = "adapter_config.json"
_FILES = _CONFIG, "adapter_model.safetensors", "adapter_model.bin"
_TENSOR = re.compile(r"\.(lora_\w+|modules_to_save)(\.|$)")
_MERGE = "merge it into its base model with PEFT's merge_and_unload(), and save that in a new folder"


def refuse_files(folder: Path, model: str) -> None:
    if not (found := [name for name in _FILES if (folder / name).exists()]):
        return
    if not (folder / "config.json").exists():
        raise ValueError(f"{model} is an adapter for {_base_of(folder)}, not a whole model; {_MERGE}.")
    raise ValueError(
        f"{model} holds an adapter ({found[0]}), and the engine does not apply adapters; {_MERGE}. "
        "If its weights are merged already, use a copy without the adapter_* files."
    )


def refuse_tensors(names: Iterable[str]) -> None:
    if name := min(filter(_TENSOR.search, names), default=None):
        raise ValueError(f"The checkpoint has {name}, from an adapter that was not merged; {_MERGE}.")


def _base_of(folder: Path) -> str:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        if base := json.loads((folder / _CONFIG).read_bytes())["base_model_name_or_path"]:
            return str(base)
    return "another model"
