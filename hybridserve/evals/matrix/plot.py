"""The table as a picture: a panel for each measure, and a bar for each configuration."""

from pathlib import Path

from matplotlib.figure import Figure

from hybridserve.evals.matrix.compare import Row
from hybridserve.evals.matrix.configurations import COLD

_SHARES = {"agreement": "Agreement with cold", "hit_rate": "Hit rate", "acceptance": "Acceptance"}
_COLD, _HOLDS, _LOWER = "#8c8c8c", "#2b6cb0", "#d9480f"


def draw(title: str, rows: list[Row], path: Path) -> None:
    """A bare `Figure` is drawn by Agg, so it needs no display and leaves the caller's pyplot alone."""
    panels = [("score", "Score", ".3f"), *((field, name, ".1%") for field, name in _SHARES.items())]
    generates = any(row.tokens_per_second for row in rows)
    panels.append(("tokens_per_second", "Tokens/s", ",.1f") if generates else ("seconds", "Seconds", ".1f"))
    names = [row.configuration + " (LOWER)" * row.below_cold for row in rows]
    colours = [_COLD if row.configuration == COLD else _LOWER if row.below_cold else _HOLDS for row in rows]

    figure = Figure(figsize=(12, 1.2 + 0.45 * len(rows)), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for axes, (field, name, style) in zip(figure.subplots(1, len(panels), sharey=True), panels, strict=True):
        values = [getattr(row, field) for row in rows]
        lengths = [value or 0 for value in values]
        bars = axes.barh(names, lengths, color=colours)
        axes.bar_label(bars, ["-" if value is None else format(value, style) for value in values], padding=3)
        longest = max(*lengths, 1 if field == "score" or field in _SHARES else 0)
        axes.set(
            title=name, xticks=[], xlim=(1.4 * min(*lengths, 0), 1.4 * longest), ylim=(len(rows) - 0.5, -0.5)
        )
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=120)
