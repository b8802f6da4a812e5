"""Reads 20.0 as 20 where a field takes an integer. To JSON they are one number, and clients write either.

It goes by the fields' types, so a number in a schema or a call's arguments stays as it was written.
"""

import functools
from types import UnionType
from typing import Annotated, Any, NamedTuple, TypeAliasType, Union, get_args, get_origin

import pydantic

_LARGEST = 2.0**64


class _Places(NamedTuple):
    """Where some types, taken together, have room for an integer."""

    here: bool
    items: tuple[Any, ...]
    """The types of a list's items."""
    fields: dict[str, tuple[Any, ...]]
    """The types of an object's fields."""


def with_integers(value: Any, *types: Any) -> Any:
    """Returns a JSON value that should have one of these types, with its whole floats as they require."""
    return _converted(value, _places(types))


def _converted(value: Any, places: _Places) -> Any:
    if isinstance(value, float):
        return int(value) if places.here and value.is_integer() and abs(value) <= _LARGEST else value
    if isinstance(value, list) and places.items:
        inner = _places(places.items)
        if (inner.here or inner.items or inner.fields) and not set(map(type, value)) <= {int, str}:
            return [_converted(item, inner) for item in value]
    if isinstance(value, dict) and (named := places.fields.keys() & value.keys()):
        return value | {name: with_integers(value[name], *places.fields[name]) for name in named}
    return value


@functools.cache
def _places(types: tuple[Any, ...]) -> _Places:
    here, items, fields, left = False, list[Any](), dict[str, tuple[Any, ...]](), list(types)
    while left:
        kind = left.pop()
        origin, arguments = get_origin(kind), get_args(kind)
        if isinstance(kind, TypeAliasType):
            left.append(kind.__value__)
        elif origin in (Union, UnionType, Annotated):
            left += arguments[:1] if origin is Annotated else arguments
        elif origin is list:
            items += arguments
        elif origin is None and isinstance(kind, type) and issubclass(kind, pydantic.BaseModel):
            for name, field in kind.model_fields.items():
                fields[field.alias or name] = *fields.get(field.alias or name, ()), field.annotation
        here |= kind is int
    return _Places(here, tuple(items), fields)
