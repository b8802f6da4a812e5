"""A hash that tells any two checkpoints apart, wherever they lie and however their files are cut."""

import contextlib
import hashlib
import json
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from hybridserve.console import log
from hybridserve.models import checkpoint, converted
from hybridserve.models.converted_store import Store
from hybridserve.models.tensors import Tensors

_READERS = 8
_NUMBERS_AT_ONCE = 1 << 24
_NOT_THE_MODEL = "_name_or_path", "transformers_version"


def of_config(folder: Path) -> str:
    config = checkpoint.read_json(folder / "config.json")
    return _hash({key: value for key, value in config.items() if key not in _NOT_THE_MODEL})


def of_weights(folder: Path, receipts: Path) -> str:
    """Every byte is read, once: the result is kept in `receipts` for as long as no file changes."""
    if converted.is_converted(folder):
        return _hash(converted.finished_manifest(Store(str(folder))).id)
    stats = {str(path.resolve()): path.stat() for path in folder.glob("*.safetensors*")}
    receipt = receipts / _hash(
        {n: [s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns] for n, s in stats.items()}
    )
    with contextlib.suppress(OSError, ValueError):
        if len(known := receipt.read_text()) == len(receipt.name):
            return known
    log.info("Hashing the weights, so that other weights can never use what is stored for these.")
    tensors = checkpoint.open_tensors(folder)
    with ThreadPoolExecutor(_READERS) as readers:
        found = _hash(dict(readers.map(lambda name: (name, _of_tensor(tensors, name)), tensors.shapes)))
    with contextlib.suppress(OSError):  # with a read-only home, each start hashes again
        receipts.mkdir(parents=True, exist_ok=True)
        receipt.write_text(found)
    return found


def _of_tensor(tensors: Tensors, name: str) -> list[object]:
    shape, digest = tensors.shapes[name], hashlib.sha256()
    indices = [tuple(map(range, shape))]
    if shape:
        (rows, *rest), step = indices[0], max(_NUMBERS_AT_ONCE // max(math.prod(shape[1:]), 1), 1)
        indices = [(rows[start : start + step], *rest) for start in rows[::step]]
    for index in indices:
        digest.update(np.ascontiguousarray(tensors.read(name, index)).reshape(-1).view(np.uint8).data)
    return [tensors.dtypes[name], shape, digest.hexdigest()]


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
