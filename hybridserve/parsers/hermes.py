"""Tool calls in JSON: {"name": "f", "arguments": {"x": 1}}."""

import json
import re
from collections.abc import Iterator, Mapping

from hybridserve.parsers.calls import NAME, Call, pass_json, strict_json
from hybridserve.parsers.cursor import Cursor, Reading, Sink
from hybridserve.parsers.lark import Rules, literal
from hybridserve.parsers.schema import Schema, closed

_BETWEEN_VALUES = re.compile(r"[^\s:,]")


def read(cursor: Cursor, sink: Sink, functions: Mapping[str, Schema]) -> Reading[Call | None]:
    yield from cursor.space(sink)
    if not (yield from cursor.peek("{")):
        return None
    pieces: list[str] = []
    yield from pass_json(cursor, pieces.append)
    sink(text := "".join(pieces))
    try:
        name = strict_json(text).get("name")
        if not isinstance(name, str) or not NAME.fullmatch(name):
            return None
        members = dict(_members(text))
        arguments = members.get("arguments", "{}")
        # Some models quote the arguments, as OpenAI's protocol does.
        if arguments.startswith('"'):
            arguments = strict_json(arguments).encode().decode()
        lost = "arguments" not in members and len(members) > 1
        return (name, arguments) if isinstance(strict_json(arguments), dict) and not lost else None
    except (ValueError, RecursionError):
        return None


def _members(text: str) -> Iterator[tuple[str, str]]:
    """A valid object's keys, each with its value as written: through a float, a number could change."""
    decoder, at, key = json.JSONDecoder(), 1, None
    while (found := _BETWEEN_VALUES.search(text, at)) and found[0] != "}":
        value, at = decoder.raw_decode(text, found.start())
        if key is not None:
            yield key, text[found.start() : at]
        key = value if key is None else None


def write(rules: Rules, name: str, parameters: Schema) -> str:
    opening = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": '
    return f"{literal(opening)} {rules.json(closed(parameters))} {literal('}')}"
