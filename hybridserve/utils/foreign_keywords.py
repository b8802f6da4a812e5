"""Says which of vLLM's keywords for `LLM` have no effect here, and why others are refused.

Each is one of its server's flags with underscores, so the table of flags decides.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from hybridserve.utils.foreign_flags import FlagPath, ForeignFlag, Takes, foreign_flag

_IDLE = ForeignFlag(Takes.ONE, [], None)
_IN_PYTHON: dict[FlagPath, ForeignFlag] = {
    ("--served-model-name",): _IDLE,
    ("--enable-sleep-mode",): _IDLE,  # `LLM.sleep` needs no option
    ("--limit-mm-per-prompt", "image"): _IDLE,  # vLLM plans its memory by this
    ("--download-dir",): ForeignFlag(Takes.ONE, [], "set HF_HUB_CACHE in the environment"),
}
"""Flags that mean something else to `LLM` than to the server."""


def has_no_effect(name: str, value: Any) -> bool:
    """Whether a keyword that is not one of our options can be dropped without changing an answer."""
    return all(flag is not None and _allows(flag, given) for _, flag, given in _entries(name, value))


def refusal(name: str, value: Any) -> str | None:
    """The message that refuses a keyword, if the table has a reason."""
    for written, flag, given in _entries(name, value):
        if flag and flag.refusal and not _allows(flag, given):
            return flag.refused(written)
    return None


def _entries(name: str, value: Any) -> Iterator[tuple[str, ForeignFlag | None, Any]]:
    """Yields the keyword with its entry and value, or each of its keys if the table lists those instead."""
    flag = "--" + name.replace("_", "-")
    if (whole := _entry((flag,))) or not (isinstance(value, Mapping) and value):
        yield name, whole, value
    else:
        yield from ((f"{name}[{key!r}]", _entry((flag, str(key))), each) for key, each in value.items())


def _entry(path: FlagPath) -> ForeignFlag | None:
    if path in _IN_PYTHON:
        return _IN_PYTHON[path]
    return found[1] if (found := foreign_flag(path)) else None


def _allows(flag: ForeignFlag, value: Any) -> bool:
    asks_nothing = value is None or value is False or (isinstance(value, str | list | dict) and not value)
    return asks_nothing or flag.is_neutral(value) or not (flag.refusal or flag.neutral)
