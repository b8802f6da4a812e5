"""Draws the README's plot from the table that `hybridserve bench --trace` wrote into the performance page.

Usage: python -m scripts.plot_cache_gain

The table has no column for an engine without a prefix cache. Such an engine prefills every prompt token, so
that bar is counted from the same seeded trace.
"""

import argparse
import re
from typing import NamedTuple

import matplotlib
from matplotlib.figure import Figure

from hybridserve.tools.bench.replay import BUDGETS, GRID
from hybridserve.tools.bench.traces import make_trace
from scripts.write_performance_doc import PAGE

PLOT = PAGE.parent / "cache-gain.svg"
_PANELS = {"ample": "Ample memory", "a half": "Memory for half of the working set"}
_BARS = {
    "No prefix cache": "#c4c8cc",
    f"A snapshot every {GRID} tokens": "#6b7785",
    "hybridserve": "#1f6fd0",
}


class TraceResult(NamedTuple):
    name: str
    requests: int
    bars: dict[str, tuple[float, ...]]
    """By memory budget: the tokens prefilled for each new one, in the order of `_BARS`."""


def read_results(page: str) -> list[TraceResult]:
    results = []
    for row in re.findall(r"^\|.*\d \(\d.*", page.split("<!-- traces -->")[1].split("<!-- end -->")[0], re.M):
        name, requests, new_tokens, _, *cells = (cell.strip() for cell in row.strip("|").split("|"))
        trace = make_trace(name, int(requests.replace(",", "")), seed=0)
        if f"{trace.new_tokens:,}" != new_tokens:
            raise SystemExit("The traces have changed. Run: python -m scripts.write_performance_doc traces")
        bars = {}
        for budget, cell in zip(BUDGETS, cells, strict=True):
            ours, grid = map(float, re.findall(r"[\d.]+", cell))
            bars[budget] = trace.prompt_tokens / trace.new_tokens, grid, ours
        results.append(TraceResult(name, trace.requests, bars))
    return results


def draw(results: list[TraceResult]) -> Figure:
    figure = Figure(figsize=(8, 3.5), layout="constrained")
    panels = figure.subplots(1, len(_PANELS), sharex=True, sharey=True)
    for axes, (budget, title) in zip(panels, _PANELS.items(), strict=True):
        for index, (label, colour) in enumerate(_BARS.items()):
            places = [row + 0.28 * (index - 1) for row in range(len(results))]
            lengths = [result.bars[budget][index] for result in results]
            axes.bar_label(axes.barh(places, lengths, 0.26, color=colour, label=label), fmt="%.1f", padding=3)
        axes.set_title(title, loc="left", fontsize=10)
        axes.set(xticks=[], xmargin=0.1, ylim=(len(results) - 0.5, -0.5))
        axes.set_yticks(range(len(results)), [result.name for result in results])
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(
        "Tokens prefilled for each new prompt token (1.0 is the least possible)\n"
        f"Simulated: {results[0].requests:,} generated requests per trace, at Qwen3.5-4B's sizes",
        fontsize=11,
    )
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return figure


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    # Text stays text, which keeps the file small. The salt and the missing date make it the same each time.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "hybridserve", "font.size": 9}):
        draw(read_results(PAGE.read_text())).savefig(PLOT, metadata={"Date": None})
