"""A prompt file's text, a piece at a time, from a file or a pipe, compressed or not."""

import gzip
import io
import json
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

_GZIP_MAGIC = b"\x1f\x8b"
_PIECE = 1 << 16
_NOT_TEXT = "save the prompts as text, JSON Lines or CSV, in UTF-8 (Excel's 'CSV UTF-8')"


class Source:
    """Reads a private copy, since a pipe can be read only once and a file can be edited during a long job."""

    def __init__(self, path: Path) -> None:
        piped = str(path) == "-"
        self.name = "standard input" if piped else str(path)
        self.suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        try:
            original = sys.stdin.buffer if piped else path.open("rb")
        except OSError as error:
            raise ValueError(f"Cannot read {self.name}: {error.strerror}.") from error
        try:
            self._copy = tempfile.TemporaryFile()  # noqa: SIM115
            shutil.copyfileobj(original, self._copy)
            self._copy.flush()
        except OSError as error:
            raise ValueError(
                f"Cannot copy {self.name} to {tempfile.gettempdir()} (TMPDIR): {error.strerror}."
            ) from error
        finally:
            if not piped:
                original.close()

    def close(self) -> None:
        self._copy.close()

    def pieces(self) -> Iterator[str]:
        """From the start. Each is a line, or a part of a long one, and every line end is a newline."""
        line = 1
        try:
            with open(self._copy.fileno(), "rb", closefd=False) as raw:
                compressed = _start_of(raw).startswith(_GZIP_MAGIC)
                data = cast(IO[bytes], gzip.GzipFile(fileobj=raw)) if compressed else raw
                with io.TextIOWrapper(data, json.detect_encoding(_start_of(data))) as text:
                    while piece := text.readline(_PIECE):
                        if "\0" in piece:
                            raise ValueError(f"{self.name}, line {line}: this is binary data; {_NOT_TEXT}.")
                        line += piece.endswith("\n")
                        yield piece.removesuffix("\x1a")  # with which `copy` on Windows ends a file
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(error.encoding, "replace").count("\n")
            raise ValueError(
                f"{self.name}, line {line}: this is not valid Unicode text; {_NOT_TEXT}."
            ) from None
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{self.name} is a damaged or incomplete gzip file ({error}).") from None

    def lines(self) -> Iterator[str]:
        """Files that were joined leave a byte order mark at the start of a line, which is dropped."""
        parts: list[str] = []
        for piece in self.pieces():
            parts.append(piece)
            if piece.endswith("\n"):
                yield "".join(parts).lstrip("\ufeff")
                parts.clear()
        if parts:
            yield "".join(parts).lstrip("\ufeff")


def _start_of(data: IO[bytes]) -> bytes:
    data.seek(0)
    start = data.read(4)
    data.seek(0)
    return start
