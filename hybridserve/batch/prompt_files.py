"""Reads prompts from text or JSON files, however an editor or a shell saved them."""

import codecs
import dataclasses
import difflib
import enum
import json
import re
import sys
from pathlib import Path
from typing import Any

from hybridserve.sampling_params import SamplingParams

PROMPT_FIELDS = "prompt", "prompt_token_ids", "cache_salt", "multi_modal_data"
CHAT_FIELDS = "messages", "tools", "chat_template_kwargs"
SAMPLING_FIELDS = tuple(field.name for field in dataclasses.fields(SamplingParams))
KNOWN_FIELDS = *PROMPT_FIELDS, *CHAT_FIELDS, *SAMPLING_FIELDS

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class Format(enum.StrEnum):
    AUTO = "auto"
    TEXT = "text"
    JSONL = "jsonl"


@dataclasses.dataclass(frozen=True)
class Entry:
    place: str
    """Where it stands, for messages."""
    fields: dict[str, Any]


def read_prompts(path: Path, form: Format, more_fields: tuple[str, ...] = ()) -> list[Entry]:
    """`-` is standard input. Blank lines are skipped. `more_fields` are others that the caller reads."""
    name = "standard input" if str(path) == "-" else str(path)
    try:
        text = _decode(sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes(), name)
    except OSError as error:
        raise ValueError(f"Cannot read {name}: {error.strerror}.") from error
    text = re.sub(r"\r+\n?", "\n", text.removesuffix("\x1a"))
    if form is Format.AUTO:
        looks_like_json = re.match(r'\s*(\[\s*)?\{\s*"', text)
        form = (
            Format.JSONL
            if looks_like_json or path.suffix.lower() in (".json", ".jsonl", ".ndjson")
            else Format.TEXT
        )
    if form is Format.JSONL:
        entries = _json_entries(text, name, KNOWN_FIELDS + more_fields)
    else:
        lines = enumerate(text.split("\n"), 1)
        entries = [
            Entry(f"{name}, line {number}", {"prompt": line}) for number, line in lines if line.strip()
        ]
    if not entries:
        raise ValueError(f"There are no prompts in {name}.")
    return entries


def _decode(data: bytes, name: str) -> str:
    encoding = next(
        (encoding for mark, encoding in _BYTE_ORDER_MARKS.items() if data.startswith(mark)), "utf-8-sig"
    )
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{name}, line {line}: this is not valid Unicode text; save the file as UTF-8."
        ) from None
    if "\0" in text:
        raise ValueError(f"{name} is binary, or UTF-16 with no byte order mark; save it as UTF-8.")
    return text


def _json_entries(text: str, name: str, known: tuple[str, ...]) -> list[Entry]:
    """JSON values one after another, on any number of lines each. An array stands for its items."""
    entries: list[Entry] = []
    decoder, content = json.JSONDecoder(), re.compile(r"[^\s\ufeff]")
    end, line, counted = 0, 1, 0
    while found := content.search(text, end):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            at = f"line {line}" + f" (noticed on line {error.lineno})" * (error.lineno != line)
            raise ValueError(f"{name}, {at}: this is not valid JSON ({error.msg}).") from None
        if isinstance(value, list):
            entries += [
                _entry(f"{name}, line {line}, item {index}", item, known)
                for index, item in enumerate(value, 1)
            ]
        else:
            entries.append(_entry(f"{name}, line {line}", value, known))
    return entries


def _entry(place: str, value: Any, known: tuple[str, ...]) -> Entry:
    value = {"prompt": value} if isinstance(value, str) else value
    if not isinstance(value, dict):
        raise ValueError(f"{place}: expected a JSON object or string.")
    # Tables export an empty cell as null.
    fields = {key: item for key, item in value.items() if item is not None or key not in known}
    for key in fields.keys() - set(known):
        if meant := difflib.get_close_matches(key.lower(), known, n=1, cutoff=0.9):
            raise ValueError(f"{place}: there is no field {key!r}; did you mean {meant[0]!r}?")
    if ("messages" in fields) == ("prompt" in fields or "prompt_token_ids" in fields):
        raise ValueError(f'{place}: give exactly one of "prompt", "prompt_token_ids" and "messages".')
    if "messages" not in fields and fields.keys() & set(CHAT_FIELDS):
        raise ValueError(f'{place}: "tools" and "chat_template_kwargs" need "messages".')
    return Entry(place, fields)
