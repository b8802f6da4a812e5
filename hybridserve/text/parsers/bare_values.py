"""Arguments, each between tags. Strings are not quoted, so only the schema can tell 123 from "123"."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from hybridserve.text.grammars.lark import ANYTHING, Rules, literal, regex, text_without
from hybridserve.text.grammars.schema import Schema, Values, branches, property_of, standalone, type_of
from hybridserve.text.parsers.cursor import Cursor, Reading, Sink
from hybridserve.text.parsers.tool_calls import NAME, pass_json, strict_json

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
"""Some templates print these values with Jinja's `string`, and so the models have learnt both spellings."""
_LOOKALIKES = {
    "null": r"/(null|None)(END(?s:.*))?/",
    "boolean": r"/(true|false|True|False)(END(?s:.*))?/",
    "number": r"/-?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?(END(?s:.*))?/",
    "array": r"/\[(?s:.*)/",
    "object": r"/\{(?s:.*)/",
}
"""The strings that start as another type does. llguidance's lexer would never give them up for that type.

END stands for the character that follows a value.
"""


class ValueTags(NamedTuple):
    opening: str
    """With {} for the parameter's name."""
    closing: str
    padding: str
    """Before and after the value, and after the closing tag."""


def read_value(cursor: Cursor, sink: Sink, tags: ValueTags, values: Values) -> Reading[str | None]:
    """Reads on from the opening tag, and gives the value in JSON. None if it is never closed."""
    pieces: list[str] = []
    yield from cursor.take(sink, tags.padding)
    bracket = yield from cursor.peek("[", "{")
    if bracket and {"[": "array", "{": "object"}[bracket] in values.other_types:
        yield from pass_json(cursor, pieces.append)
    yield from cursor.until(pieces.append, tags.closing)
    sink(text := "".join(pieces))
    closed = yield from cursor.take(sink, tags.closing)
    return _as_json(text.removesuffix(tags.padding), values) if closed else None


def as_object(arguments: Mapping[str, str]) -> str:
    return "{" + ", ".join(f"{_quoted(name)}: {value}" for name, value in arguments.items()) + "}"


def _as_json(text: str, values: Values) -> str:
    if text in values.listed_strings:
        return _quoted(text)
    bare = text if values.other_strings else text.strip()
    bare = _PYTHON_WORDS.get(bare, bare)
    try:
        kind = type_of(strict_json(bare))
    except ValueError:
        return _quoted(text)
    return bare if kind in values.other_types and bare == bare.strip() else _quoted(text)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def write_arguments(rules: Rules, tags: ValueTags, parameters: Schema) -> str:
    forms = branches(parameters, parameters)
    return rules.either(
        [" ".join(_write_parameters(rules, tags, form, parameters)) or '""' for form in forms]
    )


def _write_parameters(rules: Rules, tags: ValueTags, form: Schema, root: Schema) -> Iterator[str]:
    """In the schema's order, which is what keeps any from coming twice."""
    if beyond := sorted(form.keys() & {"minProperties", "maxProperties", "enum"}):
        raise ValueError(f"A call in XML cannot follow {beyond[0]}.")
    required = form.get("required", [])
    for name in dict.fromkeys([*form.get("properties", {}), *required]):
        if not NAME.fullmatch(name):
            raise ValueError(f"The parameter name {name!r} cannot be written in XML.")
        schema = property_of(form, name)
        options = list(_write_values(rules, tags, schema, root, Values.of_property(root, name)))
        if options or name in required:
            tag = literal(tags.opening.format(name) + tags.padding)
            yield f"({tag} {rules.either(options)})" + "?" * (name not in required)


def _write_values(
    rules: Rules, tags: ValueTags, schema: Schema, root: Schema, as_read: Values
) -> Iterator[str]:
    """Each way to write a value and its closing tag, such that `_as_json` gets the same value back."""
    closing = tags.padding + tags.closing + tags.padding
    end = rf"\x{ord(closing[0]):02x}"
    values = Values.of(schema, root)
    words = [word for word, bare in _PYTHON_WORDS.items() if bare in values.words]
    for text in (*values.listed_strings, *words):
        if tags.closing not in text:
            yield literal(text + closing)
    if values.other_types:
        typed = {"allOf": [schema, {"type": sorted(values.other_types)}]}
        yield f"{rules.json(standalone(typed, root))} {literal(closing)}"
    for string in values.other_strings:
        limits = [
            *_string_limits(string),
            *(f"~{_LOOKALIKES[kind].replace('END', end)}" for kind in sorted(as_read.other_types)),
        ]
        if limits:
            text = " & ".join([text_without(tags.closing), *limits])
            yield rules.lazy(f"({text}) {literal(closing)}")
        else:
            yield f"{rules.lazy(f'{ANYTHING} {literal(tags.closing)}')} {literal(tags.padding)}"


def _string_limits(schema: Schema) -> Iterator[str]:
    if "minLength" in schema or "maxLength" in schema:
        yield f"/(?s:.){{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}/"
    if (pattern := schema.get("pattern")) is not None:
        # A schema's pattern is searched for, where a grammar's must match the whole.
        bare = re.sub(r"\[(\\.|[^]\\])*]|\\[^Az]", "", pattern)
        before = "" if "^" in bare or r"\A" in bare else ANYTHING
        after = "" if "$" in bare or r"\z" in bare else ANYTHING
        yield f"({before} {regex(pattern)} {after})"
