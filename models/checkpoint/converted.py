"""Reads the Orbax checkpoint and manifest that `hybridserve convert` writes. See docs/guides/convert.md."""

import contextlib
import functools
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pydantic
import tensorstore as ts

from hybridserve.models.checkpoint.tensors import Region, slices
from hybridserve.models.quantisation.blocks import Blocks
from hybridserve.models.quantisation.scheme import StoredSchemes
from hybridserve.utils.console import log

FORMAT = 2
MANIFEST = "conversion_config.json"
"""It is named so that a hash of a checkpoint's `*config.json` files tells two conversions apart."""
TENSOR_NAME = r"^\w[\w.*-]*$"
DTYPES = "float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "int64", "int32", "int8", "uint8"

_ORIGIN = "origin.url"
"""The file that holds the bucket's URL, in the local copy of its small files."""
_BUCKET_READS_AHEAD = 3
_URL = re.compile(r"([a-z][a-z0-9+]+)://([^/]*)/*(.*?)/*", re.IGNORECASE)
_RETRIES = {"max_retries": 6, "initial_delay": "0.5s"}
"""These take about a minute. TensorStore's default would wait 15 minutes for a mistyped endpoint."""
_SIGNS_OF_DAMAGE = "DATA_LOSS", "FAILED_PRECONDITION", "INVALID_ARGUMENT", "OUT_OF_RANGE"


def is_url(location: str) -> bool:
    return bool(_URL.fullmatch(location))


class CheckpointStore:
    """The folder or bucket that holds a converted checkpoint. Each write is atomic."""

    def __init__(self, location: str) -> None:
        self.folder = None if is_url(location) else Path(os.path.expanduser(location)).resolve()
        self.location = str(self.folder or location.rstrip("/"))
        # A file's lock is not needed for a rename to be atomic, and network file systems may have none.
        context = {"file_io_locking": {"mode": "none"}}
        spec = {"driver": "file", "path": f"{self.folder}/"} if self.folder else _bucket_spec(location)
        with self.explained("open"):
            self.files = ts.KvStore.open(spec, context=ts.Context(context)).result()

    def read(self, name: str) -> bytes | None:
        with self.explained("read", name):
            found = self.files.read(name).result()
        return found.value if found.state == "value" else None

    def write(self, name: str, content: bytes) -> None:
        with self.explained("write", name):
            self.files.write(name, content).result()

    def names(self) -> set[str]:
        """Lists all files, at any depth."""
        with self.explained("list"):
            return {name.decode(errors="replace") for name in self.files.list().result() if name}

    def is_empty(self) -> bool:
        if self.folder is None:
            return not self.names()
        # A killed write leaves such a file, and a new disk has such a folder.
        entries = self.folder.iterdir() if self.folder.exists() else ()
        return all(entry.suffix == ".__lock" or entry.name == "lost+found" for entry in entries)

    def delete(self, name: str) -> None:
        """Deletes a file, or a folder with all that is in it."""
        if self.folder and (self.folder / name).is_dir():
            shutil.rmtree(self.folder / name)
            return
        with self.explained("delete", name):
            self.files.write(name, None).result()
            if self.folder is None:
                self.files.delete_range(ts.KvStore.KeyRange(f"{name}/", f"{name}0")).result()

    def path(self, name: str) -> str:
        return f"{self.location}/{name}".rstrip("/")

    @contextlib.contextmanager
    def explained(self, verb: str, name: str = "") -> Iterator[None]:
        """Shortens TensorStore's screenful of an error to one sentence."""
        try:
            yield
        except ValueError as error:
            cause = " ".join(re.split(r" \[[\w ]+='", str(error))[0].split()).rstrip(".: ")
            if "No space left" in cause or "quota exceeded" in cause:
                raise ValueError(f"The disk is full, so {self.path(name)} cannot be written.") from error
            damage = ", which is damaged" * (verb == "read" and cause.startswith(_SIGNS_OF_DAMAGE))
            raise ValueError(f"Cannot {verb} {self.path(name)}{damage} ({cause}).") from error


def _bucket_spec(url: str) -> dict[str, Any]:
    match = _URL.fullmatch(url)
    assert match
    scheme, bucket, path = match.groups()
    if (driver := {"gs": "gcs", "s3": "s3"}.get(scheme)) is None:
        raise ValueError(f"{url} is neither a folder nor a gs:// or s3:// address.")
    spec = {"driver": driver, "bucket": bucket, "path": path and f"{path}/"}
    spec |= {"context": {f"{driver}_request_retries": _RETRIES}}
    # The variables by which Amazon's own tools find a server that is not Amazon's.
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    if driver == "s3" and endpoint:
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
        spec |= {"endpoint": endpoint.rstrip("/"), "aws_region": region}
    return spec


class StoredTensor(pydantic.BaseModel):
    shape: tuple[pydantic.PositiveInt, ...]
    dtype: Annotated[str, pydantic.Field(pattern=f"^({'|'.join(DTYPES)})$")]
    rows_per_file: pydantic.PositiveInt

    def files(self) -> dict[str, Region]:
        """Returns the region that each of the array's files holds."""
        if not self.shape:
            return {"c": ()}
        rows, *rest = map(range, self.shape)
        return {
            f"c/{number}" + "/0" * len(rest): (rows[start : start + self.rows_per_file], *rest)
            for number, start in enumerate(rows[:: self.rows_per_file])
        }


class Manifest(pydantic.BaseModel):
    format: Literal[1, 2]
    id: str
    finished: bool
    quantisation: Blocks | StoredSchemes | None
    """Only format 2 lists schemes."""
    files: dict[Annotated[str, pydantic.Field(pattern=r"^(\w+/)?\w[^/]*$")], str]
    """The config, the tokenizer and the like, each with its SHA-256."""
    tensors: dict[Annotated[str, pydantic.Field(pattern=TENSOR_NAME)], StoredTensor]


def array_name(tensor: str) -> str:
    """A tensor's name in Orbax's tree and as a folder. It has no star, which is a wildcard to other tools."""
    return tensor.replace("*", "all")


def array_spec(store: CheckpointStore, tensor: str) -> dict[str, Any]:
    files = store.files.spec(retain_context=True)
    files.path += f"{array_name(tensor)}/"
    return {"driver": "zarr3", "kvstore": files}


def read_manifest(store: CheckpointStore) -> Manifest | None:
    if (content := store.read(MANIFEST)) is None:
        return None
    try:
        raw = json.loads(content)
        version = raw.get("format") if isinstance(raw, dict) else None
        if not (isinstance(version, int) and version > FORMAT):
            return Manifest.model_validate(raw)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        cause = f"{' '.join(map(str, first['loc'])) or 'the whole'}: {first['msg']}"
        raise ValueError(f"{store.path(MANIFEST)} is damaged ({cause}).") from error
    except ValueError as error:
        raise ValueError(f"{store.path(MANIFEST)} is damaged ({error}).") from error
    raise ValueError(
        f"{store.location} is in format {version}, and this release reads formats up to {FORMAT}; "
        "upgrade hybridserve, or convert the model again."
    )


def finished_manifest(location: Path | str) -> Manifest:
    store = CheckpointStore(str(location))
    if (manifest := read_manifest(store)) is None:
        raise ValueError(
            f"{store.path(MANIFEST)} is missing, so that is not a checkpoint from `hybridserve convert`."
        )
    if not manifest.finished:
        raise ValueError(
            f"The conversion into {store.location} was interrupted or is still running; "
            "run `hybridserve convert` again."
        )
    return manifest


def is_converted(folder: Path) -> bool:
    return (folder / MANIFEST).exists()


def check_small_files(folder: Path, *, contents: bool) -> None:
    """Checks the manifest's files, or a lost tokenizer or template would pass for a model with none."""
    origin = _origin_of(folder)
    for name, digest in finished_manifest(folder).files.items():
        if not (folder / name).is_file():
            raise ValueError(f"{origin}/{name} is missing.")
        if contents and hashlib.sha256((folder / name).read_bytes()).hexdigest() != digest:
            log.warning(f"{origin}/{name} has been edited or damaged since it was converted.")


def fetch_small_files(url: str) -> Path:
    """Copies a bucket's small files to a temporary folder, which then stands for the checkpoint."""
    return Path(_fetched(url.rstrip("/"), finished_manifest(url).id).name)


@functools.cache
def _fetched(url: str, conversion: str) -> tempfile.TemporaryDirectory[str]:
    store, folder = CheckpointStore(url), tempfile.TemporaryDirectory(prefix="hybridserve-")
    for name in MANIFEST, *finished_manifest(url).files:
        if (content := store.read(name)) is None:
            raise ValueError(f"{store.path(name)} is missing.")
        Path(folder.name, name).parent.mkdir(exist_ok=True)
        Path(folder.name, name).write_bytes(content)
    Path(folder.name, _ORIGIN).write_text(url)
    return folder


def present_id(folder: Path) -> str:
    """Returns the conversion's id, and checks that its bucket, if any, still holds the same conversion."""
    found, *others = {finished_manifest(place).id for place in {str(folder), _origin_of(folder)}}
    if others:
        raise ValueError(f"{_origin_of(folder)} has been replaced by another conversion; try again.")
    return found


def _origin_of(folder: Path) -> str:
    return (folder / _ORIGIN).read_text() if (folder / _ORIGIN).exists() else str(folder)


class ConvertedTensors:
    """The tensors of a converted checkpoint."""

    def __init__(self, folder: Path) -> None:
        present_id(folder)  # or another conversion's tensors would pass for this one's
        self._store = CheckpointStore(_origin_of(folder))
        self._tensors = finished_manifest(folder).tensors
        self.shapes: dict[str, tuple[int, ...]] = {name: t.shape for name, t in self._tensors.items()}
        self.dtypes: dict[str, str] = {name: t.dtype for name, t in self._tensors.items()}
        self._arrays: dict[str, ts.TensorStore] = {}
        needed = {
            f"{array_name(name)}/{file}"
            for name, tensor in self._tensors.items()
            for file in ("zarr.json", *tensor.files())
        }
        if missing := sorted(needed - self._store.names()):
            others = f", as are {len(missing) - 1} more" * (len(missing) > 1)
            raise ValueError(f"The weights file {self._store.path(missing[0])} is missing{others}.")

    def read(self, name: str, index: Region) -> np.ndarray:
        """Reads file by file, since TensorStore buffers all that it is asked for at once."""
        array, out = self._array(name), np.empty([len(span) for span in index], self.dtypes[name])
        target = ts.array(out, copy=False, write=True)[ts.d[:].translate_to[[span.start for span in index]]]
        copies: deque[tuple[str, ts.WriteFutures]] = deque()

        def wait_until(in_flight: int) -> None:
            while len(copies) > in_flight:
                file, copy = copies.popleft()
                with self._store.explained("read", f"{array_name(name)}/{file}"):
                    copy.result()

        for file, held in self._tensors[name].files().items():
            pairs = zip(index, held, strict=True)
            if all(both := tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)):
                copies.append((file, target[slices(both)].write(array[slices(both)])))
                wait_until(0 if self._store.folder else _BUCKET_READS_AHEAD)
        wait_until(0)
        return out

    def _array(self, name: str) -> ts.TensorStore:
        if name not in self._arrays:
            spec = array_spec(self._store, name) | {"fill_missing_data_reads": False}  # or they read as zeros
            with self._store.explained("read", f"{array_name(name)}/zarr.json"):
                opening = ts.open(spec, read=True, shape=self.shapes[name], dtype=ts.dtype(self.dtypes[name]))
                self._arrays[name] = opening.result()
        return self._arrays[name]
