"""Checks the values that users pass. Each check raises a `ValueError` of one sentence that names the value.

A dataclass of options declares each field with `option`. Its type and bounds are then all that
`declared_options` needs to check it, and all that the flags and the docs need to show it.
"""

import dataclasses
import difflib
import functools
import json
import math
import numbers
from collections.abc import Callable, Collection
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin


def option[Value](default: Value, description: str, *, secret: bool = False, **bounds: float) -> Value:
    """A dataclass field. `bounds` are the keywords of `integer` or `number`. A secret stays out of `repr`."""
    metadata = {"help": description, "bounds": bounds}
    return dataclasses.field(default=default, repr=not secret, metadata=metadata)


def types_of(field: dataclasses.Field[Any]) -> tuple[Any, ...]:
    """The members of an option's union, or its one type."""
    return get_args(field.type) if get_origin(field.type) in (Union, UnionType) else (field.type,)


def choices_of(field: dataclasses.Field[Any]) -> tuple[Any, ...]:
    """The values of an option whose type is a `Literal`. Any other has none."""
    kinds = types_of(field)
    if get_origin(kinds[0]) is not Literal:
        return ()
    return (None,) * (NoneType in kinds) + get_args(kinds[0])


def declared_options(options: Any, *, skip: Collection[str] = ()) -> None:
    """Checks each choice, flag and number in a dataclass of options. Other types are left to the class."""
    for name, optional, check in _checks_for(options.__class__):
        if name not in skip and not ((value := getattr(options, name)) is None and optional):
            check(name, value)


@functools.cache
def _checks_for(options_class: type) -> list[tuple[str, bool, Callable[[str, Any], object]]]:
    """Each field's name, whether it may be None, and a check. Cached, since every request is checked."""
    by_type: dict[type, Callable[..., object]] = {bool: flag, int: integer, float: number}
    found: list[tuple[str, bool, Callable[[str, Any], object]]] = []
    for field in dataclasses.fields(options_class):
        kind, optional = types_of(field)[0], NoneType in types_of(field)
        if choices := choices_of(field):
            found.append((field.name, optional, functools.partial(one_of, choices=choices)))
            kind = type(choices[-1])  # 16.0 is among the choices 8 and 16, but is no integer
        if kind in by_type:
            found.append((field.name, optional, functools.partial(by_type[kind], **field.metadata["bounds"])))
    return found


def integer(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise ValueError(f"{name} must be an integer{_range(low, high)}, not {value!r}.")
    return int(value)


def number(name: str, value: Any, low: float, high: float = math.inf, *, above: bool = False) -> float:
    """Checks a finite number from `low` to `high`. With `above`, `low` itself is refused."""
    valid = isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
    if not valid or not low <= value <= high or (above and value == low):
        raise ValueError(f"{name} must be a number{_range(low, high, above)}, not {value!r}.")
    return float(value)


def flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False, not {value!r}.")


def one_of(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        wanted = "one of " * (len(choices) > 1) + ", ".join(map(str, choices))
        raise ValueError(f"{name} must be {wanted}, not {value!r}.")


def known_names(kind: str, given: Collection[str], known: Collection[str]) -> None:
    """Refuses a name that is not known, and suggests the nearest one."""
    for name in given:
        if name not in known:
            nearest = difflib.get_close_matches(str(name), known, n=1)
            ending = f"; did you mean {nearest[0]!r}?" if nearest else "."
            raise ValueError(f"There is no {kind} {name!r}{ending}")


def read_json(path: Path) -> dict[str, Any]:
    """Reads a file that must hold a JSON object."""
    try:
        content = json.loads(path.read_bytes())  # from bytes, so that a BOM or UTF-16 is understood
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object.")
    return content


def _range(low: float, high: float, above: bool = False) -> str:
    bounds = []
    if low > -math.inf:
        bounds.append(f"above {low}" if above else f"at least {low}")
    if high < math.inf:
        bounds.append(f"at most {high}")
    return f" that is {' and '.join(bounds)}" if bounds else ""
