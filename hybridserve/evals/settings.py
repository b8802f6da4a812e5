"""Describes the settings that an evaluation's results depend on, so that a resume never mixes two."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hybridserve.evals.suites.base import Suite
from hybridserve.models.checkpoint.files import find_checkpoint
from hybridserve.models.checkpoint.stamps import FileStamp, stamp_of_file
from hybridserve.options import EngineOptions
from hybridserve.setup import startup
from hybridserve.tiers.stores import redacted
from hybridserve.tools.reporting import describe_machine, without_secrets

_RULES = 2
"""The version of the scoring rules. Raise it when a release grades or samples differently."""
_TOKENIZER_FILES = (
    *("tokenizer.*", "tokenizer_config.json", "vocab.json", "merges.txt", "tiktoken.model", "*_tokens*.json"),
    *("*.jinja", "chat_template.json"),
)
_CHECKPOINT_FILES = "*.safetensors", "*.index.json", "*config.json", *_TOKENIZER_FILES


class ModelFiles:
    """The digest of a model's files. It hashes their content, since training overwrites weights in place."""

    def __init__(self, model: str, options: EngineOptions) -> None:
        self._model, self._options = model, options
        self._stamps = self._present_stamps()
        self.digest = _digest(self._stamps)

    def require_unchanged(self) -> None:
        """Raises if a file has changed. Each engine loads them again, and a hub may have a newer revision."""
        stamps = self._present_stamps()
        if changed := [path for path in stamps | self._stamps if stamps.get(path) != self._stamps.get(path)]:
            raise ValueError(
                f"{changed[0]} changed during the evaluation, which would mix two models' results. "
                "Evaluate a copy that nothing writes to."
            )

    def _present_stamps(self) -> dict[Path, FileStamp | None]:
        options = self._options
        folder, _ = startup.open_model(self._model, options)
        files = _files_of(folder) + _files_of(
            startup.find_tokenizer(self._model, folder, options), _TOKENIZER_FILES
        )
        if (draft := options.speculation) and draft.model:
            weights = options.load_format != "dummy"
            files += _files_of(find_checkpoint(draft.model, weights=weights, revision=draft.revision))
        if options.chat_template and os.path.isfile(options.chat_template):
            files.append(Path(options.chat_template))
        return {path: stamp_of_file(path) for path in files}


def describe(
    model: str, files: ModelFiles, options: EngineOptions, configurations: Iterable[str], suite: Suite
) -> dict[str, Any]:
    return {
        "rules": _RULES,
        "model": redacted(model),
        "model_files": files.digest,
        "options": without_secrets(options),
        "configurations": list(configurations),
        "suite": {"name": suite.name} | suite.identity(),
        "machine": describe_machine(),
    }


def with_current_options(saved: dict[str, Any]) -> dict[str, Any]:
    """Saved settings, without the options that are gone, and with the defaults of those that are new."""
    defaults, options = without_secrets(EngineOptions()), saved.get("options", {})
    return saved | {"options": {name: options.get(name, default) for name, default in defaults.items()}}


def first_difference(saved: dict[str, Any], present: dict[str, Any]) -> str | None:
    for key in saved | present:
        before, now = saved.get(key), present.get(key)
        if before != now:
            nested = isinstance(before, dict) and isinstance(now, dict) and first_difference(before, now)
            return f"{key}.{nested}" if nested else key
    return None


def _files_of(folder: Path, patterns: Iterable[str] = _CHECKPOINT_FILES) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern)})


def _digest(files: Iterable[Path]) -> str:
    total = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()
