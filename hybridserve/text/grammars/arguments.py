"""Writes the grammar of a tool call's arguments, as JSON or between tags, in any order.

llguidance's JSON has keys in the schema's order, so a model that wrote a later key first would lose the
earlier ones. Here a rule's parameter has a bit for each key that has been written.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from hybridserve.text.grammars.closing import closed
from hybridserve.text.grammars.lark import ANYTHING, LarkWriter, literal, regex, text_without
from hybridserve.text.grammars.schema import (
    COMBINERS,
    TYPES,
    AllowedValues,
    Schema,
    as_arguments,
    branches,
    property_of,
    standalone,
    target_of,
)
from hybridserve.text.parsers.call import NAME
from hybridserve.text.parsers.loose_json import PYTHON_WORDS
from hybridserve.text.parsers.tagged_calls import Tags

_BITS = 64


class _Member(NamedTuple):
    """The rule of one key and its value."""

    rule: str
    required: bool
    reopened: tuple[str, str] | None = None
    """Rules for the key with a closed string, and for more of that string if no required key is missing."""


def _any_order(lark: LarkWriter, members: list[_Member], separator: str, end: str, *extras: str) -> str:
    """Returns a rule for members and then `end`. Each comes once, and `extras` any number of times.

    Past the first 64, required members come last and in order, and nothing stops an optional one repeating.
    """
    members = sorted(members, key=lambda member: not member.required)
    tracked, rest = members[:_BITS], members[_BITS:]
    free = [*extras, *(member.rule for member in rest if not member.required)]
    ending = " ".join([*(f"{separator} {member.rule}" for member in rest if member.required), end])
    if not (tracked or free):
        return ending
    required = sum(member.required for member in tracked)
    complete = f"%if is_ones([0:{required}])" if required else ""
    some_left = "" if free else f"%if not(is_ones([0:{len(tracked)}]))"

    one, after = lark.new_name(), lark.new_name()
    options = [f"{rule} {after}::_" for rule in free]
    for bit, member in enumerate(tracked):
        options.append(f"{member.rule} {after}::set_bit({bit}) %if bit_clear({bit})")
        if member.reopened:
            (head, more), tail = member.reopened, lark.new_name()
            lark.define(f"{tail}::_", [f"{more} {after}::_ {complete}"])
            options.append(f"{head} {tail}::set_bit({bit}) %if bit_clear({bit})")
    lark.define(f"{one}::_", options)
    lark.define(f"{after}::_", [f"{ending} {complete}", f"{separator} {one}::_ {some_left}"])
    return lark.either([f"{one}::0x0", *([] if required else [end])])


# JSON.

_COMMA, _COLON = "/, ?/", "/: ?/"
_PLAIN_KEY = r'/"[^"\\\x00-\x1f]*"/'
_OF_CONTAINERS = frozenset(
    {"properties", "required", "additionalProperties", "items", "minItems", "maxItems"}
)
_OF_SCALARS = frozenset(
    {"minLength", "maxLength", "pattern", "format", "multipleOf"}
    | {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
)
_INTRICATE = frozenset(
    {"const", "enum", "patternProperties", "minProperties", "maxProperties", "prefixItems", "additionalItems"}
)
_NOTES = "title", "description", "default", "examples", "$defs", "definitions"


def json_arguments(lark: LarkWriter, parameters: Schema) -> str:
    schema = as_arguments(parameters)
    try:
        standalone(schema, schema)
    except (ValueError, RecursionError):  # only llguidance can follow these references
        return lark.json(schema)
    return _JsonRules(lark, schema).root(frozenset({"object"}))


class _JsonRules:
    """Writes a schema's plain objects and arrays as rules, and leaves all else in it to llguidance."""

    def __init__(self, lark: LarkWriter, schema: Schema) -> None:
        self._lark, self._root = lark, closed(schema)

    def root(self, types: frozenset[str]) -> str:
        return self._value(self._root, types)

    def _value(self, node: Any, types: frozenset[str] = frozenset(TYPES)) -> str:
        """Returns the rule of the node's values that have one of these types."""
        node = node if isinstance(node, Mapping) else {}
        keys = node.keys() & (COMBINERS | _OF_CONTAINERS | _OF_SCALARS | _INTRICATE)
        types &= self._types(node)
        if keys == {"$ref"} and "integer" not in node.get("type", ()):
            return self._reference(node["$ref"], types)
        if len(keys) == 1 and keys <= COMBINERS - {"$ref"} and "integer" not in node.get("type", ()):
            (key,) = keys
            if key != "allOf" or len(node[key]) == 1:
                return self._lark.either(
                    self._value(each, types) for each in node[key] if types & self._types(each)
                )
        options = []
        if not keys & (COMBINERS | _INTRICATE):
            if "object" in types and node.get("properties"):
                options.append(self._object(node))
                types -= {"object"}
            if "array" in types and isinstance(node.get("items"), Mapping) and node.get("maxItems") != 0:
                options.append(self._array(node))
                types -= {"array"}
        return self._lark.either([*options, *([self._whole(node, types)] if types else [])])

    def _types(self, node: Any) -> set[str]:
        return AllowedValues.of(node, self._root).types

    def _reference(self, reference: str, types: frozenset[str]) -> str:
        target = target_of(reference, self._root)
        return self._lark.recursive((self, reference, types), lambda: [self._value(target, types)])

    def _object(self, node: Schema) -> str:
        properties, others = node["properties"], node.get("additionalProperties", {})
        required, members, keys = dict.fromkeys(node.get("required", ())), [], []
        for name in {**properties, **required}:
            keys.append(key := literal(json.dumps(name, ensure_ascii=False)))
            if name in required or self._types(properties[name]):
                value = self._value(properties.get(name, others))
                members.append(_Member(f"{key} {_COLON} {value}", name in required))
        extras = []
        if self._types(others):
            key = self._lark.terminal(f"{_PLAIN_KEY} & ~({' | '.join(keys)})")
            extras.append(f"{key} {_COLON} {self._value(others)}")
        return f"{literal('{')} {_any_order(self._lark, members, _COMMA, literal('}'), *extras)}"

    def _array(self, node: Schema) -> str:
        item, least, most = self._value(node["items"]), int(node.get("minItems", 0)), node.get("maxItems")
        more = f"({_COMMA} {item}){{{max(least - 1, 0)},{'' if most is None else int(most) - 1}}}"
        return f"{literal('[')} ({item} {'' if most == 1 else more}){'' if least else '?'} {literal(']')}"

    def _whole(self, node: Schema, types: frozenset[str]) -> str:
        bare = {key: value for key, value in node.items() if key not in _NOTES}  # so that tools share rules
        return self._lark.exact_json(standalone({"allOf": [bare, {"type": sorted(types)}]}, self._root))


# Between tags. Each rule here starts after the `<` of its first tag and ends with that of the next, since
# only what follows a closing tag shows whether it has closed a value.

_SPACE = r"/[ \t\r\n]/"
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


def tagged_arguments(lark: LarkWriter, tags: Tags, parameters: Schema) -> str:
    """Returns the rule of a call's arguments and of the tag that closes its function."""
    rules, end = _TaggedRules(lark, tags, parameters), literal(tags.function[1].removeprefix("<"))
    forms = [
        _any_order(lark, list(rules.members(form)), "", end) for form in branches(parameters, parameters)
    ]
    return f"{literal('<')} {lark.either(forms)}"


class _TaggedRules:
    """Writes the rules of values that `parsers/tagged_calls.py` reads back unchanged."""

    def __init__(self, lark: LarkWriter, tags: Tags, root: Schema) -> None:
        self._lark, self._tags, self._root = lark, tags, root
        self._closer = tags.value[1] + tags.padding

    def members(self, form: Schema) -> Iterator[_Member]:
        if beyond := sorted(form.keys() & {"minProperties", "maxProperties", "enum"}):
            raise ValueError(f"A call in XML cannot follow {beyond[0]}.")
        tags, required = self._tags, dict.fromkeys(form.get("required", ()))
        for name in {**form.get("properties", {}), **required}:
            if not NAME.fullmatch(name):
                raise ValueError(f"The parameter name {name!r} cannot be written in XML.")
            schema = property_of(form, name)
            values, as_read = (
                AllowedValues.of(schema, self._root),
                AllowedValues.of_property(self._root, name),
            )
            options = list(self._values(schema, values, as_read))
            if options or name in required:
                tag = literal(
                    tags.key[0].removeprefix("<") + name + tags.key[1] + tags.value[0] + tags.padding
                )
                reopened = None
                if tags.padding and any(not list(_string_limits(each)) for each in values.other_strings):
                    more = self._more_text(f"& ({literal('/')} {ANYTHING})")
                    reopened = f"{tag} {self._text(self._excluded(as_read))}", more
                yield _Member(f"{tag} {self._lark.either(options)}", name in required, reopened)

    def _excluded(self, as_read: AllowedValues) -> list[str]:
        end = r"[\n<]" if self._tags.padding else "<"
        return [f"~{_LOOKALIKES[kind].replace('END', end)}" for kind in sorted(as_read.other_types)]

    def _values(self, schema: Any, values: AllowedValues, as_read: AllowedValues) -> Iterator[str]:
        """Yields a rule for each form of a value and its closing tag."""
        lark, tags = self._lark, self._tags
        closing = f"{tags.padding}{self._closer}<"
        words = [word for word, bare in PYTHON_WORDS.items() if bare in values.words]
        for text in (*values.listed_strings, *words):
            if self._closer not in text:
                yield literal(text + closing)
        if values.other_types:
            rules = _JsonRules(lark, standalone(schema if isinstance(schema, Mapping) else {}, self._root))
            yield f"{rules.root(frozenset(values.other_types))} {literal(closing)}"
        excluded = self._excluded(as_read)
        for string in values.other_strings:
            if limits := list(_string_limits(string)):
                text = " & ".join([text_without(self._closer), *limits, *excluded])
                yield lark.lazy(f'({text}) {literal(tags.padding + self._closer)} {_SPACE}{{0,8}} "<"')
            else:
                yield self._text(excluded)

    def _text(self, excluded: list[str]) -> str:
        """Returns the rule of any string that does not start as one of the excluded."""
        return self._stretch("".join(f" & {each}" for each in excluded), first=True)

    def _more_text(self, condition: str = "") -> str:
        """Returns the rule of the rest of a string, after a closing tag and a `<` that were part of it."""
        tags = self._tags
        markup = " | ".join(literal(tag.removeprefix("<")) for tag in (tags.key[0], tags.function[1]))
        return self._stretch(f"& ~(({markup}) {ANYTHING}) {condition}", first=False)

    def _stretch(self, condition: str, *, first: bool) -> str:
        """Returns the rule of text up to a closing tag and the next `<`, after which the text may go on."""
        lark, tags, closer = self._lark, self._tags, literal(self._closer)

        def up_to(ending: str) -> str:
            return lark.lazy(f"({ending}) {condition}")

        def options() -> Iterator[str]:
            ends = [] if first else [f"{literal(self._closer.removeprefix('<'))} {_SPACE}*"]
            if tags.padding:
                # On a line of its own, the tag ends the value. Otherwise a model that wants to end the call
                # too early would write on in the value, and not the required parameter.
                yield up_to(f'({ANYTHING} "\\n"){"?" * first} {closer} "<"')
                ends += f"({ANYTHING} /[^\\n]/){'?' * (not first)} {closer}", f"{ANYTHING} {closer} {_SPACE}+"
            else:
                ends.append(f"{ANYTHING} {closer} {_SPACE}*")
            yield f"""{up_to(f'({" | ".join(ends)}) "<"')} {self._more_text()}?"""
            # The value has a call in it, whose tags are all text.
            header = f"{literal(tags.function[0])} {regex(tags.header)} {literal(tags.key[0])}"
            rest = lark.lazy(f"{ANYTHING} {literal(tags.function[1])}")
            yield f"{up_to(f'{ANYTHING} {header}')} {rest} {self._more_text()}"

        return lark.recursive((tags, condition, first), options)


def _string_limits(schema: Schema) -> Iterator[str]:
    if "minLength" in schema or "maxLength" in schema:
        yield f"/(?s:.){{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}/"
    if (pattern := schema.get("pattern")) is not None:
        # A schema's pattern is searched for, where a grammar's must match the whole.
        bare = re.sub(r"\[(\\.|[^]\\])*]|\\[^Az]", "", pattern)
        before = "" if "^" in bare or r"\A" in bare else ANYTHING
        after = "" if "$" in bare or r"\z" in bare else ANYTHING
        yield f"({before} {regex(pattern)} {after})"
