"""Reads JSON as models write it, and passes it on as valid JSON while it arrives.

Valid JSON passes unchanged, since re-encoding can change a number. Slips with only one meaning are mended:
Python's quotes and words, keys without quotes, trailing commas, raw newlines and stray backslashes.
Each reader returns a false value, and stops, where the text is beyond repair.
"""

import json
import re
from typing import Any

from hybridserve.text.parsers.cursor import Cursor, Reading, Sink, discard

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
"""Some templates print these values with Jinja's `string`, and so the models have learnt both spellings."""

_QUOTES = '"', "'"
_CLOSERS = {"{": "}", "[": "]"}
_MAX_DEPTH, _MAX_DIGITS = 200, 4000
"""Clients' JSON parsers have limits too, and Python's is a little over this many digits."""
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_NUMERALS, _WORD = re.compile(r"[-+.0-9eE]*"), re.compile(r"\w*")
_PLAIN = {'"': re.compile(r'[^"\\]*'), "'": re.compile(r"[^'\\]*")}
_NEEDS_ESCAPE = re.compile(r'["\x00-\x1f]')
_HEX_DIGITS = re.compile(r"[0-9a-fA-F]+")
SURROGATE = re.compile(r"[\ud800-\udfff]")


def strict_json(text: str) -> Any:
    """Parses JSON, and raises ValueError for anything else, NaN included."""
    try:
        return json.loads(text, parse_constant=_refuse)
    except RecursionError as error:
        raise ValueError("The JSON is nested too deeply.") from error


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON.")


def escaped(text: str) -> str:
    """Returns text as it stands between the quotes of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def read_value(cursor: Cursor, sink: Sink, *, outer_brackets: bool = True) -> Reading[bool]:
    """Reads one value. Without `outer_brackets`, the sink gets only what is between them."""
    closers: list[str] = []
    while True:
        if opener := (yield from cursor.take(*_CLOSERS, sink=sink if closers or outer_brackets else discard)):
            closers.append(_CLOSERS[opener])
            yield from cursor.space(sink)
        elif not (yield from _read_scalar(cursor, sink)):
            return False
        separated = bool(opener)
        while closers:
            comma: list[str] = []
            if not separated:
                yield from cursor.space(sink)
                separated = bool((yield from cursor.take(",", sink=comma.append)))
                yield from cursor.space(comma.append)
            shown = len(closers) > 1 or outer_brackets
            if not (yield from cursor.take(closers[-1], sink=sink if shown else discard)):
                break
            closers.pop()
            separated = False
        if not closers:
            return True
        if not separated or len(closers) > _MAX_DEPTH:
            return False
        sink("".join(comma))
        if closers[-1] == "}" and not (yield from _read_key(cursor, sink)):
            return False


def read_members(cursor: Cursor, sink: Sink) -> Reading[bool]:
    """Reads an object, or a string that holds one as in OpenAI's protocol. The sink gets no outer braces."""
    if (yield from cursor.peek("{")):
        return (yield from read_value(cursor, sink, outer_brackets=False))
    if not (yield from cursor.peek(*_QUOTES)):
        return (yield from read_word(cursor)) == "null"
    whole = False

    def read_inner(inner: Cursor) -> Reading[None]:
        nonlocal whole
        yield from inner.space()
        if (yield from inner.peek("{")) and not (yield from read_value(inner, sink, outer_brackets=False)):
            return
        yield from inner.space()
        whole = yield from inner.at_end()

    def feed(piece: str) -> None:
        # The halves of a surrogate pair come apart, so they stay escaped.
        inner.feed(SURROGATE.sub(lambda half: json.dumps(half[0])[1:-1], json.loads(f'"{piece}"')))

    inner = Cursor(read_inner)
    if not (yield from _read_string(cursor, feed)):
        return False
    inner.finish()
    return whole


def read_text(cursor: Cursor) -> Reading[str | None]:
    """Reads a string, and returns it decoded."""
    pieces: list[str] = []
    return json.loads(f'"{"".join(pieces)}"') if (yield from _read_string(cursor, pieces.append)) else None


def read_key(cursor: Cursor) -> Reading[str | None]:
    """Reads a key and its colon, and returns the key decoded."""
    pieces: list[str] = []
    if not (yield from _read_key(cursor, pieces.append)):
        return None
    return json.loads("".join(pieces).rpartition(":")[0])


def read_word(cursor: Cursor) -> Reading[str | None]:
    """Reads a number, a boolean or null, and returns it as JSON."""
    if word := (yield from cursor.take(*PYTHON_WORDS, *PYTHON_WORDS.values())):
        return PYTHON_WORDS.get(word, word)
    number = yield from cursor.run(_NUMERALS)
    return number if len(number) <= _MAX_DIGITS and _NUMBER.fullmatch(number) else None


def _read_scalar(cursor: Cursor, sink: Sink) -> Reading[bool]:
    if (yield from cursor.peek(*_QUOTES)):
        return (yield from _read_quoted(cursor, sink))
    if word := (yield from read_word(cursor)):
        sink(word)
    return bool(word)


def _read_key(cursor: Cursor, sink: Sink) -> Reading[bool]:
    if (yield from cursor.peek(*_QUOTES)):
        if not (yield from _read_quoted(cursor, sink)):
            return False
    elif word := (yield from cursor.run(_WORD)):
        sink(f'"{word}"')
    else:
        return False
    yield from cursor.space(sink)
    colon = yield from cursor.take(":", sink=sink)
    yield from cursor.space(sink)
    return bool(colon)


def _read_quoted(cursor: Cursor, sink: Sink) -> Reading[bool]:
    sink('"')
    if closed := (yield from _read_string(cursor, sink)):
        sink('"')
    return closed


def _read_string(cursor: Cursor, sink: Sink) -> Reading[bool]:
    """Reads a string in either kind of quotes. The sink gets what is between them, and no half escape."""
    if not (quote := (yield from cursor.take(*_QUOTES))):
        return False

    def plain(text: str) -> None:
        sink(escaped(text) if _NEEDS_ESCAPE.search(text) else text)

    has_strays = has_escapes = False
    while True:
        yield from cursor.over(_PLAIN[quote], plain)
        if (found := (yield from cursor.characters(1))) != "\\":
            # Beside a stray backslash, as in C:\users\new, nobody can tell what \n was meant to be.
            return found == quote and not (has_strays and has_escapes)
        escape = yield from cursor.attempt(_read_escape(cursor, python=quote == "'"))
        has_strays = has_strays or not escape
        has_escapes = has_escapes or escape in (r"\b", r"\f", r"\n", r"\r", r"\t", "\\\\")
        sink(escape or "\\\\")


def _read_escape(cursor: Cursor, *, python: bool) -> Reading[str | None]:
    """Reads what follows a backslash. Returns the escape as JSON writes it, or None if it is none."""
    letter = yield from cursor.characters(1)
    if letter and letter in '"\\/bfnrt':
        return "\\" + letter
    if letter == "'":
        return letter
    count = {"u": 4, "x": 2 * python, "U": 8 * python}.get(letter, 0)
    digits = yield from cursor.characters(count)
    if len(digits) < count or not _HEX_DIGITS.fullmatch(digits) or int(digits, 16) > 0x10FFFF:
        return None
    return f"\\u{digits}" if letter == "u" else json.dumps(chr(int(digits, 16)))[1:-1]
