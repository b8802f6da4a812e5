"""The keys of a quantisation config, read with clear errors."""

import re
from collections.abc import Iterable
from typing import Any

from hybridserve.models.quantisation.scheme import WHOLE_ROW


class Section:
    """One JSON object of the config. A key that is null counts as absent."""

    def __init__(self, values: Any, where: str) -> None:
        if not isinstance(values, dict):
            raise ValueError(f"{where} must be a JSON object, not {values!r}.")
        self.values: dict[str, Any] = {key: value for key, value in values.items() if value is not None}
        self.where = where

    def section(self, key: str) -> "Section":
        return Section(self.values.get(key, {}), f"{self.where}.{key}")

    def over(self, defaults: "Section") -> "Section":
        return Section(defaults.values | self.values, self.where)

    def spelling(self, *keys: str) -> str:
        """Whichever of a setting's names is used."""
        return next((key for key in keys if key in self.values), keys[0])

    def choice[Value](self, key: str, supported: Iterable[Value], default: Value | None = None) -> Value:
        """Words are compared in any case."""
        given, choices = self.values.get(key, default), list(supported)
        for choice in choices:
            if str(choice).lower() == str(given).lower() and type(choice) is type(given):
                return choice
        raise self.unsupported(key, f"it must be {' or '.join(map(repr, choices))}")

    def flag(self, key: str, default: bool) -> bool:
        return self.choice(key, (True, False), default)

    def bits(self, key: str, *, symmetric: bool) -> int:
        """Of an integer weight."""
        if (bits := self.choice(key, (4, 8))) == 8 and not symmetric:
            raise self.unsupported(key, "integers of 8 bits must be symmetric")
        return bits

    def group_size(self, key: str, default: int | None = None) -> int:
        size = self.values.get(key, default)
        if type(size) is not int or not (size == -1 or (size > 0 and size % 2 == 0)):
            raise self.unsupported(key, "it must be an even number, or -1 for whole rows")
        return WHOLE_ROW if size == -1 else size

    def block(self, key: str) -> tuple[int, int]:
        block = self.values.get(key)
        if not (isinstance(block, list) and len(block) == 2 and all(type(n) is int and n > 0 for n in block)):
            raise self.unsupported(key, "it must be the two sizes of a block")
        return block[0], block[1]

    def names(self, key: str) -> list[str]:
        names = self.values.get(key, [])
        if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
            raise ValueError(f"{self.where}.{key} must be a list of names.")
        return names

    def pattern(self, key: str, pattern: str) -> str:
        """Checks a regular expression that `key` holds."""
        try:
            return re.compile(pattern).pattern
        except re.error as error:
            raise ValueError(f"{self.where}.{key} has the invalid pattern {pattern!r} ({error}).") from error

    def require_unset(self, *keys: str) -> None:
        """Refuses settings that would change what the weights mean."""
        for key in keys:
            if self.values.get(key):
                raise ValueError(f"{self.where} sets {key}, which is not supported.")

    def unsupported(self, key: str, reason: str) -> ValueError:
        if key not in self.values:
            return ValueError(f"{self.where} has no {key}; {reason}.")
        return ValueError(f"{self.where}.{key} is {self.values[key]!r}, which is not supported; {reason}.")
