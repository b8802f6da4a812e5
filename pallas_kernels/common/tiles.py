"""The table of tile sizes, by device, op and shape. `scripts/tune_tiles.py` writes it.

A kernel's module lists its possible sizes in `TILES`. The first of each serves where the table is silent.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

type Tiles = tuple[tuple[str, int], ...]
type Candidates = Mapping[str, tuple[int, ...]]

TABLE = Path(__file__).with_name("tiles.json")
_VERSION = 1


def tiles_for(device_kind: str, op: str, shape: Any, candidates: Candidates) -> Tiles:
    entry = _read()["devices"].get(device_kind, {}).get(op, {}).get(repr(shape), {})
    for name, size in entry.items():
        if size not in candidates.get(name, ()):
            raise ValueError(f"{TABLE} gives {op} a {name} of {size}, which it cannot take; tune it again.")
    return tuple(sorted(entry.items()))


def record(device_kind: str, op: str, shape: Any, tiles: Tiles) -> None:
    table, draft = _read(), TABLE.with_suffix(".new")
    table["devices"].setdefault(device_kind, {}).setdefault(op, {})[repr(shape)] = dict(tiles)
    draft.write_text(json.dumps(table, indent=2, sort_keys=True) + "\n")
    draft.replace(TABLE)


def _read() -> Any:
    try:
        table = json.loads(TABLE.read_text())
    except ValueError as error:
        raise ValueError(f"{TABLE} is not JSON ({error}).") from error
    if table.get("version") != _VERSION:
        raise ValueError(f"{TABLE} is not of version {_VERSION}.")
    return table
