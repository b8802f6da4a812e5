"""Everything that results depend on, so that those of two experiments are never mixed."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hybridserve.evals.machine import describe_machine
from hybridserve.evals.matrix.suite import Suite
from hybridserve.evals.tiered import without_secrets
from hybridserve.models import checkpoint
from hybridserve.options import EngineOptions

_CHECKPOINT_FILES = "*.safetensors", "*config.json", "tokenizer.*", "*.jinja", "vocab.json", "merges.txt"


def describe(
    model: str, folder: Path, options: EngineOptions, configurations: Iterable[str], suite: Suite
) -> dict[str, Any]:
    """Files count by their content: a training run writes new weights under the old name."""
    files = _files_of(folder)
    if (draft := options.speculation and options.speculation.model) is not None:
        files += _files_of(checkpoint.locate(str(draft), weights=options.load_format != "dummy"))
    if options.chat_template and os.path.isfile(options.chat_template):
        files.append(Path(options.chat_template))
    return {
        "model": model,
        "model_files": _digest(files),
        "options": without_secrets(options),
        "configurations": list(configurations),
        "suite": {"name": suite.name} | suite.identity(),
        "machine": describe_machine(),
    }


def first_difference(saved: dict[str, Any], present: dict[str, Any]) -> str | None:
    for key in saved | present:
        before, now = saved.get(key), present.get(key)
        if before != now:
            nested = isinstance(before, dict) and isinstance(now, dict) and first_difference(before, now)
            return f"{key}.{nested}" if nested else key
    return None


def _files_of(folder: Path) -> list[Path]:
    return sorted({path for pattern in _CHECKPOINT_FILES for path in folder.glob(pattern)})


def _digest(files: list[Path]) -> str:
    total = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()
