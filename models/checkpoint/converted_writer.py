"""Writes tensors as an Orbax checkpoint, a few files at a time.

Orbax's own save wants every array in memory, so the arrays go through TensorStore, as Orbax's do. The
manifest is written first, to say what will follow, and again last, to say that all of it has.
"""

import functools
import hashlib
import json
import math
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import tensorstore as ts

from hybridserve.models.checkpoint import converted
from hybridserve.models.checkpoint.converted import CheckpointStore, Manifest, StoredTensor, array_name
from hybridserve.models.checkpoint.tensors import Region, Tensors, slices
from hybridserve.models.quantisation.blocks import Blocks
from hybridserve.models.quantisation.scheme import StoredSchemes
from hybridserve.models.sharding import Extent, axes_in, whole_size
from hybridserve.utils import console
from hybridserve.utils.console import log

_WRITERS = 4
_ORBAX_FILES = "_METADATA", "_CHECKPOINT_METADATA", "commit_success.txt"
_ORBAX_HANDLER = "orbax.checkpoint._src.handlers.standard_checkpoint_handler.StandardCheckpointHandler"
_CHECKED_BYTES = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]
_SHARES = 16
"""Chunks end where the shares of 2, 4, 8 or 16 devices do."""
_SMALLEST_CHUNK, _LARGEST_CHUNK, _FILE = 4 << 10, 4 << 20, 32 << 20


class SourceTensor(NamedTuple):
    """A tensor to write, and the checkpoint to read it from."""

    tensors: Tensors
    extents: tuple[Extent, ...]
    """Its shape, with the axes that a mesh may divide."""


def require_vacant(store: CheckpointStore) -> Manifest | None:
    """Raises unless the store is empty or has an unfinished conversion, whose manifest it returns."""
    if store.folder and store.folder.is_file():
        raise ValueError(f"{store.location} is a file; give a new or empty folder.")
    earlier = converted.read_manifest(store)
    if earlier.finished if earlier else not store.is_empty():
        content = "holds a converted checkpoint" if earlier else "is not empty"
        raise ValueError(
            f"{store.location} {content}, and is never overwritten; remove it or choose another."
        )
    return earlier


def write(
    store: CheckpointStore,
    kept: dict[str, SourceTensor],
    files: dict[str, bytes],
    quantisation: Blocks | StoredSchemes | None,
    check_source: Callable[[], None] = lambda: None,
) -> int:
    """Writes a checkpoint, and returns its tensors' bytes. If `check_source` raises, it stays unfinished."""
    manifest = Manifest(
        format=2 if isinstance(quantisation, StoredSchemes) else 1,  # the oldest that will do
        id=uuid.uuid4().hex,
        finished=False,
        quantisation=quantisation,
        files={name: hashlib.sha256(content).hexdigest() for name, content in files.items()},
        tensors={name: _describe(name, source) for name, source in kept.items()},
    )
    total = sum(math.prod(t.shape) * np.dtype(t.dtype).itemsize for t in manifest.tensors.values())
    if earlier := require_vacant(store):
        log.warning(f"Replacing the unfinished conversion in {store.location}.")
        for name in *_ORBAX_FILES, *earlier.files, *map(array_name, earlier.tensors):
            store.delete(name)
    _require_room(store, total + sum(map(len, files.values())))

    begun, started = manifest.model_dump_json().encode(), time.time_ns()
    store.write(converted.MANIFEST, begun)
    _write_tensors(store, kept, manifest, total, begun)
    check_source()
    _require_unchanged(store, begun)
    for name, content in (files | _orbax_files(map(array_name, kept), started)).items():
        store.write(name, content)
    store.write(converted.MANIFEST, manifest.model_copy(update={"finished": True}).model_dump_json().encode())
    return total


def _describe(name: str, kept: SourceTensor) -> StoredTensor:
    shape, dtype = kept.tensors.shapes[name], kept.tensors.dtypes[name]
    if not re.fullmatch(converted.TENSOR_NAME, name) or dtype not in converted.DTYPES or 0 in shape:
        raise ValueError(f"The tensor {name!r}, of shape {shape} and type {dtype}, cannot be stored.")
    itemsize = np.dtype(dtype).itemsize
    rows = rows_per_file(shape, chunk_shape(kept.extents, itemsize), itemsize)
    return StoredTensor(shape=shape, dtype=dtype, rows_per_file=rows)


def _require_room(store: CheckpointStore, needed: int) -> None:
    if store.folder:
        nearest = next(folder for folder in (store.folder, *store.folder.parents) if folder.exists())
        disk = shutil.disk_usage(nearest)
        if disk.total and disk.free < needed:  # a mounted bucket may report no size at all
            raise ValueError(
                f"The checkpoint takes {console.size(needed)}, and the disk of {store.location} has only "
                f"{console.size(disk.free)} free."
            )


def _require_unchanged(store: CheckpointStore, begun: bytes) -> None:
    if store.read(converted.MANIFEST) != begun:
        raise ValueError(f"{store.location} was removed or taken over by another conversion meanwhile.")


def _write_tensors(
    store: CheckpointStore, kept: dict[str, SourceTensor], manifest: Manifest, total: int, begun: bytes
) -> None:
    @functools.cache
    def array(name: str) -> ts.TensorStore:
        return _create(store, name, manifest.tensors[name], kept[name].extents)

    def write_file(name: str, file: str, index: Region) -> int:
        values = kept[name].tensors.read(name, index)
        _require_unchanged(store, begun)
        target = array(name)[slices(index)]
        with store.explained("write", f"{array_name(name)}/{file}"):
            target.write(values, can_reference_source_data_indefinitely=True).result()
        return values.nbytes

    jobs = [(name, *file) for name, tensor in manifest.tensors.items() for file in tensor.files().items()]
    bar = console.progress("Converting", total, unit="B", unit_scale=True)
    with bar, ThreadPoolExecutor(_WRITERS) as writers:
        for written in writers.map(lambda job: write_file(*job), jobs):
            bar.update(written)


def _create(
    store: CheckpointStore, name: str, stored: StoredTensor, extents: tuple[Extent, ...]
) -> ts.TensorStore:
    chunk = chunk_shape(extents, np.dtype(stored.dtype).itemsize)
    file = [stored.rows_per_file, *stored.shape[1:]] if stored.shape else []
    inner = {"chunk_shape": chunk, "codecs": _CHECKED_BYTES, "index_codecs": _CHECKED_BYTES}
    metadata = {
        "shape": stored.shape,
        "data_type": stored.dtype,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": file}},
        "codecs": [{"name": "sharding_indexed", "configuration": inner}],
    }
    spec = converted.array_spec(store, name) | {"metadata": metadata, "store_data_equal_to_fill_value": True}
    with store.explained("write", f"{array_name(name)}/zarr.json"):
        return ts.open(spec, create=True, open=True).result()  # two writers may get here at once


def _orbax_files(arrays: Iterable[str], started: int) -> dict[str, bytes]:
    """Returns the metadata files by which Orbax recognises a flat dictionary of NumPy arrays."""
    leaf = {"value_type": "np.ndarray", "skip_deserialize": False}
    tree = {
        "tree_metadata": {
            str((name,)): {"key_metadata": [{"key": name, "key_type": 2}], "value_metadata": leaf}
            for name in sorted(arrays)
        },
        "use_ocdbt": False,
        "use_zarr3": True,
        "store_array_data_equal_to_fill_value": True,
        "custom_metadata": None,
    }
    times = {"init_timestamp_nsecs": started, "commit_timestamp_nsecs": time.time_ns()}
    step = {"item_handlers": _ORBAX_HANDLER, **times}
    contents = json.dumps(tree).encode(), json.dumps(step).encode(), b"Written by hybridserve convert.\n"
    return dict(zip(_ORBAX_FILES, contents, strict=True))


def chunk_shape(extents: tuple[Extent, ...], itemsize: int) -> tuple[int, ...]:
    """Chooses the chunk, the unit that is read and checksummed. It divides the tensor's shape."""
    shares = _SHARES
    while shares > 1 and itemsize * math.prod(_share(extent, shares) for extent in extents) < _SMALLEST_CHUNK:
        shares //= 2
    chunk = [_share(extent, shares) for extent in extents] if shares > 1 else list(map(whole_size, extents))
    if chunk:
        most = max(1, _LARGEST_CHUNK // (itemsize * math.prod(chunk[1:])))
        chunk[0] = next(rows for rows in range(min(most, chunk[0]), 0, -1) if chunk[0] % rows == 0)
    return tuple(chunk)


def rows_per_file(shape: tuple[int, ...], chunk: tuple[int, ...], itemsize: int) -> int:
    """Chooses a file's rows. A file holds whole chunks, and a conversion has a few in memory at a time."""
    if not shape:
        return 1
    band = itemsize * chunk[0] * math.prod(shape[1:])
    return min(shape[0], chunk[0] * max(1, _FILE // band))


def _share(extent: Extent, shares: int) -> int:
    axes = axes_in(extent)
    return math.gcd(whole_size(extent), *(a.width * a.count // math.gcd(a.count, shares) for a in axes))
