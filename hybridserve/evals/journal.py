"""The journal: an append-only file of finished answers, from which a stopped evaluation resumes."""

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
    """One configuration's answers, as JSON Lines: a header, then each answer with the running totals.

    A file from another configuration is replaced. `measure` returns this process's totals, which are added
    to those of earlier processes.
    """

    def __init__(self, path: Path, configuration: str, measure: Callable[[], Totals]) -> None:
        self._measure, self._synced = measure, time.monotonic()
        self._earlier: Totals = {}
        self.kept: dict[str, Any] = {}
        """The answers that earlier processes recorded, by key."""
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
        """Loads the file's answers, and returns the offset at which its last valid line ends."""
        with path.open("rb") as file:
            found = _parse_line(file.readline())
            if (version := found.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
                raise ValueError(f"{path} has format {version}, and this release reads {FORMAT_VERSION}.")
            if found != header:
                return 0
            end = file.tell()
            for number, line in enumerate(file, 2):
                if (record := _parse_line(line)).keys() != {"key", "answer", "totals"}:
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
        return bool(file.readline() and _parse_line(file.readline()))


def _parse_line(line: bytes) -> dict[str, Any]:
    """Parses one line. Returns an empty dict if it was cut short or damaged."""
    try:
        record = json.loads(line)
    except ValueError:
        return {}
    return record if isinstance(record, dict) and line.endswith(b"\n") else {}
