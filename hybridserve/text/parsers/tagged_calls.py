"""Reads tool calls that have each argument between tags: Qwen3-Coder's and GLM's.

A value has no quotes and no escapes. So only its schema tells 123 from "123", and only what is around a tag
tells markup from a file that has such a tag in it. `grammars/arguments.py` ends values at the same places.

A closing tag ends a value if the next parameter or the call's end follows it. Any other is text. If none
comes, the value ends where one of the function's other parameters starts or the call is over. That is a
guess, which is not made after anything that may have been meant as the closing tag.
"""

import dataclasses
import json
import re
from collections.abc import Callable, Collection
from typing import NamedTuple

from hybridserve.text.grammars.schema import AllowedValues, parameter_names, type_of
from hybridserve.text.parsers import json_calls, loose_json
from hybridserve.text.parsers.call import CALL_CLOSE, CALL_OPEN, NAME, Call, skip_all, take_spaced
from hybridserve.text.parsers.cursor import Cursor, Reading, Sink, discard

_LABEL = re.compile(r"[^<>\n]*")
_IDENTIFIER = re.compile(r"\w[\w.:/-]*", re.ASCII)
_SPACE = r"[ \t\r\n]*"
_BRACKETS = {"[": "array", "{": "object"}
_TAIL_LENGTH = 80
_MISSPELT_CLOSER = re.compile(r"</?(param|arg_|invoke|function|tool_call)")
_MISSPELT_KEY = re.compile(r"""(?:\w+(?: name)?[=: ]+)?["']?([\w-]+)["']?""")
"""What stands in a tag such as <text> or <parameter name="text">."""
_NOT_IN_A_NAME = re.compile(r"""["'= ]""")


class Tags(NamedTuple):
    """A syntax's opening and closing tags."""

    function: tuple[str, str]
    key: tuple[str, str]
    value: tuple[str, str]
    padding: str
    """Before and after a value, and after its closing tag."""
    read_name: Callable[[Cursor], Reading[str | None]]
    """Reads the function's name, after its opening tag."""
    header: str
    """A regex for what lies between that tag and the first key's."""


def _read_label(cursor: Cursor, closing: str) -> Reading[str | None]:
    """Reads a name and the markup that closes it."""
    name = yield from cursor.run(_LABEL)
    return name if (yield from cursor.take(closing)) and NAME.fullmatch(name) else None


def _unquoted(name: str, known: Collection[str]) -> str:
    """Drops the quotes and spaces around a name, if that makes it a known one."""
    bare = name.strip("\"' ")
    return bare if name not in known and bare in known else name


def _read_glm_name(cursor: Cursor) -> Reading[str | None]:
    yield from cursor.space()
    name = yield from cursor.run(_LABEL)
    return name if NAME.fullmatch(name) else None


QWEN_TAGS = Tags(
    function=("<function=", "</function>"),
    key=("<parameter=", ">"),
    value=("", "</parameter>"),
    padding="\n",
    read_name=lambda cursor: _read_label(cursor, ">"),
    header=f"{_IDENTIFIER.pattern}>{_SPACE}",
)
GLM_TAGS = Tags(
    function=(CALL_OPEN, CALL_CLOSE),
    key=("<arg_key>", "</arg_key>"),
    value=("<arg_value>", "</arg_value>"),
    padding="",
    read_name=_read_glm_name,
    header=rf"{_SPACE}{_IDENTIFIER.pattern}(\n{_SPACE})?",
)


def read_qwen(cursor: Cursor, call: Call) -> Reading[bool]:
    """Reads <function=f><parameter=x>1</parameter></function>, which has a line for each part."""
    if not (yield from take_spaced(cursor, QWEN_TAGS.function[0])):
        return (yield from json_calls.read_object(cursor, call))  # as the family's earlier models wrote it
    name = yield from QWEN_TAGS.read_name(cursor)
    if name is None:
        return False
    as_in_template = not call.bare and (yield from cursor.peek("\n"))
    if not (as_in_template or (yield from cursor.look(_take_body(cursor, QWEN_TAGS)))):
        return False
    return (yield from _ArgumentsReader(cursor, call, QWEN_TAGS, _unquoted(name, call.functions)).read())


def read_glm(cursor: Cursor, call: Call) -> Reading[bool]:
    """Reads f<arg_key>x</arg_key><arg_value>1</arg_value>."""
    if (yield from cursor.look(take_spaced(cursor, "{"))):
        return (yield from json_calls.read_object(cursor, call))
    name = yield from GLM_TAGS.read_name(cursor)
    if name is None:
        return False
    name = _unquoted(name, call.functions)
    offered = name in call.functions
    # Nothing marks the name, so prose between the tags would otherwise pass for one.
    if not (offered or _IDENTIFIER.fullmatch(name)):
        return False
    if not (
        (yield from cursor.look(_take_body(cursor, GLM_TAGS))) or (offered and (yield from cursor.at_end()))
    ):
        return False
    return (yield from _ArgumentsReader(cursor, call, GLM_TAGS, name).read())


def close(cursor: Cursor, closing: str) -> Reading[bool]:
    yield from take_spaced(cursor, QWEN_TAGS.function[1])
    if (yield from cursor.look(take_spaced(cursor, "}", "]", ","))):
        return (yield from json_calls.close_object(cursor, closing))
    yield from skip_all(cursor, closing)
    return False


def _take_body(cursor: Cursor, tags: Tags) -> Reading[str | None]:
    """Moves over the tag that follows a function's name in a call, and not in prose that mentions one."""
    return take_spaced(cursor, tags.key[0], tags.function[1])


def _fits(scalar: float | None, values: AllowedValues) -> bool:
    """Whether a number, a boolean or null is read as such, rather than as a string."""
    if "string" in values.types:
        return values.allows_scalar(scalar)  # so the version 1.10 is no integer
    return scalar is None or type_of(scalar) in values.other_types  # models write null for "none given"


@dataclasses.dataclass
class _Value:
    """What is known of the value that is being read."""

    name: str
    padded: bool
    """Whether it starts on a line of its own."""
    tail: str = ""
    has_key: bool = False
    """Whether a parameter's opening tag has been taken for its text."""
    has_closer: bool = False
    """The same for a closing tag."""

    @property
    def starts_line(self) -> bool:
        """Where a value has lines of its own, so has the markup. A tag within a line is then text."""
        return not self.padded or self.tail.endswith("\n")

    @property
    def may_lack_closer(self) -> bool:
        """Whether it has some text, and nothing that may have been meant as its closing tag."""
        last_line = self.tail.rstrip().rpartition("\n")[2]
        misspelt = _MISSPELT_CLOSER.search(last_line) or last_line.endswith(f"</{self.name}>")
        return bool(last_line) and not (self.has_closer or misspelt)


class _ArgumentsReader:
    """Reads one call's arguments, up to its closing tag."""

    def __init__(self, cursor: Cursor, call: Call, tags: Tags, function: str) -> None:
        call.start(function)
        self._cursor, self._call, self._tags = cursor, call, tags
        self._schema = call.functions.get(function, {})
        self._declared, self._required = parameter_names(self._schema)
        self._given: dict[str, str] = {}
        self._guessed = False
        """Whether a tag was missing, or was taken for text. Then a missing argument shows a wrong guess."""
        self._suspected: set[str] = set()
        """Parameters whose misspelt tags may be in another's value. The call is whole only if they come."""
        self._end_unclear = False
        """Whether tags that end the call were taken for text, but may have been repeated or early instead."""
        self._closer_stem = tags.value[1].removesuffix(">")
        self._value = _Value("", padded=False)

    def read(self) -> Reading[bool]:
        cursor, call, tags = self._cursor, self._call, self._tags
        while name := (yield from cursor.attempt(self._read_key())):
            if name in self._given:
                again: list[str] = []
                # Of two values that differ, either may be the wrong one.
                if (
                    not (yield from self._read_value(name, again.append))
                    or "".join(again) != self._given[name]
                ):
                    return False
                continue
            call.write(f'{", " if self._given else ""}"{loose_json.escaped(name)}": ')
            start = len(call.pieces)
            if not (yield from self._read_value(name, call.write)):
                return False
            self._given[name] = "".join(call.pieces[start:])
        if not (yield from cursor.look(take_spaced(cursor, tags.function[1], CALL_CLOSE))):
            if not (yield from cursor.look(self._call_is_over())):
                return False
            self._guessed = True
        elif (yield from cursor.glance(self._key_follows_the_end())):
            return False
        due = self._suspected | (self._required if self._guessed else set())
        return due <= self._given.keys() and not self._end_unclear

    def _key_follows_the_end(self) -> Reading[str | None]:
        closed = yield from take_spaced(self._cursor, QWEN_TAGS.function[1])
        return closed and (yield from take_spaced(self._cursor, self._tags.key[0]))

    def _read_key(self) -> Reading[str | None]:
        cursor, tags = self._cursor, self._tags
        if not (yield from take_spaced(cursor, tags.key[0])):
            return None
        if (name := (yield from _read_label(cursor, tags.key[1]))) is None:
            return None
        name = _unquoted(name, self._declared)
        if not self._is_declared(name) and _NOT_IN_A_NAME.search(name):
            return None  # as in <parameter=path=a.txt>
        if tags.value[0]:
            yield from take_spaced(cursor, tags.value[0])  # GLM sometimes drops it
        return name

    def _read_value(self, name: str, sink: Sink) -> Reading[bool]:
        """Reads a value and its closing tag, and passes it on as the type that its schema allows."""
        cursor, values = self._cursor, AllowedValues.of_property(self._schema, name)
        self._value = value = _Value(name, padded=bool((yield from cursor.take(self._tags.padding))))
        if values.other_types:
            start, typed = cursor.position, _TypedValue(sink, may_be_string=bool(values.other_strings))
            if (yield from cursor.holding(self._read_typed(values, typed))):
                typed.release()
                return True
            if typed.released or (self._guessed and "string" not in values.types):
                return False
            cursor.go_back(start)
        # Text goes to the tool even where its schema wants another type, but not text with markup in it.
        return (yield from self._read_string(sink)) and ("string" in values.types or not value.has_closer)

    def _read_typed(self, values: AllowedValues, typed: "_TypedValue") -> Reading[bool]:
        """Reads a value that is not a string. Where a string is allowed, it must be exactly JSON."""
        cursor, exact, start = self._cursor, bool(values.other_strings), self._cursor.position
        if not exact:
            yield from cursor.space()
        if bracket := (yield from cursor.peek(*_BRACKETS)):
            if _BRACKETS[bracket] not in values.other_types:
                return False
            if not (yield from loose_json.read_value(cursor, typed.write)):
                return False
            if exact and typed.text != cursor.since(start):
                return False
        elif (word := (yield from loose_json.read_word(cursor))) and _fits(json.loads(word), values):
            typed.write(word)
        else:
            return False
        if not typed.released and cursor.since(start) in values.listed_strings:
            return False
        if not exact:
            yield from cursor.space()
        yield from cursor.take(self._tags.padding)
        self._value.tail = cursor.since(start)[-_TAIL_LENGTH:] + ("" if exact else "\n")
        return (yield from self._end_value())

    def _read_string(self, sink: Sink) -> Reading[bool]:
        cursor, tags, value = self._cursor, self._tags, self._value
        value.tail, held = "\n" if value.padded else "", ""

        def add(text: str) -> None:
            nonlocal held
            value.tail = (value.tail + text[-_TAIL_LENGTH:])[-_TAIL_LENGTH:]
            body = text.removesuffix(tags.padding)
            sink(loose_json.escaped(held + body))
            held = text[len(body) :]

        sink('"')
        while tag := (
            yield from cursor.until(add, self._closer_stem, tags.key[0], *tags.function, CALL_CLOSE)
        ):
            if (yield from self._end_value()):
                sink('"')
                return True
            if tag == tags.key[0] and (yield from cursor.look(self._next_key_follows())):
                return False  # this value's closing tag is missing, or was one of those taken for text
            if tag == tags.function[0] and (yield from cursor.look(self._read_header())):
                # The value has a call in it, whose tags are all text.
                yield from cursor.until(add, tag := tags.function[1])
                value.has_closer = True
            value.has_key = value.has_key or tag == tags.key[0]
            if (yield from cursor.peek(tags.value[1])):
                value.has_closer = True
                if value.starts_line and (name := (yield from cursor.look(self._read_misspelt_key()))):
                    self._suspected |= {name} & self._declared
            self._guessed = self._guessed or value.has_key or value.has_closer
            yield from cursor.take(tag, sink=add)
        return False

    def _read_misspelt_key(self) -> Reading[str | None]:
        """Moves over a value's closing tag, and returns the name in whatever tag comes next."""
        cursor = self._cursor
        yield from cursor.take(self._tags.value[1])
        yield from cursor.space()
        yield from cursor.take("<")
        found = _MISSPELT_KEY.fullmatch((yield from cursor.run(_LABEL)))
        return found[1] if found and (yield from cursor.peek(">", self._tags.key[1])) else None

    def _end_value(self) -> Reading[bool]:
        """Whether the value ends here. If so, this moves over its closing tag."""
        cursor = self._cursor
        if (yield from cursor.attempt(self._take_closer())):
            return True
        if not self._value.may_lack_closer:
            return False
        if (yield from cursor.peek(self._tags.function[1], CALL_CLOSE)):
            ends = not self._call.enforced and (yield from cursor.look(self._call_is_over()))
        else:
            ends = yield from cursor.look(self._next_key_follows())
        self._guessed = self._guessed or ends
        return ends

    def _take_closer(self) -> Reading[bool]:
        cursor = self._cursor
        if not (yield from cursor.take(self._tags.value[1])):
            misspelt = (
                not self._call.enforced
                and self._value.starts_line
                and (yield from cursor.take(self._closer_stem))
            )
            if not (misspelt and ((yield from cursor.take("/>")) or (yield from cursor.peek("\n")))):
                return False
        return (yield from cursor.look(self._markup_follows()))

    def _markup_follows(self) -> Reading[bool]:
        """Whether the call goes on as it should after a value's closing tag."""
        cursor, tags, value, enforced = self._cursor, self._tags, self._value, self._call.enforced
        if (value.starts_line and not (enforced and value.padded)) or (yield from cursor.peek("\n")):
            yield from cursor.space()
            if (yield from cursor.peek(tags.key[0])):
                # After one quoted parameter, the next is quoted too unless it is the function's own.
                return not value.has_key or self._is_declared((yield from self._read_key()))
            complete = all(name in self._given or name == value.name for name in self._required)
            if (enforced or complete) and (yield from cursor.peek(tags.function[1])):
                looks_on = self._call.may_wait and not enforced
                return not (looks_on and (yield from cursor.glance(self._closes_again())))
        return not enforced and (yield from self._call_is_over())

    def _closes_again(self) -> Reading[bool]:
        """Whether the text after the call's closing tags closes a value before it opens another call."""
        cursor, tags = self._cursor, self._tags
        inner = key, closer = tags.key[0], tags.value[1]
        yield from skip_all(cursor, tags.function[1], CALL_CLOSE)
        yield from cursor.space()
        unclear = bool((yield from cursor.peek(closer)))
        while (tag := (yield from cursor.until(discard, *inner, CALL_OPEN, tags.function[0]))) in inner:
            yield from cursor.take(*inner)
            unclear = unclear or tag == key
            if tag == closer and (yield from _take_body(cursor, tags)):
                self._end_unclear = self._end_unclear or unclear
                return True
        return False

    def _next_key_follows(self) -> Reading[bool]:
        """Whether another of the function's parameters starts here, on a new line if this value did."""
        cursor, value = self._cursor, self._value
        if not (yield from cursor.peek(self._tags.key[0])):
            return False
        name = yield from self._read_key()
        if not self._is_declared(name) or name in self._given or name == value.name:
            return False
        if value.padded and not ((yield from cursor.take("\n")) or value.starts_line):
            return False
        return not (value.padded and (yield from cursor.peek(self._tags.value[1])))

    def _call_is_over(self) -> Reading[bool]:
        """Whether only the call's closing tags, if even those, come before the next call or the end."""
        cursor, function = self._cursor, self._tags.function
        yield from take_spaced(cursor, function[1])
        yield from take_spaced(cursor, CALL_CLOSE)
        if function[0] != CALL_OPEN:
            yield from take_spaced(cursor, CALL_OPEN)
        yield from cursor.space()
        return (yield from cursor.at_end()) or (yield from self._read_header()) in self._call.functions

    def _read_header(self) -> Reading[str | None]:
        """Returns the function's name, if a call starts here."""
        cursor, tags = self._cursor, self._tags
        name = (yield from cursor.take(tags.function[0])) and (yield from tags.read_name(cursor))
        named = name and _IDENTIFIER.fullmatch(name)
        return name if named and (yield from _take_body(cursor, tags)) else None

    def _is_declared(self, name: str | None) -> bool:
        return name is not None and (name in self._declared or not self._declared)


class _TypedValue:
    """Holds a value's JSON while the value may yet turn out to be a string."""

    def __init__(self, sink: Sink, *, may_be_string: bool) -> None:
        self._sink, self._may_be_string = sink, may_be_string
        self._held: list[str] = []
        self.released = False

    @property
    def text(self) -> str:
        return "".join(self._held)

    def write(self, text: str) -> None:
        self._held.append(text)
        # Something like [a, b] goes to the tool as a string, so that its error can tell the model.
        if self.released or (not self._may_be_string and text.startswith(('"', ","))):
            self.release()

    def release(self) -> None:
        self._sink(self.text)
        self._held.clear()
        self.released = True
