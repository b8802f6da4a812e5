"""Reads tool calls whose arguments are JSON: Hermes's, Nemotron's and Kimi's."""

import re

from hybridserve.text.parsers import loose_json
from hybridserve.text.parsers.call import NAME, Call, skip_all, take_spaced
from hybridserve.text.parsers.cursor import Cursor, Reading, discard

# Hermes and Nemotron: {"name": "f", "arguments": {"x": 1}}, alone or in a list.

_FENCE = "```"
_LANGUAGE = re.compile(r"\w*")
_ARGUMENTS_KEYS = "arguments", "parameters"
_OTHER_KEYS = "id", "type", "index"
"""What OpenAI's protocol has beside a call's name. Any other key may be a misplaced argument."""


def read_object(cursor: Cursor, call: Call) -> Reading[bool]:
    yield from _skip_fence(cursor)
    yield from take_spaced(cursor, "[")
    if not (yield from take_spaced(cursor, "{")):
        return False
    has_arguments = misplaced = False
    while True:
        yield from cursor.space()
        key = yield from loose_json.read_key(cursor)
        if key == "name":
            name = yield from loose_json.read_text(cursor)
            if name is None or not NAME.fullmatch(name) or call.name not in (None, name):
                return False
            call.start(name)
        elif key in _ARGUMENTS_KEYS:
            if has_arguments or not (yield from loose_json.read_members(cursor, call.write)):
                return False
            has_arguments, misplaced = True, False
        elif key is not None and (yield from loose_json.read_value(cursor, discard)):
            misplaced = misplaced or key not in _OTHER_KEYS
        else:
            return False
        if not (yield from take_spaced(cursor, ",")) or (yield from cursor.look(take_spaced(cursor, "}"))):
            break
    closed = yield from take_spaced(cursor, "}")
    if misplaced or not (closed or has_arguments):
        return False
    return (yield from cursor.look(_json_ends(cursor, object_may_follow=has_arguments)))


def close_object(cursor: Cursor, closing: str) -> Reading[bool]:
    yield from skip_all(cursor, "}")
    if (yield from cursor.attempt(_another_object(cursor))):
        return True
    yield from skip_all(cursor, "}", "]", ",", _FENCE)
    yield from skip_all(cursor, closing)
    return False


def _another_object(cursor: Cursor) -> Reading[bool]:
    yield from take_spaced(cursor, ",")
    return bool((yield from cursor.look(take_spaced(cursor, "{"))))


def _json_ends(cursor: Cursor, *, object_may_follow: bool) -> Reading[bool]:
    """Whether the JSON is over. If it goes on, a quote or a brace too many has closed the arguments early.

    An object that follows is the next call only if `object_may_follow`. Otherwise it may be the arguments.
    """
    yield from skip_all(cursor, "}")
    if (yield from take_spaced(cursor, ",")):
        return bool((yield from take_spaced(cursor, "{", "]", "<")))
    yield from cursor.space()
    if (yield from cursor.peek("{")):
        return object_may_follow
    return bool((yield from cursor.peek("<", "]", "`"))) or (yield from cursor.at_end())


def _skip_fence(cursor: Cursor) -> Reading[None]:
    if (yield from take_spaced(cursor, _FENCE)):
        yield from cursor.over(_LANGUAGE, discard)


# Kimi: a section of control tokens, in which each call is an id, functions.f:0, and its arguments in JSON.

KIMI_BEGIN, KIMI_END = "<|tool_call_begin|>", "<|tool_call_end|>"
KIMI_ARGUMENTS = "<|tool_call_argument_begin|>"
_KIMI_LABEL = re.compile(r"[^<>{\n]*")
_KIMI_ID = re.compile(rf"(?:functions\.)?({NAME.pattern}):[0-9]+")


def read_kimi(cursor: Cursor, call: Call) -> Reading[bool]:
    if not (yield from take_spaced(cursor, KIMI_BEGIN)):
        return False
    yield from cursor.space()
    label = (yield from cursor.run(_KIMI_LABEL)).strip()
    found = _KIMI_ID.fullmatch(label)
    name = found[1] if found else label.removeprefix("functions.")
    yield from cursor.space()
    if not (found or name in call.functions) or not (yield from cursor.peek(KIMI_ARGUMENTS, KIMI_END, "{")):
        return False
    call.start(name)
    yield from cursor.take(KIMI_ARGUMENTS)
    yield from _skip_fence(cursor)
    yield from cursor.space()
    if (yield from cursor.peek(KIMI_END)):
        return True
    whole = yield from loose_json.read_members(cursor, call.write)
    return whole and (yield from cursor.look(_json_ends(cursor, object_may_follow=False)))


def close_kimi(cursor: Cursor, closing: str) -> Reading[bool]:
    yield from skip_all(cursor, "}", _FENCE, KIMI_END)
    if (yield from cursor.look(take_spaced(cursor, KIMI_BEGIN))):
        return True
    yield from skip_all(cursor, closing)
    return False
