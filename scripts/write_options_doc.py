"""Rewrites the tables of docs/reference/options.md from the options' definitions.

Usage: python -m scripts.write_options_doc
"""

import argparse
import dataclasses
import re
from pathlib import Path

from hybridserve.options import EngineOptions
from hybridserve.sampling_params import SamplingParams
from hybridserve.utils.checks import choices_of

PAGE = Path(__file__).parent.parent / "docs" / "reference" / "options.md"


def table(source: type) -> str:
    lines = ["| Option | Default | Meaning |", "|---|---|---|"]
    for field in dataclasses.fields(source):
        choices = ", ".join(f"`{choice}`" for choice in choices_of(field))
        meaning = field.metadata["help"] + f" One of {choices}." * bool(choices)
        lines.append(f"| `{field.name}` | `{field.default!r}` | {meaning} |")
    return "\n".join(lines)


def updated(page: str) -> str:
    for source in EngineOptions, SamplingParams:
        marker = f"<!-- {source.__name__} -->\n"
        page = re.sub(re.escape(marker) + r"(\|.*\n)*", f"{marker}{table(source)}\n", page)
    return page


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    PAGE.write_text(updated(PAGE.read_text()))
