"""Hashes a job's model, so that a resumed job notices other weights at the same path."""

import json
import os

from hybridserve.models.checkpoint import fingerprint
from hybridserve.models.checkpoint.files import find_checkpoint
from hybridserve.models.checkpoint.stamps import Watch, changed_error
from hybridserve.options import EngineOptions
from hybridserve.setup.devices import cache_folder
from hybridserve.tools.batch.job import short_digest

_MODEL_FILES = (
    *("tokenizer.json", "tokenizer.model", "tiktoken.model", "vocab.json", "merges.txt"),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "generation_config.json"),
    *("chat_template.jinja", "chat_template.json", "preprocessor_config.json", "processor_config.json"),
)


class ModelIdentity:
    """Create it before the model loads, and call `digest` afterwards. Only the first host gets that far."""

    def __init__(self, model: str, options: EngineOptions) -> None:
        self._model, self._dummy = model, options.load_format == "dummy"
        self._folder = find_checkpoint(model, weights=False)
        # A hub's revision has a folder of its own, whose weights may be yet to come.
        self._watch = Watch(self._folder) if os.path.isdir(os.path.expanduser(model)) else None

    def digest(self) -> str:
        """Hashes the weights, config, tokenizer and templates that were loaded."""
        folder = self._folder
        if find_checkpoint(self._model, weights=False) != folder:
            raise changed_error(folder)
        weights = "dummy" if self._dummy else fingerprint.of_weights(folder, cache_folder() / "fingerprints")
        present = (name for name in _MODEL_FILES if (folder / name).exists())
        files = {name: short_digest((folder / name).read_bytes()) for name in present}
        config = fingerprint.of_config(folder)
        if self._watch:
            self._watch.require_unchanged()
        return short_digest(json.dumps([config, weights, files]).encode())
