"""Parses tool calls. Each model family's syntax is one `CallSyntax`, which also gives its grammar.

`ReplyParser` finds a syntax's opening marker in a reply, and its `read` takes over from there.
"""

import itertools
import json
import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from hybridserve.text.grammars.lark import ANYTHING, LarkWriter, literal, regex, text_without
from hybridserve.text.grammars.schema import (
    AllowedValues,
    Schema,
    as_arguments,
    branches,
    property_of,
    standalone,
    type_of,
)
from hybridserve.text.parsers.cursor import Cursor, Reading, Sink

type Call = tuple[str, str]
"""A function's name, and its arguments in JSON."""

CALL_OPEN, _CALL_CLOSE = "<tool_call>", "</tool_call>"
NAME = re.compile(r"[^<>\x00-\x1f\ud800-\udfff]+")
"""The name of a function or a parameter, such that it can stand in a tag."""


def _random_id(prompt: str, name: str, index: int) -> str:
    return f"call_{uuid.uuid4().hex[:24]}"


class CallSyntax(NamedTuple):
    """A model's markup for tool calls. `read` accepts any spacing, but `grammar` only the template's."""

    opening: str
    closing: str
    read: Callable[[Cursor, Sink, Mapping[str, Schema]], Reading[list[Call]]]
    """Reads the calls between the markers. If the text is not calls, it stops there and returns []."""
    grammar: Callable[[LarkWriter, str, Schema], str]
    """Returns the Lark expression for a valid call of one function."""
    padding: tuple[str, str] = "", ""
    """The text just inside each marker."""
    separator: str = ""
    grouped: bool = False
    """Whether a reply's calls share one pair of markers."""
    inner_markers: tuple[str, ...] = ()
    call_id: Callable[[str, str, int], str] = _random_id
    """Makes a call's id from the prompt, the function's name and the call's index in the reply."""


class _ValueTags(NamedTuple):
    """The tags around one argument, in a syntax that does not use JSON."""

    opening: str
    """With {} for the parameter's name."""
    closing: str
    padding: str
    """Before and after the value, and after the closing tag."""


# Hermes and Nemotron: {"name": "f", "arguments": {"x": 1}}, alone or in a list.

_BETWEEN_VALUES = re.compile(r"[^\s:,]")


def _read_json_calls(cursor: Cursor, sink: Sink, functions: Mapping[str, Schema]) -> Reading[list[Call]]:
    text = yield from _read_json(cursor, sink, "{", "[")
    try:
        listed = isinstance(strict_json(text), list)
        return [_json_call(item) for item in (_json_parts(text) if listed else [text])]
    except (ValueError, RecursionError):
        return []


def _json_call(text: str) -> Call:
    pairs = itertools.batched(_json_parts(text), 2) if text.startswith("{") else ()
    members = {json.loads(key): value for key, value in pairs}
    name, arguments = json.loads(members.get("name", "null")), members.get("arguments", "{}")
    # Some models quote the arguments, as OpenAI's protocol does.
    if arguments.startswith('"'):
        arguments = strict_json(arguments).encode().decode()
    named = isinstance(name, str) and NAME.fullmatch(name)
    lost = "arguments" not in members and len(members) > 1
    if not named or lost or not isinstance(strict_json(arguments), dict):
        raise ValueError("This JSON is not a call.")
    return name, arguments


def _json_parts(text: str) -> Iterator[str]:
    """Yields a list's items, or an object's keys and values, as written. Re-encoding can change a number."""
    decoder, at = json.JSONDecoder(), 1
    while (found := _BETWEEN_VALUES.search(text, at)) and found[0] not in "}]":
        _, at = decoder.raw_decode(text, found.start())
        yield text[found.start() : at]


def _json_grammar(lark: LarkWriter, name: str, parameters: Schema) -> str:
    opening = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": '
    return f"{literal(opening)} {lark.json(as_arguments(parameters))} {literal('}')}"


HERMES = CallSyntax(
    CALL_OPEN, _CALL_CLOSE, _read_json_calls, _json_grammar, padding=("\n", "\n"), separator="\n"
)
NEMOTRON_JSON = CallSyntax(
    "<TOOLCALL>",
    "</TOOLCALL>",
    _read_json_calls,
    _json_grammar,
    padding=("[", "]"),
    separator=", ",
    grouped=True,
)


# Qwen3-Coder: <function=f><parameter=x>1</parameter></function>, with a line for each part.

FUNCTION_OPEN, _FUNCTION_CLOSE = "<function=", "</function>"
_PARAMETER_OPEN = "<parameter="
_QWEN_TAGS = _ValueTags(_PARAMETER_OPEN + "{}>", "</parameter>", padding="\n")


def _read_qwen(cursor: Cursor, sink: Sink, functions: Mapping[str, Schema]) -> Reading[list[Call]]:
    function = yield from _read_label(cursor, sink, FUNCTION_OPEN, ">")
    if function is None:
        return []
    parameters = functions.get(function, {})
    arguments: dict[str, str] = {}
    while True:
        yield from cursor.space(sink)
        if (yield from cursor.take(sink, _FUNCTION_CLOSE)):
            return [(function, _as_object(arguments))]
        name = yield from _read_label(cursor, sink, _PARAMETER_OPEN, ">")
        if name is None:
            return []
        value = yield from _read_value(cursor, sink, _QWEN_TAGS, AllowedValues.of_property(parameters, name))
        if value is None:
            return []
        arguments[name] = value


def _qwen_grammar(lark: LarkWriter, name: str, parameters: Schema) -> str:
    arguments = _arguments_rule(lark, _QWEN_TAGS, parameters)
    return f"{literal(f'{FUNCTION_OPEN}{name}>\n')} {arguments} {literal(_FUNCTION_CLOSE)}"


QWEN3_CODER = CallSyntax(
    CALL_OPEN,
    _CALL_CLOSE,
    _read_qwen,
    _qwen_grammar,
    padding=("\n", "\n"),
    separator="\n",
    inner_markers=(FUNCTION_OPEN, _FUNCTION_CLOSE, _PARAMETER_OPEN, _QWEN_TAGS.closing),
)


# GLM: f<arg_key>x</arg_key><arg_value>1</arg_value>.

KEY_OPEN, _KEY_CLOSE, _VALUE_OPEN = "<arg_key>", "</arg_key>", "<arg_value>"
_GLM_TAGS = _ValueTags(KEY_OPEN + "{}" + _KEY_CLOSE + _VALUE_OPEN, "</arg_value>", padding="")
_IDENTIFIER = re.compile(r"[\w.:/-]+")
"""A function's name. Nothing marks it, so prose or JSON between the tags would otherwise pass for one."""


def _read_glm(cursor: Cursor, sink: Sink, functions: Mapping[str, Schema]) -> Reading[list[Call]]:
    pieces: list[str] = []
    yield from cursor.space(sink)
    yield from cursor.until(pieces.append, "<", "\n")
    sink(function := "".join(pieces))
    if function not in functions and not _IDENTIFIER.fullmatch(function := function.rstrip()):
        return []
    parameters = functions.get(function, {})
    arguments: dict[str, str] = {}
    while True:
        yield from cursor.space(sink)
        if not (yield from cursor.peek(KEY_OPEN)):
            return [(function, _as_object(arguments))]
        name = yield from _read_label(cursor, sink, KEY_OPEN, _KEY_CLOSE)
        yield from cursor.space(sink)
        if name is None or not (yield from cursor.take(sink, _VALUE_OPEN)):
            return []
        value = yield from _read_value(cursor, sink, _GLM_TAGS, AllowedValues.of_property(parameters, name))
        if value is None:
            return []
        arguments[name] = value


def _glm_grammar(lark: LarkWriter, name: str, parameters: Schema) -> str:
    return f"{literal(name)} {_arguments_rule(lark, _GLM_TAGS, parameters)}"


GLM47 = CallSyntax(
    CALL_OPEN,
    _CALL_CLOSE,
    _read_glm,
    _glm_grammar,
    inner_markers=(KEY_OPEN, _KEY_CLOSE, _VALUE_OPEN, _GLM_TAGS.closing),
)


# Kimi: a section of control tokens, in which each call is an id, functions.f:0, and its arguments in JSON.

_KIMI_BEGIN, _KIMI_END = "<|tool_call_begin|>", "<|tool_call_end|>"
_KIMI_ARGUMENTS = "<|tool_call_argument_begin|>"
_KIMI_ID = re.compile(rf"(?:functions\.)?({NAME.pattern}):[0-9]+")


def _read_kimi(cursor: Cursor, sink: Sink, functions: Mapping[str, Schema]) -> Reading[list[Call]]:
    calls: list[Call] = []
    while (label := (yield from _read_label(cursor, sink, _KIMI_BEGIN, _KIMI_ARGUMENTS))) is not None:
        found = _KIMI_ID.fullmatch(label.strip())
        arguments = yield from _read_json(cursor, sink, "{")
        try:
            strict_json(arguments)
        except ValueError:
            return []
        if not found or not (yield from cursor.take(sink, _KIMI_END)):
            return []
        calls.append((found[1], arguments.rstrip()))
        yield from cursor.space(sink)
        if not (yield from cursor.peek(_KIMI_BEGIN)):
            return calls
    return []


def _kimi_grammar(lark: LarkWriter, name: str, parameters: Schema) -> str:
    # The markers that can follow a call start alike. Forced, that start would rule out both their tokens.
    lark.allow_any_tokens()
    label = f"{literal(f'{_KIMI_BEGIN}functions.{name}:')} {regex('[0-9]{1,4}')}"
    return f"{label} {literal(_KIMI_ARGUMENTS)} {lark.json(as_arguments(parameters))} {literal(_KIMI_END)}"


def _kimi_id(prompt: str, name: str, index: int) -> str:
    """Returns an id in the model's form, since its template shows an earlier call's id and not its name."""
    return f"functions.{name}:{prompt.count(_KIMI_BEGIN) + index}"


KIMI_K2 = CallSyntax(
    "<|tool_calls_section_begin|>",
    "<|tool_calls_section_end|>",
    _read_kimi,
    _kimi_grammar,
    grouped=True,
    inner_markers=(_KIMI_BEGIN, _KIMI_ARGUMENTS, _KIMI_END),
    call_id=_kimi_id,
)


# What the readers share.


def _read_label(cursor: Cursor, sink: Sink, opening: str, closing: str) -> Reading[str | None]:
    """Reads the name between two pieces of markup, if they come next."""
    yield from cursor.space(sink)
    if not (yield from cursor.take(sink, opening)):
        return None
    pieces: list[str] = []
    yield from cursor.until(pieces.append, ">", "<", "\n")
    sink(name := "".join(pieces))
    return name if (yield from cursor.take(sink, closing)) and NAME.fullmatch(name) else None


def _read_json(cursor: Cursor, sink: Sink, *brackets: str) -> Reading[str]:
    """Reads up to the next tag, unchecked. Returns "" unless the text starts with one of the brackets."""
    pieces: list[str] = []
    yield from cursor.space(sink)
    if (yield from cursor.peek(*brackets)):
        yield from _pass_json(cursor, pieces.append)
    sink(text := "".join(pieces))
    return text


def _pass_json(cursor: Cursor, sink: Sink) -> Reading[None]:
    """Moves over JSON to the tag that follows it. Its strings can hold anything, tags too."""
    while (yield from cursor.until(sink, '"', "<")) == '"':
        yield from cursor.take(sink, '"')
        while (yield from cursor.until(sink, '"', "\\", "\n")) == "\\":
            yield from cursor.take(sink, "\\\\", '\\"', "\\")
        if not (yield from cursor.take(sink, '"')):
            return


def strict_json(text: str) -> Any:
    """Parses JSON, and raises ValueError for anything else, NaN included."""
    try:
        return json.loads(text, parse_constant=_refuse)
    except RecursionError as error:
        raise ValueError("The JSON is nested too deeply.") from error


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON.")


# Arguments between tags, in Qwen3-Coder and GLM. Strings have no quotes, so only the schema tells 123
# from "123".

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


def _read_value(cursor: Cursor, sink: Sink, tags: _ValueTags, values: AllowedValues) -> Reading[str | None]:
    """Reads a value after its opening tag, and returns it as JSON, or None if it is never closed."""
    pieces: list[str] = []
    yield from cursor.take(sink, tags.padding)
    bracket = yield from cursor.peek("[", "{")
    if bracket and {"[": "array", "{": "object"}[bracket] in values.other_types:
        yield from _pass_json(cursor, pieces.append)
    yield from cursor.until(pieces.append, tags.closing)
    sink(text := "".join(pieces))
    closed = yield from cursor.take(sink, tags.closing)
    return _as_json(text.removesuffix(tags.padding), values) if closed else None


def _as_object(arguments: Mapping[str, str]) -> str:
    return "{" + ", ".join(f"{_quoted(name)}: {value}" for name, value in arguments.items()) + "}"


def _as_json(text: str, values: AllowedValues) -> str:
    """Converts an unquoted value to JSON, as the type that its schema allows, or else as a string."""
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


def _arguments_rule(lark: LarkWriter, tags: _ValueTags, parameters: Schema) -> str:
    forms = branches(parameters, parameters)
    return lark.either([" ".join(_parameter_rules(lark, tags, form, parameters)) or '""' for form in forms])


def _parameter_rules(lark: LarkWriter, tags: _ValueTags, form: Schema, root: Schema) -> Iterator[str]:
    """Yields each parameter's rule, in the schema's order, so that none can come twice."""
    if beyond := sorted(form.keys() & {"minProperties", "maxProperties", "enum"}):
        raise ValueError(f"A call in XML cannot follow {beyond[0]}.")
    required = form.get("required", [])
    for name in dict.fromkeys([*form.get("properties", {}), *required]):
        if not NAME.fullmatch(name):
            raise ValueError(f"The parameter name {name!r} cannot be written in XML.")
        schema = property_of(form, name)
        options = list(_value_rules(lark, tags, schema, root, AllowedValues.of_property(root, name)))
        if options or name in required:
            tag = literal(tags.opening.format(name) + tags.padding)
            yield f"({tag} {lark.either(options)})" + "?" * (name not in required)


def _value_rules(
    lark: LarkWriter, tags: _ValueTags, schema: Schema, root: Schema, as_read: AllowedValues
) -> Iterator[str]:
    """Yields a rule for each form of a value and its closing tag. `_as_json` reads each back unchanged."""
    closing = tags.padding + tags.closing + tags.padding
    end = rf"\x{ord(closing[0]):02x}"
    values = AllowedValues.of(schema, root)
    words = [word for word, bare in _PYTHON_WORDS.items() if bare in values.words]
    for text in (*values.listed_strings, *words):
        if tags.closing not in text:
            yield literal(text + closing)
    if values.other_types:
        typed = {"allOf": [schema, {"type": sorted(values.other_types)}]}
        yield f"{lark.json(standalone(typed, root))} {literal(closing)}"
    for string in values.other_strings:
        excluded = [f"~{_LOOKALIKES[kind].replace('END', end)}" for kind in sorted(as_read.other_types)]
        if limits := [*_string_limits(string), *excluded]:
            text = " & ".join([text_without(tags.closing), *limits])
            yield lark.lazy(f"({text}) {literal(closing)}")
        else:
            yield f"{lark.lazy(f'{ANYTHING} {literal(tags.closing)}')} {literal(tags.padding)}"


def _string_limits(schema: Schema) -> Iterator[str]:
    if "minLength" in schema or "maxLength" in schema:
        yield f"/(?s:.){{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}/"
    if (pattern := schema.get("pattern")) is not None:
        # A schema's pattern is searched for, where a grammar's must match the whole.
        bare = re.sub(r"\[(\\.|[^]\\])*]|\\[^Az]", "", pattern)
        before = "" if "^" in bare or r"\A" in bare else ANYTHING
        after = "" if "$" in bare or r"\z" in bare else ANYTHING
        yield f"({before} {regex(pattern)} {after})"
