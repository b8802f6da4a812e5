"""Reads prompts from text, JSON or CSV files, however an editor, a shell or a spreadsheet saved them."""

import enum
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from hybridserve.tools.batch.entries import Entry, entry_from
from hybridserve.tools.batch.json_records import json_records
from hybridserve.tools.batch.source import Source
from hybridserve.tools.batch.table_records import header_cells, table_records

_JSON_START = re.compile(r'\s*(\[\s*\{|\[|\{)\s*"')
_PROMPT_COLUMNS = {"prompt", "messages", "question", "text", "input", "instruction", "query", "problem"}
"""A first line with one of these among its cells is a table's header, whatever the file's name."""


class Format(enum.StrEnum):
    AUTO = "auto"
    TEXT = "text"
    JSONL = "jsonl"
    CSV = "csv"


class PromptFile:
    """Its entries can be gone through any number of times, with one of them in memory.

    `-` is standard input. `more_fields` are others that the caller reads. With `prompt_field`, that field is
    the prompt or the chat, and all but `more_fields` are data.
    """

    def __init__(
        self, path: Path, form: Format, more_fields: tuple[str, ...] = (), prompt_field: str | None = None
    ) -> None:
        if form is Format.TEXT and prompt_field is not None:
            raise ValueError("A text file has no fields, so --prompt-field does not go with it.")
        self._source, self._more_fields, self._prompt_field = Source(path), more_fields, prompt_field
        try:
            self.form = self._likely_form() if form is Format.AUTO else form
        except ValueError:
            self._source.close()
            raise

    def __iter__(self) -> Iterator[Entry]:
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
) -> list[Entry]:
    """All of a `PromptFile`, which must hold prompts and not calls to the API."""
    with PromptFile(path, form, more_fields, prompt_field) as file:
        entries = list(file)
    if call := next((entry for entry in entries if entry.is_call), None):
        raise ValueError(f"{call.place}: only `generate` reads OpenAI's batch format.")
    return entries
