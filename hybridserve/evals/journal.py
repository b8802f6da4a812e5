"""Keeps each finished answer of the configuration under way, so that a stopped run goes on from there."""

import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from hybridserve.utils.console import log

FORMAT_VERSION = 1
_SYNC_SECONDS = 1

type Totals = dict[str, float]


class Journal:
    """JSON Lines: a header, then each answer with the totals so far. Another configuration's is replaced.

    `measure` gives the totals of this process, which are added to those of the processes before it.
    """

    def __init__(self, path: Path, configuration: str, measure: Callable[[], Totals]) -> None:
        self._measure, self._synced = measure, time.monotonic()
        self._earlier: Totals = {}
        self.kept: dict[str, Any] = {}
        """What those processes kept, by key."""
        header = {"format_version": FORMAT_VERSION, "configuration": configuration}
        end = self._read(path, header) if path.exists() else 0
        self._file = path.open("ab")
        self._file.truncate(end)
        if not end:
            self._write(header)

    def keep(self, key: str, answer: Any) -> None:
        self._write({"key": key, "answer": answer, "totals": self.totals()})

    def totals(self) -> dict[str, Any]:
        present = self._measure() | {"resumes": int(bool(self.kept))}
        return {name: self._earlier.get(name, 0) + value for name, value in present.items()}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def _write(self, record: dict[str, Any]) -> None:
        self._file.write(json.dumps(record).encode() + b"\n")
        self._file.flush()  # enough if the process dies; if the machine does, it takes a sync
        if time.monotonic() - self._synced >= _SYNC_SECONDS:
            os.fsync(self._file.fileno())
            self._synced = time.monotonic()

    def _read(self, path: Path, header: dict[str, Any]) -> int:
        """Returns where its sound lines end."""
        with path.open("rb") as file:
            found = _whole(file.readline())
            if (version := found.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
                raise ValueError(f"{path} has format {version}, and this release reads {FORMAT_VERSION}.")
            if found != header:
                return 0
            end = file.tell()
            for number, line in enumerate(file, 2):
                if (record := _whole(line)).keys() != {"key", "answer", "totals"}:
                    if file.read(1):
                        log.warning(f"{path} is damaged at line {number}; the answers from there run again.")
                    break
                self.kept[record["key"]], self._earlier = record["answer"], record["totals"]
                end += len(line)
        return end


def holds_answers(path: Path) -> bool:
    if not path.exists():
        return False
    with path.open("rb") as file:
        return bool(file.readline() and _whole(file.readline()))


def _whole(line: bytes) -> dict[str, Any]:
    """Empty, if the line was cut short or damaged."""
    try:
        record = json.loads(line)
    except ValueError:
        return {}
    return record if isinstance(record, dict) and line.endswith(b"\n") else {}
