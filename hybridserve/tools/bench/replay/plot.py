"""Plots the tokens prefilled for each new one against the cache's size, with a panel for each trace."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from hybridserve.tools.bench.replay.comparison import GIVEN, Comparison
from hybridserve.utils import checks
from hybridserve.utils.console import size

_SUFFIXES = ".svg", ".png", ".pdf"
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "hybridserve", "font.size": 9, "text.parse_math": False}
"""An SVG's text stays text, which keeps it small. The salt makes it the same each time."""


def check_path(path: Path) -> None:
    """Refuses a bad path before the replay has taken its minutes."""
    checks.one_of("The suffix of --plot", path.suffix.lower(), _SUFFIXES)
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"--plot needs a file in a folder that exists, not {path}.")


def save(comparisons: list[Comparison], path: Path) -> None:
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        undated = {"Date": None} if path.suffix.lower() == ".svg" else None
        draw(comparisons).savefig(path, dpi=150, metadata=undated)


def draw(comparisons: list[Comparison]) -> Figure:
    columns = min(len(comparisons), 2)
    rows = -(-len(comparisons) // columns)
    figure = Figure(figsize=(8, 0.8 + 3 * rows), layout="constrained")
    for number, comparison in enumerate(comparisons, 1):
        _draw_panel(figure.add_subplot(rows, columns, number), comparison)
    figure.suptitle(f"Tokens prefilled for each new one, replayed at the sizes of {comparisons[0].model}")
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)
    return figure


def _draw_panel(axes: Axes, comparison: Comparison) -> None:
    varies_host = GIVEN in comparison.ours and any(comparison.host_bytes.values())
    sizes = comparison.host_bytes if varies_host else comparison.cache_bytes
    for label, tokens, style in (
        ("hybridserve", comparison.ours, {"color": "#1f6fd0", "marker": "o", "linewidth": 2, "zorder": 3}),
        ("LRU, if states took no memory", comparison.lru, {"color": "#d9822b", "marker": "s"}),
        ("The clairvoyant limit", comparison.clairvoyant, {"color": "#6b7785", "ls": "--"}),
    ):
        ratios = [tokens[name] / comparison.new_tokens for name in sizes]
        axes.plot([n / 2**30 for n in sizes.values()], ratios, label=label, markersize=4, **style)
    if GIVEN in sizes:
        label = f"Chosen: {size(sizes[GIVEN])}"
        axes.axvline(sizes[GIVEN] / 2**30, label=label, color="#6b7785", linewidth=0.8, linestyle=":")
    axes.set_title(comparison.title, loc="left")
    if varies_host:
        axes.set_xlabel(f"Host tier, GiB, behind a device cache of {size(comparison.cache_bytes[GIVEN])}")
    else:
        axes.set_xlabel("Cache, GiB")
    axes.set_ylabel("Prefilled / new tokens (log scale)")
    axes.set(xlim=(0, None), yscale="log")  # the figures that matter lie between 1 and 2
    axes.set_ylim(0.9, max(2.2, axes.get_ylim()[1]))
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.grid(color="#e4e7ea")
    axes.spines[["top", "right"]].set_visible(False)
