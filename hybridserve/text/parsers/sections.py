"""Tool calls in a section of control tokens, each as an id, functions.f:0, and its arguments in JSON."""

import re
from collections.abc import Mapping

from hybridserve.text.grammars.lark import Rules, literal, regex
from hybridserve.text.grammars.schema import Schema, as_arguments
from hybridserve.text.parsers.cursor import Cursor, Reading, Sink
from hybridserve.text.parsers.tool_calls import NAME, Call, CallSyntax, read_json, read_label, strict_json

_BEGIN, _ARGUMENTS, _END = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"
_ID = re.compile(rf"(?:functions\.)?({NAME.pattern}):[0-9]+")


def _read(cursor: Cursor, sink: Sink, functions: Mapping[str, Schema]) -> Reading[list[Call]]:
    calls: list[Call] = []
    while (label := (yield from read_label(cursor, sink, _BEGIN, _ARGUMENTS))) is not None:
        found = _ID.fullmatch(label.strip())
        arguments = yield from read_json(cursor, sink, "{")
        try:
            strict_json(arguments)
        except ValueError:
            return []
        if not found or not (yield from cursor.take(sink, _END)):
            return []
        calls.append((found[1], arguments.rstrip()))
        yield from cursor.space(sink)
        if not (yield from cursor.peek(_BEGIN)):
            return calls
    return []


def _write(rules: Rules, name: str, parameters: Schema) -> str:
    # The markers that can follow a call start alike. Forced, that start would rule out both their tokens.
    rules.allow_any_tokens()
    label = f"{literal(f'{_BEGIN}functions.{name}:')} {regex('[0-9]{1,4}')}"
    return f"{label} {literal(_ARGUMENTS)} {rules.json(as_arguments(parameters))} {literal(_END)}"


def _numbered_id(prompt: str, name: str, index: int) -> str:
    """Templates show the model an earlier call's id and not its name, so the id takes the model's form."""
    return f"functions.{name}:{prompt.count(_BEGIN) + index}"


SYNTAX = CallSyntax(
    "<|tool_calls_section_begin|>",
    "<|tool_calls_section_end|>",
    _read,
    _write,
    grouped=True,
    inner_markers=(_BEGIN, _ARGUMENTS, _END),
    call_id=_numbered_id,
)
