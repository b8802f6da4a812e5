"""The table of what was fastest, by device, op and shape: a kernel's tile sizes, or else the op's XLA form.

A kernel's module lists its possible sizes in `TILES`. The first of each serves where the table is silent.
`scripts/check-device` and `scripts/tune_tiles.py` write it.
"""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

type Tiles = tuple[tuple[str, int], ...]
type Candidates = Mapping[str, tuple[int, ...]]

TABLE = Path(__file__).with_name("tiles.json")
_VERSION = 1


def tiles_for(device_kind: str, op: str, shape: Any, candidates: Candidates) -> Tiles:
    entry = _shapes(_read(TABLE), "devices", device_kind, op).get(repr(shape), {})
    for name, size in entry.items():
        if size not in candidates.get(name, ()):
            raise ValueError(f"{TABLE} gives {op} a {name} of {size}, which it cannot take; tune it again.")
    return tuple(sorted(entry.items()))


def why_xla(device_kind: str, op: str, shape: Any) -> str | None:
    """What was measured, if the op's XLA form was faster than its kernel."""
    return _shapes(_read(TABLE), "xla", device_kind, op).get(repr(shape))


def record(path: Path, device_kind: str, op: str, shape: Any, tiles: Tiles) -> None:
    with _editing(path, "devices", device_kind, op) as shapes:
        shapes[repr(shape)] = dict(tiles)


def record_size(path: Path, device_kind: str, op: str, shape: Any, name: str, size: int) -> None:
    """Keeps the kernel's other sizes."""
    with _editing(path, "devices", device_kind, op) as shapes:
        shapes.setdefault(repr(shape), {})[name] = size


def record_xla(path: Path, device_kind: str, op: str, shape: Any, reason: str | None) -> None:
    """With no reason, the kernel serves again."""
    with _editing(path, "xla", device_kind, op) as shapes:
        shapes[repr(shape)] = reason


@contextlib.contextmanager
def _editing(path: Path, *keys: str) -> Iterator[dict[str, Any]]:
    """A new table starts as a copy of ours. Several processes may edit it, so they lock its folder."""
    folder, draft = os.open(path.parent, os.O_RDONLY), path.with_suffix(".new")
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield _shapes(table := _read(path if path.exists() else TABLE), *keys)
        draft.write_text(json.dumps(_without_blanks(table), indent=2, sort_keys=True) + "\n")
        draft.replace(path)
    finally:
        os.close(folder)


def _shapes(table: dict[str, Any], *keys: str) -> dict[str, Any]:
    for key in keys:
        table = table.setdefault(key, {})
    return table


def _without_blanks(table: dict[str, Any]) -> dict[str, Any]:
    cleaned = {key: _without_blanks(x) if isinstance(x, dict) else x for key, x in table.items()}
    return {key: x for key, x in cleaned.items() if x not in (None, {})}


def _read(path: Path) -> Any:
    try:
        table = json.loads(path.read_text())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON ({error}).") from error
    if table.get("version") != _VERSION:
        raise ValueError(f"{path} is not of version {_VERSION}.")
    return table
