"""Hashes a checkpoint's config and weights. The hash does not depend on its path or its sharding."""

import contextlib
import hashlib
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from hybridserve.models.checkpoint import converted
from hybridserve.models.checkpoint.files import open_tensors, read_settings
from hybridserve.models.checkpoint.stamps import stamp_of
from hybridserve.models.checkpoint.tensors import Tensors, bands
from hybridserve.utils.console import log

_READERS = 8
_NOT_THE_MODEL = "_name_or_path", "transformers_version"


def of_config(folder: Path, overrides: Mapping[str, Any] | None = None) -> str:
    config = read_settings(folder, overrides)
    return _hash({key: value for key, value in config.items() if key not in _NOT_THE_MODEL})


def of_weights(folder: Path, receipts: Path) -> str:
    """Hashes every byte of the weights. The result is cached in `receipts` until a file changes."""
    if converted.is_converted(folder):
        return _hash(converted.finished_manifest(folder).id)
    stamp = stamp_of(folder)
    receipt = receipts / _hash(stamp.weights)
    with contextlib.suppress(OSError, ValueError):
        if len(known := receipt.read_text()) == len(receipt.name):
            return known
    log.info("Hashing the weights, so that other weights can never use what is stored for these.")
    tensors = open_tensors(folder, as_stored=True)  # so that no new rule for names changes a key
    with ThreadPoolExecutor(_READERS) as readers:
        found = _hash(dict(readers.map(lambda name: (name, _of_tensor(tensors, name)), tensors.shapes)))
    if stamp_of(folder) == stamp:
        with contextlib.suppress(OSError):  # with a read-only home, each start hashes again
            receipts.mkdir(parents=True, exist_ok=True)
            receipt.write_text(found)
    return found


def _of_tensor(tensors: Tensors, name: str) -> list[object]:
    shape, digest = tensors.shapes[name], hashlib.sha256()
    for index in bands(shape):
        digest.update(np.ascontiguousarray(tensors.read(name, index)).reshape(-1).view(np.uint8).data)
    return [tensors.dtypes[name], shape, digest.hexdigest()]


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
