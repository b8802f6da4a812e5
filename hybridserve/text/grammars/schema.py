"""Inspects the JSON schemas of tools: which types a value may have, and what a grammar can enforce."""

import contextlib
import dataclasses
import itertools
import json
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import Any

type Schema = Mapping[str, Any]

TYPES = "null", "boolean", "number", "string", "array", "object"
_OTHER_TYPE_NAMES = {
    **dict.fromkeys(("integer", "int", "float"), "number"),
    "none": "null",
    "bool": "boolean",
    "str": "string",
    "list": "array",
    "dict": "object",
}
"""Tools that are written by hand often have Python's names for types, or Gemini's in capitals."""
COMBINERS = frozenset({"$ref", "allOf", "anyOf", "oneOf"})
_PLAIN_LIMITS = "type", "enum", "const", "required", "$ref", "minimum", "maximum", "minItems", "maxItems"
_PLAIN_PARTS = "allOf", "anyOf", "oneOf", "items", "additionalProperties"
_PLAIN_GROUPS = "properties", "$defs", "definitions"
_MAX_STEPS = 2000
"""Limits the work, since references can be circular or expand into billions of branches."""


@dataclasses.dataclass(frozen=True)
class AllowedValues:
    """The values that a schema allows, as strings and as other types."""

    listed_strings: list[str]
    other_strings: list[Schema]
    other_types: set[str]
    words: set[str]
    """The allowed ones of "true", "false" and "null"."""
    forms: list[Schema]

    @property
    def types(self) -> set[str]:
        return self.other_types | ({"string"} if self.listed_strings or self.other_strings else set())

    def allows_scalar(self, value: float | None) -> bool:
        """Whether a number, a boolean or null is allowed, by its type and any `enum`."""

        def allows(form: Schema) -> bool:
            if "enum" in form:
                return any(each == value and type_of(each) == type_of(value) for each in form["enum"])
            named = form.get("type", TYPES)
            only_whole = "integer" in named and "number" not in named
            return type_of(value) in _types_of(form) and not (only_whole and isinstance(value, float))

        return any(map(allows, self.forms))

    @classmethod
    def of(cls, schema: Any, root: Schema) -> "AllowedValues":
        values = cls([], [], set(), set(), branches(schema, root))
        for branch in values.forms:
            types = _types_of(branch)
            if "enum" in branch:
                samples = [value for value in branch["enum"] if type_of(value) in types]
                values.listed_strings.extend(value for value in samples if isinstance(value, str))
                types = set(map(type_of, samples))
            else:
                samples = [value for value in (True, False, None) if type_of(value) in types]
                values.other_strings.extend([branch] * ("string" in types))
            values.other_types.update(types - {"string"})
            values.words.update(json.dumps(value) for value in samples if isinstance(value, bool | None))
        return values

    @classmethod
    def of_property(cls, root: Schema, name: str) -> "AllowedValues":
        """Returns what a parameter allows, which is anything if its schema is faulty or missing."""
        try:
            forms = branches(root, root)
            declaring = [form for form in forms if name in form.get("properties", {})]
            return cls.of({"anyOf": [property_of(form, name) for form in declaring or forms]}, root)
        except (ValueError, TypeError, AttributeError):
            return cls.of({}, {})


def parameter_names(root: Schema) -> tuple[set[str], set[str]]:
    """Returns the names that a function declares, and those that every call needs."""
    try:
        forms = branches(root, root) or [root]
    except (ValueError, TypeError, AttributeError):
        forms = [root]

    def names(form: Schema, key: str) -> set[str]:
        listed = form.get(key)
        return (
            {n for n in listed if isinstance(n, str)} if isinstance(listed, Mapping | list | tuple) else set()
        )

    needed = [names(form, "required") for form in forms]
    return set().union(*needed, *(names(form, "properties") for form in forms)), set.intersection(*needed)


def type_of(value: Any) -> str:
    kinds = type(None), bool, int | float, str, list | tuple, object
    return next(name for name, kind in zip(TYPES, kinds, strict=True) if isinstance(value, kind))


def property_of(form: Schema, name: str) -> Any:
    return form.get("properties", {}).get(name, form.get("additionalProperties") or {})


def branches(schema: Any, root: Schema) -> list[Schema]:
    """Expands a schema's top-level references and combinations into a list of plain alternatives."""
    steps = itertools.count()

    def step() -> None:
        if next(steps) > _MAX_STEPS:
            raise RecursionError

    def expand(node: Any) -> list[Schema]:
        step()
        if not isinstance(node, Mapping):
            return [] if node is False else [{}]
        base = {key: value for key, value in node.items() if key not in COMBINERS}
        if "const" in base:
            base["enum"] = [base.pop("const")]
        factors = [expand(part) for part in node.get("allOf", ())]
        if "$ref" in node:
            factors.append(expand(target_of(node["$ref"], root)))
        for options in filter(None, (node.get("anyOf"), node.get("oneOf"))):
            factors.append([branch for option in options for branch in expand(option)])
        found: list[Schema] = [base]
        for factor in factors:
            pairs, found = itertools.product(found, factor), []
            for pair in pairs:
                step()
                found.append(_both(*pair))
        return found

    try:
        return expand(schema)
    except RecursionError:
        raise ValueError("A schema's references are circular, or have too many branches.") from None


def _both(first: Schema, second: Schema) -> Schema:
    """Returns the intersection of two plain schemas."""
    both = {**first, **second}
    for key in first.keys() & second.keys():
        ours, theirs = first[key], second[key]
        match key:
            case "type":
                both[key] = sorted(_types_of(first) & _types_of(second))
            case "enum":
                listed = {json.dumps(value, sort_keys=True) for value in theirs}
                both[key] = [value for value in ours if json.dumps(value, sort_keys=True) in listed]
            case "required":
                both[key] = [*ours, *theirs]
            case "properties":
                shared = {name: {"allOf": [ours[name], theirs[name]]} for name in ours if name in theirs}
                both[key] = {**ours, **theirs, **shared}
            case "minLength" | "maxLength":
                both[key] = (max if key == "minLength" else min)(ours, theirs)
    return both


def _types_of(schema: Schema) -> set[str]:
    named = schema.get("type", TYPES)
    listed = [named] if isinstance(named, str) else named
    names = {_OTHER_TYPE_NAMES.get(name.lower(), name.lower()) for name in listed}
    if not names <= set(TYPES):
        raise ValueError(f"A schema has the unknown type {named!r}.")
    return names


def target_of(reference: str, root: Schema) -> Any:
    """Resolves a $ref within `root`."""
    document, *path = urllib.parse.unquote(reference).split("/")
    node: Any = root if document == "#" else None
    try:
        for key in path:
            node = node[int(key) if isinstance(node, list) else key.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        node = None
    if node is None:
        raise ValueError(f"The reference {reference!r} leads to nothing within its schema.")
    return node


def standalone(part: Schema, root: Schema) -> Schema:
    """Returns a part of a schema with copies of all that it refers to."""
    names: dict[str, str] = {}
    definitions = {}

    def copy(node: Any, key: str | None = None) -> Any:
        if key == "$ref" and isinstance(node, str):
            if node not in names:
                name = names[node] = str(len(names))
                definitions[name] = copy(target_of(node, root))
            return f"#/$defs/{names[node]}"
        if isinstance(node, Mapping):
            return {key: copy(value, key) for key, value in node.items()}
        return [copy(item) for item in node] if isinstance(node, list | tuple) else node

    return {**copy(part), "$defs": definitions}


def as_arguments(parameters: Schema) -> Schema:
    """Returns the schema of a function's arguments. A function that names no parameter takes none."""
    empty = parameters.keys().isdisjoint(COMBINERS) and not parameters.get("properties")
    if empty and "additionalProperties" not in parameters:
        required: Schema = {name: {} for name in parameters.get("required", ())}
        return {"type": "object", **parameters, "properties": required, "additionalProperties": False}
    return {"type": "object", **parameters}


def loosened(parameters: Schema) -> Iterator[Schema]:
    """Yields ever looser schemas for a function's arguments. Any grammar can enforce the last."""

    def plain(node: Any) -> Any:
        if isinstance(node, list | tuple):
            return list(map(plain, node))
        if not isinstance(node, Mapping):
            return node
        kept = {key: value for key, value in node.items() if key in _PLAIN_LIMITS}
        for key, value in node.items():
            if key in _PLAIN_PARTS and not (key == "additionalProperties" and "patternProperties" in node):
                kept["anyOf" if key == "oneOf" else key] = plain(value)
            elif key in _PLAIN_GROUPS and isinstance(value, Mapping):
                kept[key] = {name: plain(part) for name, part in value.items()}
        if "prefixItems" in node:
            kept.pop("items", None)
        return kept | ({"additionalProperties": True} if "patternProperties" in node else {})

    with contextlib.suppress(RecursionError):
        yield plain(parameters)
    declared, required = parameter_names(parameters)
    names = sorted(name for name in declared if name and name.isprintable() and not {*name} & {*"<>"})
    properties = {
        name: {"type": sorted(AllowedValues.of_property(parameters, name).types or TYPES)} for name in names
    }
    yield {"properties": properties, "required": sorted(required & properties.keys())}
