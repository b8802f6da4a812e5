"""Checks on values that users pass, each failing with one sentence that names the value."""

import difflib
import math
import numbers
from collections.abc import Collection
from typing import Any


def integer(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise ValueError(f"{name} must be an integer{_range(low, high)}, not {value!r}.")
    return int(value)


def number(name: str, value: Any, low: float, high: float = math.inf, *, above: bool = False) -> float:
    """With `above`, `low` itself is refused."""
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
    for name in given:
        if name not in known:
            nearest = difflib.get_close_matches(str(name), known, n=1)
            raise ValueError(
                f"There is no {kind} {name!r}" + (f"; did you mean {nearest[0]!r}?" if nearest else ".")
            )


def _range(low: float, high: float, above: bool = False) -> str:
    bounds = [f"{'above' if above else 'at least'} {low}"] * (low > -math.inf) + [f"at most {high}"] * (
        high < math.inf
    )
    return f" that is {' and '.join(bounds)}" if bounds else ""
