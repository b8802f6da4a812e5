"""Reads prompts from text, JSON or CSV files, however an editor, a shell or a spreadsheet saved them."""

import csv
import enum
import gzip
import io
import itertools
import json
import re
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Self, cast

from hybridserve.tools.batch.entries import InputRow, entry_from

_GZIP_MAGIC = b"\x1f\x8b"
_PIECE = 1 << 16
_NOT_TEXT = "save the prompts as text, JSON Lines or CSV, in UTF-8 (Excel's 'CSV UTF-8')"
_JSON_START = re.compile(r'\s*(\[\s*\{|\[|\{)\s*"')
_PROMPT_COLUMNS = {"prompt", "messages", "question", "text", "input", "instruction", "query", "problem"}
"""A first line with one of these among its cells is a table's header, whatever the file's name."""
_CONTENT = re.compile(r"[^\s\ufeff]")
_LONGEST_TOKEN = 16
"""An error this near the end of what was read may be a literal or an escape that was cut in two."""
_DELIMITERS = ",\t;|"
_LONGEST_CELL = (1 << 31) - 1


class TextSource:
    """An input's text. It reads a copy, since a pipe reads only once and a file may be edited mid-job."""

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
        """Yields the text from its start, as lines or parts of long lines, with line ends normalised."""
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
        """Yields whole lines, without the byte order marks that concatenated files leave."""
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


class Format(enum.StrEnum):
    AUTO = "auto"
    TEXT = "text"
    JSONL = "jsonl"
    CSV = "csv"


class PromptFile:
    """A file of prompts. It can be iterated many times, and holds one row in memory at a time.

    `-` is standard input. `more_fields` are extra fields to read. With `prompt_field`, that field is
    the prompt or the chat, and all but `more_fields` are data.
    """

    def __init__(
        self, path: Path, form: Format, more_fields: tuple[str, ...] = (), prompt_field: str | None = None
    ) -> None:
        if form is Format.TEXT and prompt_field is not None:
            raise ValueError("A text file has no fields, so --prompt-field does not go with it.")
        self._source, self._more_fields, self._prompt_field = TextSource(path), more_fields, prompt_field
        try:
            self.form = self._likely_form() if form is Format.AUTO else form
        except ValueError:
            self._source.close()
            raise

    def __iter__(self) -> Iterator[InputRow]:
        place, in_table = None, self.form is Format.CSV
        for place, record in self._records():
            yield entry_from(place, record, self._more_fields, self._prompt_field, in_table=in_table)
        if place is None:
            raise ValueError(f"There are no prompts in {self._source.name}{' below its header' * in_table}.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._source.close()

    def _records(self) -> Iterator[tuple[str, Any]]:
        source = self._source
        if self.form is Format.JSONL:
            return json_records(source)
        if self.form is Format.CSV:
            return table_records(source)
        lines = enumerate(source.lines(), 1)
        return ((f"{source.name}, line {n}", line.removesuffix("\n")) for n, line in lines if line.strip())

    def _likely_form(self) -> Format:
        filled = (piece for piece in self._source.pieces() if piece.strip())
        start = "".join(itertools.islice(filled, 3)).lstrip("\ufeff")
        if self._source.suffix in (".json", ".jsonl", ".ndjson") or _JSON_START.match(start):
            return Format.JSONL
        if self._source.suffix in (".csv", ".tsv") or self._prompt_field is not None:
            return Format.CSV
        cells = [cell.lower() for cell in header_cells(start.partition("\n")[0])]
        named = _PROMPT_COLUMNS.intersection(cells) and all(len(cell.split()) <= 2 for cell in cells)
        return Format.CSV if cells == ["prompt"] or (len(cells) > 1 and named) else Format.TEXT


def read_prompts(
    path: Path, form: Format, more_fields: tuple[str, ...] = (), prompt_field: str | None = None
) -> list[InputRow]:
    """Reads a whole `PromptFile` into a list, and refuses OpenAI's batch format."""
    with PromptFile(path, form, more_fields, prompt_field) as file:
        entries = list(file)
    if call := next((entry for entry in entries if entry.is_call), None):
        raise ValueError(f"{call.place}: only `generate` reads OpenAI's batch format.")
    return entries


def json_records(source: TextSource) -> Iterator[tuple[str, Any]]:
    """Yields each JSON value with its line. Only one is in memory at a time, even within an array."""
    text = _JsonReader(source)
    while first := text.next_character():
        if first != "[":
            yield text.place, text.value()
            continue
        text.skip()
        items = 0
        while (following := text.next_character()) != "]":
            if not following or (items and following != ","):
                cause = "Expecting ',' or ']'" if following else "the file ends inside an array"
                raise ValueError(f"{text.place}: this is not valid JSON ({cause}).")
            if items:
                text.skip()
                text.next_character()
            items += 1
            yield f"{text.place}, item {items}", text.value()
        text.skip()


class _JsonReader:
    """A streaming JSON reader, which buffers the text that it has read and not yet parsed."""

    def __init__(self, source: TextSource) -> None:
        self._name, self._pieces = source.name, source.pieces()
        self._text, self._at, self._line = "", 0, 1
        self._decode = json.JSONDecoder().raw_decode

    @property
    def place(self) -> str:
        return f"{self._name}, line {self._line}"

    def next_character(self) -> str:
        """Skips white space and returns the next character, or an empty string at the end."""
        while not (found := _CONTENT.search(self._text, self._at)):
            self._move_to(len(self._text))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def skip(self) -> None:
        self._at += 1

    def value(self) -> Any:
        while True:
            try:
                value, end = self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                noticed = self._line + self._text.count("\n", self._at, error.pos)
                cut = error.msg.startswith("Unterminated") or error.pos + _LONGEST_TOKEN > len(self._text)
                if not (cut and self._read_more()):
                    place = self.place + f" (noticed on line {noticed})" * (noticed != self._line)
                    raise ValueError(f"{place}: this is not valid JSON ({error.msg}).") from None
            except RecursionError:
                raise ValueError(f"{self.place}: this JSON nests too deeply.") from None
            else:
                self._move_to(end)
                return value

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        """At least doubles the unparsed text, so that a long value is parsed only a few times."""
        parts, added = [self._text[self._at :]], 0
        for piece in self._pieces:
            parts.append(piece)
            if (added := added + len(piece)) > len(parts[0]):
                break
        self._text, self._at = "".join(parts), 0
        return added > 0


def table_records(source: TextSource) -> Iterator[tuple[str, dict[str, str]]]:
    """Yields each CSV row's line, and its cells by column name."""
    rows = _rows(source)
    _, header = next(rows, ("", []))
    names = [cell.strip() for cell in header]
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"{source.name} has more than one column named {twice[0]!r}.")
    for place, row in rows:
        if len(row) != len(names):
            raise ValueError(
                f"{place}: this row has {len(row)} cells, and the header, which must come first, has "
                f"{len(names)} ({', '.join(map(repr, names))}). Put quotes around a cell that holds a "
                "delimiter or a line break."
            )
        if row != header:  # as where files were joined
            cells = enumerate(zip(names, row, strict=True), 1)
            yield place, {name or f"column {number}": cell for number, (name, cell) in cells if name or cell}


def header_cells(line: str) -> list[str]:
    return [cell.strip(' "\n') for cell in line.split(_delimiter_of(line, ","))]


def _rows(source: TextSource) -> Iterator[tuple[str, list[str]]]:
    lines, skipped = source.lines(), 0
    delimiter = "\t" if source.suffix == ".tsv" else ","
    for header in lines:
        if declared := re.fullmatch(r"sep=(.)\n", header):  # Excel's
            delimiter = declared[1]
        elif header.strip():
            break
        skipped += 1
    else:
        return
    delimiter = _delimiter_of(header, delimiter)
    csv.field_size_limit(_LONGEST_CELL)
    reader = csv.reader(
        itertools.chain([header], lines),
        delimiter=delimiter,
        skipinitialspace=f"{delimiter} " in header,  # otherwise a prompt's first space is its own
        strict=True,
    )
    while True:
        place = f"{source.name}, line {skipped + reader.line_num + 1}"
        try:
            row = next(reader, None)
        except csv.Error as error:
            raise ValueError(
                f"{place}: this is not valid CSV ({error}). A cell that starts with a quote must end with "
                "one, and each quote within it must be doubled."
            ) from None
        if row is None:
            return
        if any(cell.strip() for cell in row):
            yield place, row


def _delimiter_of(header: str, usual: str) -> str:
    """Guesses the delimiter from the header alone, since prompts are full of commas."""
    unquoted = re.sub(r'"[^"]*"', "", header)
    return max(usual + _DELIMITERS, key=unquoted.count)
