"""Loads a checkpoint's tokenizer and chat template through transformers."""

import copy
import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jinja2
from tokenizers import AddedToken, Regex, Tokenizer, models, pre_tokenizers

from hybridserve.text import tiktoken_tokenizer
from hybridserve.utils.checks import read_json

os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # or it laments that torch is missing

_FILES = "tokenizer.json", "tokenizer.model", "vocab.json"
_NEEDS_TOKENIZER = "This checkpoint has no tokenizer, so it cannot use a chat_template."


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in _FILES) or tiktoken_tokenizer.is_in(folder)


def load_tokenizer(folder: Path, template: str | None = None) -> Any | None:
    """Loads the folder's tokenizer. Returns None if it has none, and the engine then serves token ids."""
    if not has_tokenizer(folder):
        if template:
            raise ValueError(_NEEDS_TOKENIZER)
        return None
    from transformers import AutoTokenizer, PreTrainedTokenizerFast  # takes seconds

    try:
        if (folder / "tokenizer.json").exists():
            # The class that tokenizer_config.json names would replace the file's rules with its own.
            tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, trust_remote_code=False)
        elif any((folder / name).exists() for name in _FILES):
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            _apply_split_pattern(tokenizer)
        else:
            tokenizer = tiktoken_tokenizer.rebuild(folder)
    except Exception as error:  # the tokenizers library raises plain Exceptions
        cause = " ".join(str(error).split()).rstrip(".")
        raise ValueError(f"The tokenizer files in {folder} cannot be read ({cause}).") from error
    # A tokenizer.json can carry settings from training that would silently cut, pad or scramble prompts.
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    if isinstance(model := tokenizer.backend_tokenizer.model, models.BPE):
        model.dropout = None
    if template:
        tokenizer.chat_template = template
    elif not tokenizer.chat_template and (saved := folder / "chat_template.json").exists():
        tokenizer.chat_template = read_json(saved).get("chat_template")  # where processors save theirs
    return tokenizer


def _apply_split_pattern(tokenizer: Any) -> None:
    """Uses the config's pre-tokenizer regex. vocab.json has none, and the class assumes an older model's."""
    if pattern := tokenizer.init_kwargs.get("pretokenize_regex"):
        split = pre_tokenizers.Split(Regex(pattern), behavior="isolated")
        encode = pre_tokenizers.ByteLevel(add_prefix_space=bool(tokenizer.add_prefix_space), use_regex=False)
        tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, encode])


def keep_in_text(tokenizer: Any, markers: Collection[str]) -> None:
    """Makes these tokens non-special, since special ones are left out of a reply and match no grammar."""
    backend = tokenizer.backend_tokenizer
    if special := {t.content for t in backend.get_added_tokens_decoder().values() if t.special} & {*markers}:
        tokenizer.kept_in_text = frozenset(special)  # typed by a user, they still count as special
        state = json.loads(backend.to_str())
        for token in state["added_tokens"]:
            token["special"] &= token["content"] not in markers
        backend.__setstate__(json.dumps(state).encode())  # the library has no other way to unmark a token


def copy_with_flags(backend: Tokenizer, changed: Collection[str], **flags: Any) -> Tokenizer:
    """Returns an encoder in which the `changed` added tokens have other flags. It shares the vocabulary."""
    copied = Tokenizer(backend.model)
    copied.normalizer, copied.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
    copied.post_processor = backend.post_processor
    added = (token for _, token in sorted(backend.get_added_tokens_decoder().items()))
    copied.add_tokens([AddedToken(**t.__getstate__() | flags) if t.content in changed else t for t in added])
    return copied


def with_template(tokenizer: Any | None, template: str) -> Any:
    """Returns a copy of the tokenizer that has another chat template. It shares the vocabulary."""
    if tokenizer is None:
        raise ValueError(_NEEDS_TOKENIZER)
    copied = copy.copy(tokenizer)
    copied.chat_template = template
    return copied


def read_template(given: str | os.PathLike[str]) -> str:
    """Returns a checked chat template, given its Jinja source or its file's path."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    if not isinstance(given, str | os.PathLike):
        raise ValueError(f"chat_template must be a file's path or Jinja text, not {given!r}.")
    text = os.fspath(given)
    try:
        text = text if "{{" in text or "{%" in text else Path(text).read_text(encoding="utf-8-sig")
        _compile_jinja_template(text)
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise ValueError(f"Cannot read the chat template {given}: {cause}.") from error
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(
            f"chat_template is not valid Jinja, on line {error.lineno}: {error.message}"
        ) from error
    if not text.strip():
        raise ValueError(f"The chat template {given} is empty.")
    return text


def template_text(tokenizer: Any | None) -> str | None:
    """Returns the chat template's source. If the checkpoint has several templates, they are joined."""
    template = tokenizer.chat_template if tokenizer else None
    return "\n".join(template.values()) if isinstance(template, dict) else template
