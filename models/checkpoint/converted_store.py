"""A folder or a bucket that holds a converted checkpoint. TensorStore is the client for all of them."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorstore as ts

_URL = re.compile(r"([a-z][a-z0-9+]+)://([^/]*)/*(.*?)/*", re.IGNORECASE)
_RETRIES = {"max_retries": 6, "initial_delay": "0.5s"}
"""About a minute. TensorStore's own would wait a quarter of an hour for a mistyped endpoint."""


def is_url(location: str) -> bool:
    return bool(_URL.fullmatch(location))


class CheckpointStore:
    """Each file appears whole or not at all."""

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
        """Of all files, at any depth."""
        with self.explained("list"):
            return {name.decode(errors="replace") for name in self.files.list().result() if name}

    def is_empty(self) -> bool:
        if self.folder is None:
            return not self.names()
        # A killed write leaves such a file, and a new disk has such a folder.
        entries = self.folder.iterdir() if self.folder.exists() else ()
        return all(entry.suffix == ".__lock" or entry.name == "lost+found" for entry in entries)

    def delete(self, name: str) -> None:
        """A file, or a folder with all that is in it."""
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
        """TensorStore's errors run to a screenful, of which the start is the cause."""
        try:
            yield
        except ValueError as error:
            cause = " ".join(re.split(r" \[[\w ]+='", str(error))[0].split()).rstrip(".: ")
            if "No space left" in cause or "quota exceeded" in cause:
                raise ValueError(f"The disk is full, so {self.path(name)} cannot be written.") from error
            damage = ", which is damaged" * (verb == "read" and cause.startswith(_SIGNS_OF_DAMAGE))
            raise ValueError(f"Cannot {verb} {self.path(name)}{damage} ({cause}).") from error


_SIGNS_OF_DAMAGE = "DATA_LOSS", "FAILED_PRECONDITION", "INVALID_ARGUMENT", "OUT_OF_RANGE"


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
