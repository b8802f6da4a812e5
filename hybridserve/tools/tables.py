"""Markdown tables, as the benchmarks print them."""

from collections.abc import Iterable, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = header, ["---", *["---:"] * (len(header) - 1)], *rows
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
