"""Closes a schema's objects, so that a model cannot invent keys until it runs out of tokens.

An object that declares properties, and says nothing of others, gets `"additionalProperties": false`. Through
allOf, anyOf, oneOf and $ref, several schemas can describe one object. Each is then closed around the names
that any of them declares or requires, or they would forbid each other's.
"""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

from hybridserve.text.grammars.schema import Schema, target_of

_UNIONS = "anyOf", "oneOf"
_ITEMS = "items", "prefixItems", "additionalItems"
_KEYS = "properties", "patternProperties", "additionalProperties", "required", "minProperties"
_OF_CONTENTS = frozenset((*_KEYS, *_ITEMS, "const", "enum"))
"""Keywords that bear on which keys a value, or a value within it, may have."""
_DEFINITIONS = "$defs", "definitions"
_DATA = "const", "default"
_MAX_STEPS = 500_000
"""Limits the work, since a few lines of references can expand into billions of copies."""
_CHARACTERS_PER_STEP = 16


def closed(schema: Schema) -> Schema:
    """Returns the closed schema. It allows nothing new, provided that no oneOf has overlapping options."""
    return _SchemaCloser(schema).rewritten(schema, [])


class _SchemaCloser:
    def __init__(self, root: Schema) -> None:
        self._root, self._steps = root, 0

    def rewritten(self, node: Any, others: list[Schema]) -> Any:
        """Returns `node` closed. `others` are the schemas that may describe the same value."""
        if not isinstance(node, Mapping):
            return node
        self._step(1 + len(others))
        result = self._with_combinations(node, others)
        if node.keys() & _OF_CONTENTS:
            others = [*others, *self._parts(self._combined(node))]
            result |= self._contents(node, others)
            if declared := _mapping(result, "properties"):
                self._step(sum(map(self._size, others)))
                result |= _closure(node, declared, others)
        return result

    def _with_combinations(self, node: Schema, others: list[Schema]) -> dict[str, Any]:
        """Closes the subschemas of allOf, anyOf, oneOf and $ref, keeping the order that keys will follow."""
        result: dict[str, Any] = {}

        def beside(key: str, index: int | None = None) -> list[Schema]:
            rest = self._combined(node, without=(key, index))
            return [*others, *([node] if node.keys() & _OF_CONTENTS else []), *self._parts(rest)]

        for key, value in node.items():
            if key == "allOf" and isinstance(value, list | tuple):
                parts = [self.rewritten(part, beside(key, index)) for index, part in enumerate(value)]
                result.setdefault(key, []).extend(parts)
            elif key in _UNIONS and isinstance(value, list | tuple):
                shared = beside(key)
                result[key] = [self.rewritten(option, shared) for option in value]
            elif key == "$ref" and (shared := beside(key)):
                # The definition is closed for use on its own, so this use needs a copy.
                result.setdefault("allOf", []).append(self.rewritten(self._copy_of(value), shared))
            elif key in _DEFINITIONS and isinstance(value, Mapping):
                result[key] = {name: self.rewritten(each, []) for name, each in value.items()}
            elif key in _OF_CONTENTS or key in _DATA:
                result[key] = value
            else:  # definitions can lie anywhere, as in OpenAPI's "components"
                result[key] = self.rewritten(value, [])
        return result

    def _contents(self, node: Schema, others: list[Schema]) -> dict[str, Any]:
        """Closes the schemas of the values within an object or array."""

        def inner(schema: Any, siblings: Iterable[Any]) -> Any:
            self._step(len(others) + sum(len(_fixed_values(other)) for other in others))
            return self.rewritten(schema, self._parts(rival for rival in siblings if rival is not schema))

        def value(schema: Any, name: str | None) -> Any:
            # A pattern can match a name that is declared beside it.
            holders = [*others, node] if "patternProperties" in node else others
            return inner(schema, (each for holder in holders for each in _values(holder, name)))

        def item(schema: Any) -> Any:
            if isinstance(schema, list | tuple):
                return list(map(item, schema))
            return inner(schema, (each for other in others for key in _ITEMS for each in _listed(other, key)))

        result = {key: item(node[key]) for key in _ITEMS if key in node}
        if declared := _mapping(node, "properties"):
            result["properties"] = {name: value(schema, name) for name, schema in declared.items()}
        if patterns := _mapping(node, "patternProperties"):
            result["patternProperties"] = {text: value(schema, None) for text, schema in patterns.items()}
        if "additionalProperties" in node:
            result["additionalProperties"] = value(node["additionalProperties"], None)
        return result

    def _combined(self, node: Schema, without: tuple[str, int | None] = ("", None)) -> list[Any]:
        """Lists the schemas that `node` combines. `without` omits a keyword, or one index of it."""
        found = [
            part
            for key in ("allOf", *_UNIONS)
            if (key, None) != without
            for index, part in enumerate(_listed(node, key))
            if (key, index) != without
        ]
        if "$ref" in node and without[0] != "$ref":
            found.append(self._target(node["$ref"]))
        return found

    def _parts(self, schemas: Iterable[Any]) -> list[Schema]:
        """Flattens these schemas' combinations, and keeps those that constrain a value's contents."""
        seen: dict[int, Schema] = {}
        waiting = list(schemas)[::-1]
        while waiting:
            self._step(1)
            if isinstance(node := waiting.pop(), Mapping) and id(node) not in seen:
                seen[id(node)] = node
                waiting += self._combined(node)[::-1]
        return [node for node in seen.values() if node.keys() & _OF_CONTENTS]

    def _target(self, reference: str) -> Any:
        document, _, fragment = reference.partition("#")
        if anchored := self._by_name.get(f"#{fragment}"):
            return anchored
        if named := self._by_name.get(document):
            return target_of(f"#{fragment}", named)
        return target_of(reference, self._root)

    @functools.cached_property
    def _by_name(self) -> dict[str, Schema]:
        """The schemas that have an $id or an $anchor."""
        found: dict[str, Schema] = {}
        waiting: list[Any] = [self._root]
        while waiting:
            if isinstance(node := waiting.pop(), Mapping):
                for key, prefix in ("$id", ""), ("$anchor", "#"):
                    if isinstance(name := node.get(key), str):
                        found[prefix + name.removesuffix("#")] = node
                waiting += node.values()
            elif isinstance(node, list | tuple):
                waiting += node
        return found

    def _copy_of(self, reference: str) -> Any:
        target = self._target(reference)
        if not isinstance(target, Mapping):
            return target
        copy = {key: each for key, each in target.items() if key not in ("$id", "$anchor", *_DEFINITIONS)}
        self._step(len(repr(copy)) // _CHARACTERS_PER_STEP)
        return copy

    @staticmethod
    def _size(node: Schema) -> int:
        """The steps that it takes to close another schema around this one's names."""
        names = [*_mapping(node, "properties"), *_listed(node, "required")]
        return len(_fixed_values(node)) + sum(1 + len(str(name)) // _CHARACTERS_PER_STEP for name in names)

    def _step(self, count: int) -> None:
        self._steps += count
        if self._steps > _MAX_STEPS:
            raise ValueError("A schema combines too many others.")


def _closure(node: Schema, declared: Schema, others: list[Schema]) -> dict[str, Any]:
    """The keywords that close `node`. There are none if further keys are expressly allowed or needed."""
    group = [node, *others]
    names = [name for part in group for name in (*_mapping(part, "properties"), *_listed(part, "required"))]
    properties = {name: declared.get(name, {}) for name in names if isinstance(name, str)}
    stays_open = (
        "additionalProperties" in node
        or any(other.get("additionalProperties", False) is not False for other in others)
        or any("patternProperties" in other for other in others)
        or any(isinstance(each, Mapping) for part in group for each in _fixed_values(part))
        or any(part.get("minProperties", 0) > len(properties) for part in group)
    )
    return {} if stays_open else {"properties": properties, "additionalProperties": False}


def _values(holder: Schema, name: str | None) -> list[Any]:
    """The schemas that may apply to the value of this key, or with None, of any key."""
    declared, further = _mapping(holder, "properties"), holder.get("additionalProperties")
    direct = [*declared.values(), further] if name is None else [declared.get(name, further)]
    fixed = [
        {"const": each}
        for whole in _fixed_values(holder)
        if isinstance(whole, Mapping)
        for key, each in whole.items()
        if name in (key, None)
    ]
    return [*direct, *_mapping(holder, "patternProperties").values(), *fixed]


def _fixed_values(node: Schema) -> list[Any]:
    return [node["const"]] if "const" in node else _listed(node, "enum")


def _mapping(node: Schema, key: str) -> Schema:
    return value if isinstance(value := node.get(key), Mapping) else {}


def _listed(node: Schema, key: str) -> list[Any]:
    value = node.get(key, ())
    return list(value) if isinstance(value, list | tuple) else [value]
