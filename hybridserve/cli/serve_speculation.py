"""Gathers SGLang's flags for speculation, and vLLM's dotted ones, into one `speculative_config`."""

from collections.abc import Iterator
from typing import Any

from hybridserve.cli.flags import json_object
from hybridserve.utils import checks

_CONFIG, _ALGORITHM = "--speculative-config", "--speculative-algorithm"
_DRAFT_MODEL, _STEPS = "--speculative-draft-model-path", "--speculative-num-steps"
_WINDOW, _BRANCHES = "--speculative-num-draft-tokens", "--speculative-eagle-topk"
SPECULATION_FLAGS = _ALGORITHM, _DRAFT_MODEL, _STEPS, _WINDOW, _BRANCHES

# With no draft model, SGLang's EAGLE runs the checkpoint's own MTP head.
_METHODS = {"NEXTN": "mtp", "EAGLE": "mtp", "EAGLE3": "eagle3", "STANDALONE": "draft_model", "NGRAM": "ngram"}


def speculative_config(flags: dict[str, str]) -> dict[str, Any]:
    config: dict[str, Any] = {}
    sources: dict[str, str] = {}
    for flag, text in flags.items():
        for key, value in _entries(flag, text):
            if config.setdefault(key, value) != value:
                raise ValueError(f"{sources[key]} conflicts with {flag} {text}.")
            sources[key] = f"{flag} {text}"
    if "method" not in config and flags.keys() & {*SPECULATION_FLAGS}:
        raise ValueError(f"{next(iter(flags))} needs {_ALGORITHM}.")
    if flags.get(_ALGORITHM, "").upper() == "EAGLE" and "model" in config:
        raise ValueError(f"There is no {_ALGORITHM} EAGLE with a draft model here; the nearest is EAGLE3.")
    return config


def _entries(flag: str, text: str) -> Iterator[tuple[str, Any]]:
    value: Any = int(text) if text.isdecimal() else text
    if flag == _CONFIG:
        yield from (json_object(flag, text) or {}).items()
    elif flag == _ALGORITHM:
        checks.one_of(flag, text.upper(), list(_METHODS))
        yield "method", _METHODS[text.upper()]
    elif flag == _DRAFT_MODEL:
        yield "model", text
    elif flag == _STEPS:
        yield "num_speculative_tokens", checks.integer(flag, value, low=1)
    elif flag == _WINDOW:  # SGLang counts the token before the drafts too
        yield "num_speculative_tokens", checks.integer(flag, value, low=2) - 1
    elif flag == _BRANCHES:
        if value != 1:
            raise ValueError(f"Drafts are a chain and not a tree here, so {flag} must be 1.")
    else:
        yield flag.removeprefix(f"{_CONFIG}.").replace("-", "_"), value
