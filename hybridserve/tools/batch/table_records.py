"""Reads CSV and TSV files that have a header."""

import csv
import itertools
import re
from collections.abc import Iterator

from hybridserve.tools.batch.source import Source

_DELIMITERS = ",\t;|"
_LONGEST_CELL = (1 << 31) - 1


def table_records(source: Source) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row by its columns' names, and its place."""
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


def _rows(source: Source) -> Iterator[tuple[str, list[str]]]:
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
    """Only the header decides, since prompts are full of commas."""
    unquoted = re.sub(r'"[^"]*"', "", header)
    return max(usual + _DELIMITERS, key=unquoted.count)
