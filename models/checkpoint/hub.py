"""Fetches a checkpoint from the Hugging Face hub."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import tqdm

_SMALL_FILES = "*.json", "*.txt", "tokenizer.model", "tiktoken.model", "tokenization_*.py"
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"
_progress_shown: set[tuple[str, str | None]] = set()


class _HiddenBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})


def fetch(model: str, further: Sequence[str], revision: str | None = None) -> Path:
    """Downloads the config, the tokenizer, the templates and the files that match `further`."""
    at_top = [*_SMALL_FILES, *further]
    # A start asks several times, and only its first request for the weights can take long.
    shows_progress = bool(further) and (model, revision) not in _progress_shown
    try:
        # A star matches slashes too. Of the files in folders, only additional_chat_templates/ is wanted.
        folder = huggingface_hub.snapshot_download(
            model,
            revision=revision,
            allow_patterns=[*at_top, "*.jinja"],
            ignore_patterns=[f"*/{name}" for name in at_top],
            tqdm_class=None if shows_progress else _HiddenBar,
        )
    except Exception as error:  # the hub's client raises its own errors and its HTTP library's
        raise ValueError(_explained(model, revision, error)) from error
    if shows_progress:
        _progress_shown.add((model, revision))
    return Path(folder)


def _explained(model: str, revision: str | None, error: BaseException) -> str:
    # The client reports some refusals as files that its cache lacks.
    answer: BaseException | None = error
    while answer is not None and not isinstance(answer, HfHubHTTPError):
        answer = answer.__cause__
    if isinstance(answer, GatedRepoError):
        return f"{model} is gated. Ask for access on its page on the hub, and then {_LOG_IN}."
    if isinstance(answer, RevisionNotFoundError):
        return f"{model} has no revision {revision or 'main'!r}; give one of its branches, tags or commits."
    if isinstance(answer, RepositoryNotFoundError):  # the hub answers alike for private and missing ones
        return (
            f"{model} is not a folder, and the hub shows no such model; check its name. "
            f"If it is private, {_LOG_IN}."
        )
    if answer is not None and answer.response.status_code in (401, 403):
        return (
            f"The hub refused access to {model} ({answer.server_message or answer.response.status_code}). "
            f"With a valid token that may read it, {_LOG_IN}."
        )
    cause = next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
    which = f" at revision {revision!r}" if revision else ""
    return f"{model} is not a folder, and could not be fetched from the hub{which} ({cause}); check its name."
