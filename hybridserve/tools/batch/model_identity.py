"""Hashes a job's model, so that a resumed job notices other weights at the same path."""

import json
import os
from pathlib import Path

from hybridserve.models.checkpoint import fingerprint
from hybridserve.models.checkpoint.files import find_checkpoint
from hybridserve.models.checkpoint.stamps import Watch, changed_error
from hybridserve.options import EngineOptions
from hybridserve.setup.startup import find_tokenizer
from hybridserve.tools.batch.job import short_digest
from hybridserve.utils.folders import cache_folder

_MODEL_FILES = (
    *("tokenizer.json", "tokenizer.model", "tiktoken.model", "vocab.json", "merges.txt"),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "generation_config.json"),
    *("chat_template.jinja", "chat_template.json", "preprocessor_config.json", "processor_config.json"),
)
_NOT_OF_THE_TOKENIZER = "generation_config.json", "preprocessor_config.json", "processor_config.json"


class ModelIdentity:
    """Create it before the model loads, and call `digest` afterwards. Only the first host gets that far."""

    def __init__(self, model: str, options: EngineOptions) -> None:
        self._model, self._options = model, options
        self._folder, self._tokenizer_folder = self._find()
        # A hub's revision has a folder of its own, whose weights may be yet to come.
        self._watch = Watch(self._folder) if os.path.isdir(os.path.expanduser(model)) else None

    def digest(self) -> str:
        """Hashes the weights, config, tokenizer and templates that were loaded."""
        folder, dummy = self._folder, self._options.load_format == "dummy"
        for before, now in zip((folder, self._tokenizer_folder), self._find(), strict=True):
            if now != before:
                raise changed_error(before)
        weights = "dummy" if dummy else fingerprint.of_weights(folder, cache_folder() / "fingerprints")
        paths = (
            (folder if name in _NOT_OF_THE_TOKENIZER else self._tokenizer_folder) / name
            for name in _MODEL_FILES
        )
        files = {path.name: short_digest(path.read_bytes()) for path in paths if path.exists()}
        config = fingerprint.of_config(folder, self._options.overrides)
        if self._watch:
            self._watch.require_unchanged()
        return short_digest(json.dumps([config, weights, files]).encode())

    def _find(self) -> tuple[Path, Path]:
        folder = find_checkpoint(self._model, weights=False, revision=self._options.revision)
        return folder, find_tokenizer(self._model, folder, self._options)
