"""Reads the JSON records in a file, a folder or an archive, and says where each of them stands."""

import bz2
import contextlib
import gzip
import io
import json
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from hybridserve.utils.console import log

_MAY_HOLD_RECORDS = re.compile(r"\.(json|jsonl|ndjson|tar|zip|t?gz|t?xz|t?bz2?|lzma|t?zst)$", re.IGNORECASE)
_MOST_LAYERS = 8
"""Of compression and archives around a file. An archive can be made to hold itself."""
_DAMAGE = (
    *(EOFError, OSError, KeyError, RuntimeError),
    *(lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, zlib.error),
)
_BRACE, _NOT_SPACE = re.compile("{"), re.compile(r"[^\s\ufeff]|\Z")
_DECODER = json.JSONDecoder()


class Record(NamedTuple):
    value: Any
    file: str
    text: str
    """All of the file."""
    start: int

    def place(self, part: Any = None) -> str:
        """Names the file, and the line at which the record starts or, if given, an object within it."""
        start = self.start
        for brace in _BRACE.finditer(self.text, start) if isinstance(part, dict) else ():
            with contextlib.suppress(ValueError):  # the brace is in a string
                if _DECODER.raw_decode(self.text, brace.start())[0] == part:
                    start = brace.start()
                    break
        return f"{self.file}, line {1 + self.text.count('\n', 0, start):,}"


def read_records(path: Path) -> Iterator[Record]:
    """Yields each file's records in their order. A file holds JSON values one after another, or in a list."""
    for name, content in _in_folder(path) if path.is_dir() else _unpacked(str(path), _read(path)):
        yield from _records(name, content)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}.") from error


def _in_folder(folder: Path) -> Iterator[tuple[str, bytes]]:
    for path in sorted(folder.rglob("*")):
        if not path.is_dir() and _is_wanted(str(folder), path.relative_to(folder).as_posix()):
            yield from _unpacked(str(path), _read(path))


def _is_wanted(container: str, member: str) -> bool:
    if any(part.startswith(".") and part != ".." for part in PurePosixPath(member).parts):
        return False  # such as the ._ files that macOS adds to an archive
    if not (wanted := bool(_MAY_HOLD_RECORDS.search(member))):
        log.info(f"Skipping {member} in {container}, since it is not named .json or .jsonl.")
    return wanted


def _unpacked(name: str, content: bytes, layers: int = 0) -> Iterator[tuple[str, bytes]]:
    """Yields the plain files within some bytes. It goes by content, since downloads often get wrong names."""
    if layers > _MOST_LAYERS:
        raise ValueError(f"{name} is packed more than {_MOST_LAYERS} times over.")
    try:
        if decompress := next((f for magic, f in _DECOMPRESSORS.items() if content.startswith(magic)), None):
            yield from _unpacked(name, decompress(content), layers + 1)
        elif content.startswith(b"PK"):
            with zipfile.ZipFile(io.BytesIO(content)) as zipped:
                for entry in zipped.infolist():
                    if not entry.is_dir() and _is_wanted(name, entry.filename):
                        yield from _unpacked(f"{name}/{entry.filename}", zipped.read(entry), layers + 1)
        elif content.startswith(b"ustar", 257):
            with tarfile.open(fileobj=io.BytesIO(content)) as tar:
                for member in tar:
                    if not member.isdir() and _is_wanted(name, member.name):
                        file = tar.extractfile(member) or io.BytesIO()
                        yield from _unpacked(f"{name}/{member.name}", file.read(), layers + 1)
        else:
            yield name, content
    except _DAMAGE as error:
        raise ValueError(f"Cannot unpack {name}: {str(error).rstrip('.')}.") from error


def _unbzip(content: bytes) -> bytes:
    return bz2.open(io.BytesIO(content)).read()


def _unzstd(content: bytes) -> bytes:
    try:
        import zstandard
    except ImportError:
        raise OSError("Zstandard needs `pip install zstandard`") from None
    parts = []
    try:
        while content:
            frame = zstandard.ZstdDecompressor().decompressobj()
            parts.append(frame.decompress(content))
            if not frame.eof:
                raise EOFError("it is cut short")
            content = frame.unused_data
    except zstandard.ZstdError as error:
        raise OSError(error) from error
    return b"".join(parts)


_DECOMPRESSORS: dict[bytes, Callable[[bytes], bytes]] = {
    b"\x1f\x8b": gzip.decompress,
    b"\xfd7zXZ\x00": lzma.decompress,
    b"\x5d\x00\x00": lzma.decompress,
    b"BZh": _unbzip,
    b"\x28\xb5\x2f\xfd": _unzstd,
}


def _records(name: str, content: bytes) -> Iterator[Record]:
    # Only numbers and hashes are used, so a stray byte in some other field does no harm.
    text = content.decode(json.detect_encoding(content), errors="replace")
    if "\0" in text[:1024]:
        raise ValueError(f"{name} is neither JSON nor packed as tar, zip, gzip, xz, bzip2 or Zstandard.")

    def skip_space(start: int) -> int:
        return next(_NOT_SPACE.finditer(text, start)).start()

    at, in_list = skip_space(0), False
    while at < len(text) or in_list:
        if text.startswith("]" if in_list else "[", at):
            at, in_list = skip_space(at + 1), not in_list
            continue
        try:
            value, end = _DECODER.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            raise ValueError(_not_json(Record(None, name, text, at), error)) from None
        yield Record(value, name, text, at)
        at = skip_space(end)
        at = skip_space(at + 1) if text.startswith(",", at) else at


def _not_json(record: Record, error: Exception) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return f"{record.place()}: this JSON is nested too deeply, or has a number that is too long."
    if error.pos >= (end := len(record.text.rstrip())):
        return f"{record._replace(start=end).place()}: the file ends in the middle of its JSON."
    began = record.place()
    where = record._replace(start=error.pos).place()
    hint = f" The record starts on {began.rpartition(', ')[2]}." * (began != where)
    return f"{where}, column {error.colno:,}: this is not valid JSON ({error.msg.removesuffix(' at')}).{hint}"
