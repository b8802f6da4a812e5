"""Reads a command line and its --config file into settings, each under one name however it was spelt."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import typer

from hybridserve.cli.flags import SIZE_SUFFIXES, json_object, parse_size
from hybridserve.cli.serve.config_file import read_config
from hybridserve.cli.serve.known_flags import JSON_LISTS, OBJECTS, Flag, KnownFlags
from hybridserve.tiers.stores import redacted
from hybridserve.utils.foreign_flags import RENAMED, FlagPath, Takes

_SECRET = re.compile(r"(key|token|password|extra-config)$")
_SWITCH_VALUES = {
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
}
_TEXT_KEYS = ("--speculative-config", "model"), ("--speculative-config", "revision")


class Setting(NamedTuple):
    value: Any
    """Text, a list of texts, a switch's state, or the JSON value of an object's key."""
    flag: str
    """As it was written."""
    shown: str
    """The flag and its value, without secrets, for messages."""


type Settings = dict[FlagPath, Setting]
"""A JSON object is there as an empty one, and as a setting for each of its keys."""
type _Found = Iterator[tuple[FlagPath, Setting]]


def read_settings(arguments: list[str], known: KnownFlags) -> Settings:
    typed = _gathered(_in_arguments(arguments, known))
    if (config := typed.pop(("--config",), None)) is None:
        return typed
    entries = read_config(config.value)
    try:
        saved = _gathered(found for entry in entries for found in _in_file(*entry, known))
        if ("--config",) in saved:
            raise ValueError("--config cannot name another file.")
    except ValueError as error:
        raise ValueError(f"In {config.value}: {error}") from None
    kept = {path: each for path, each in saved.items() if not any(path[: len(won)] == won for won in typed)}
    return kept | typed


def add_setting(settings: Settings, path: FlagPath, new: Setting) -> None:
    if (old := settings.setdefault(path, new)).value != new.value:
        raise ValueError(f"{old.shown} conflicts with {new.shown}.")


def _gathered(found: Iterable[tuple[FlagPath, Setting]]) -> Settings:
    settings: Settings = {}
    for path, setting in found:
        repeats = len(path) == 1 or setting.flag.endswith("+")
        if repeats and path in settings and isinstance(settings[path].value, list):
            settings[path].value.extend(setting.value)
        else:
            add_setting(settings, path, setting)
    return settings


def _in_arguments(arguments: list[str], known: KnownFlags) -> _Found:
    rest = arguments[::-1]
    secret_flag = None  # the flag just before, if a stray word after it may be a part of its secret
    while rest:
        if not _is_flag(word := rest.pop()):
            shown = f"the extra word after {secret_flag}" if secret_flag else f"the model {redacted(word)}"
            yield ("--model",), Setting(word, "MODEL", shown)
            continue
        written, equals, inline = re.sub(r"\A-O(?=\w)", "-O=", word).partition("=")  # as in -O3
        try:
            flag, values = known.find(written), [inline] if equals else []
        except ValueError:
            if secret_flag and not word.startswith("--"):
                raise ValueError(f"A value that starts with - must be written {secret_flag}=VALUE.") from None
            raise
        secret_flag = written if _SECRET.search(flag.path[0]) else None
        if flag.takes is Takes.NOTHING and equals:
            raise ValueError(f"{written} takes no value.")
        most = {Takes.NOTHING: 0, Takes.ONE: 1, Takes.SEVERAL: len(arguments)}[flag.takes]
        while not equals and len(values) < most and rest and not _is_flag(rest[-1]):
            values.append(rest.pop())
        yield from _settings_of(written, flag, values, known)


def _is_flag(word: str) -> bool:
    return bool(re.match("--?[a-zA-Z]", word))


def _in_file(written: str, value: str | list[str], known: KnownFlags) -> _Found:
    flag = known.find(written)
    if flag.takes is Takes.NOTHING:
        if (on := _SWITCH_VALUES.get(str(value).lower())) is None:
            raise ValueError(f"{written} must be true or false.")
        return _settings_of(written, flag._replace(on=flag.on == on), [], known)
    if isinstance(value, str):
        return _settings_of(written, flag, [value], known)
    return _settings_of(written, flag, value if flag.takes is Takes.SEVERAL else [json.dumps(value)], known)


def _settings_of(written: str, flag: Flag, values: list[str], known: KnownFlags) -> _Found:
    name = flag.path[0]
    if flag.takes is not Takes.ONE:
        value: Any = flag.on if flag.takes is Takes.NOTHING else _several(written, name, values)
        yield flag.path, Setting(value, written, written)
        return
    if not values:
        raise ValueError(f"{written} needs a value.")
    (text,) = values
    is_object = text.lstrip().startswith("{")  # which may have a secret under any key
    shown = written if is_object or _SECRET.search(name) else f"{written} {redacted(text)}"
    if name in OBJECTS:
        for path, value in _keys(flag.path, _json_value(written, flag.path, text)):
            if (renamed := RENAMED.get(".".join(path))) and value not in ({}, None):
                path, value = (renamed,), _our_value(renamed, str(value))
            yield path, Setting(value, written, shown)
    elif renamed := RENAMED.get(f"{name} {text.lower()}"):
        ours, *values = renamed.split()
        for path, setting in _settings_of(written, known.find(ours), values, known):
            yield path, setting._replace(shown=shown)
    else:
        yield flag.path, Setting(_our_value(name, text), written, shown)


def _several(written: str, name: str, values: list[str]) -> list[str]:
    if not (name in JSON_LISTS and len(values) == 1 and values[0].lstrip().startswith("[")):
        return values
    with contextlib.suppress(ValueError):
        if all(isinstance(item, str) for item in json.loads(values[0])):
            return list(json.loads(values[0]))
    raise ValueError(f'{written} must be a JSON list of strings, such as ["*"], not {values[0]}.')


def _json_value(written: str, path: FlagPath, text: str) -> Any:
    if len(path) == 1:
        return json_object(written, text) or {}
    if written.endswith("+"):  # vLLM's way to add to a list
        return text.split(",")
    if path not in _TEXT_KEYS:
        with contextlib.suppress(ValueError):  # a word needs no quotes
            return json.loads(text)
    return text


def _keys(path: FlagPath, value: Any) -> Iterator[tuple[FlagPath, Any]]:
    yield path, {} if isinstance(value, dict) else value
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _keys((*path, key), inner)


def _our_value(name: str, text: str) -> str:
    """Writes a value in one way, so that 32K does not conflict with 32768."""
    if (option := name.removeprefix("--").replace("-", "_")) in SIZE_SUFFIXES:
        with contextlib.suppress(typer.BadParameter):  # the flag's own parser reports that
            return str(parse_size(option, text))
    return text.lower() if name == "--log-level" else text
