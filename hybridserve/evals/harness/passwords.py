"""Hides passwords from lm-eval, which logs and saves `model_args`, by replacing URLs with stand-ins."""

import json
import logging
import re
from collections.abc import Mapping
from typing import Any

from hybridserve.tiers.stores import redacted

_NAMES = r"hicache\w*|pretrained"
_ARGUMENT = re.compile(
    rf"""(?P<name>(?:{_NAMES})(?:=|"\s*:\s*))"""
    r"""(?:(?P<json>"(?:[^"\\]|\\.)*")|'(?P<quoted>[^']*)'|(?P<bare>.*?)(?=,\s*\w+=|,?$))""",
    re.DOTALL,
)
_FROM_A_LOGIN_ON = re.compile(r"(?:(?<=://)|(?<=hicache_storage\W))(?=[^@?]*[@?]).*", re.DOTALL)
_locations: dict[str, str] = {}
"""The real URL for each stand-in."""


def hidden_in_text(arguments: str) -> str:
    """Replaces the URLs in arguments that are written as `name=value,...` or as JSON."""

    def replace(found: re.Match[str]) -> str:
        location = json.loads(found["json"]) if found["json"] else found["quoted"] or found["bare"] or ""
        if (stand_in := _stand_in(location)) == location:
            return found[0]
        return found["name"] + (json.dumps(stand_in) if found["json"] else stand_in)

    return _ARGUMENT.sub(replace, arguments)


def hide_in(arguments: dict[str, Any]) -> dict[str, Any]:
    """Replaces the URLs in a nested dict, in place."""
    for name, value in arguments.items():
        if isinstance(value, dict):
            hide_in(value)
        elif isinstance(value, str):
            arguments[name] = _stand_in(value) if re.fullmatch(_NAMES, str(name)) else hidden_in_text(value)
    return arguments


def restored(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _locations.get(value, value) if isinstance(value, str) else value
        for name, value in arguments.items()
    }


def cut_short(message: str) -> str:
    """Cuts a message off at the first login. In free text, there is no telling where a password ends."""
    return _FROM_A_LOGIN_ON.sub("...", message)


def filter_logs() -> None:
    """Filters lm-eval's log. Its Python API logs `model_args` before our model can hide them."""

    def without_logins(record: logging.LogRecord) -> bool:
        if re.search(_NAMES, message := record.getMessage()):
            record.msg, record.args = cut_short(message), ()
        return True

    logging.getLogger("lm_eval.evaluator").addFilter(without_logins)


def _stand_in(location: str) -> str:
    if location in _locations or (shown := redacted(location)) == location:
        return location
    _locations[stand_in := f"{shown}#hidden-{len(_locations) + 1}"] = location
    return stand_in
