"""Reads the table of vLLM's and SGLang's flags, for `serve`'s flags and for `LLM`'s keywords."""

import contextlib
import enum
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

type FlagPath = tuple[str, ...]
"""A flag and the keys after its dots, as in ("--speculative-config", "method")."""

_TABLE = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))


class Takes(enum.Enum):
    NOTHING = enum.auto()
    ONE = enum.auto()
    SEVERAL = enum.auto()


class ForeignFlag(NamedTuple):
    takes: Takes
    neutral: list[str]
    """The values at which it has no effect."""
    refusal: str | None
    """Why it is refused at any other value."""

    def is_neutral(self, value: Any) -> bool:
        with contextlib.suppress(ValueError, TypeError):
            return float(value) in map(float, self.neutral)
        return str(value).lower() in self.neutral

    def refused(self, written: str) -> str:
        """The message that refuses it, under the name that the user wrote."""
        only = f" except as {' or '.join(self.neutral)}" if self.neutral else ""
        return f"{written} is refused{only}: {self.refusal}."


def _foreign_flags() -> Iterator[tuple[str, ForeignFlag]]:
    for section in "refused", "no_effect":
        for heading, entries in _TABLE[section].items():
            for entry in entries.split():
                name, equals, values = entry.partition("=")
                takes = Takes.SEVERAL if values == "..." else Takes.ONE if equals else Takes.NOTHING
                neutral = values.split("|") if values and takes is Takes.ONE else []
                yield name, ForeignFlag(takes, neutral, heading if section == "refused" else None)


FOREIGN = dict(_foreign_flags())
RENAMED: dict[str, str] = _TABLE["renamed"]


def foreign_flag(path: FlagPath) -> tuple[str, ForeignFlag] | None:
    """Returns the table's entry for a flag or one of its keys, with its name there."""
    names = (".".join(path[:length]) for length in range(len(path), 0, -1))
    return next(((name, FOREIGN[name]) for name in names if name in FOREIGN), None)
