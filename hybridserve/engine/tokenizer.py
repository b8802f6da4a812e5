"""Loads a checkpoint's tokenizer and chat template through transformers."""

import os
from pathlib import Path
from typing import Any

_FILES = "tokenizer.json", "tokenizer.model", "vocab.json"


def load_tokenizer(folder: Path) -> Any | None:
    """None if the folder has none, and then the engine serves token ids alone."""
    if not any((folder / name).exists() for name in _FILES):
        return None
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # or it laments that torch is missing
    from transformers import AutoTokenizer  # takes seconds

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain Exceptions
        cause = " ".join(str(error).split()).rstrip(".")
        raise ValueError(f"The tokenizer files in {folder} cannot be read ({cause}).") from error
    # A tokenizer.json can carry settings from training that would silently cut or pad prompts.
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer
