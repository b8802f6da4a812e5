"""Compares each configuration's scores with the cold run's, and reports them as a table and a plot."""

import dataclasses
import math
import statistics
from pathlib import Path

from matplotlib.figure import Figure

from hybridserve.evals.results import COLD, EvalResults
from hybridserve.tools.reporting import aligned_table

SIGNIFICANCE = 0.05
_SAME_SCORE = 1e-3
"""Scores made from logprobs differ by this much, or this share, even in float32."""
_HEADINGS = (
    *("Configuration", "Score", "Agreement", "Hit rate", "Acceptance"),
    *("Seconds", "Tokens/s", "Cut off", "Against cold"),
)
_SHARES = {"agreement": "Agreement with cold", "hit_rate": "Hit rate", "acceptance": "Acceptance"}
_COLD, _HOLDS, _LOWER = "#8c8c8c", "#2b6cb0", "#d9480f"


@dataclasses.dataclass(frozen=True)
class ScoreRow:
    configuration: str
    score: float
    agreement: float | None
    """The share of items whose answer is the cold run's. None if there is no cold run."""
    worse: int
    better: int
    """How many items scored less, and more, than they did cold."""
    p_value: float | None
    """The sign test's chance that rounding alone makes this many worse. None in float32."""
    below_cold: bool
    """Whether the score is below the cold run's by more than noise."""
    hit_rate: float | None
    acceptance: float | None
    seconds: float
    tokens_per_second: float | None
    cut_off: int | None
    """How many items have a reply that ran out of tokens. None if no item has a finish reason."""
    errors: int
    """How many items could not be answered."""


def compare(results: EvalResults) -> list[ScoreRow]:
    return [_row(name, results) for name in results.settings["configurations"]]


def sign_test(worse: int, better: int) -> float:
    """The one-sided p-value of `worse` items getting worse, if a change is as likely either way."""
    changed = worse + better
    return sum(math.comb(changed, tails) for tails in range(worse, changed + 1)) / 2**changed


def _row(name: str, results: EvalResults) -> ScoreRow:
    run = results.runs[name]
    cold = {outcome.id: outcome for outcome in results.runs.get(COLD, run).outcomes}
    if sorted(outcome.id for outcome in run.outcomes) != sorted(cold):
        raise ValueError(f"The suite did not give {name} and {COLD} the same items.")
    pairs = [(outcome, cold[outcome.id]) for outcome in run.outcomes]
    changes = [
        outcome.score - baseline.score
        for outcome, baseline in pairs
        if not math.isclose(outcome.score, baseline.score, rel_tol=_SAME_SCORE, abs_tol=_SAME_SCORE)
    ]
    worse = sum(change < 0 for change in changes)
    p_value = None if results.dtype == "float32" else sign_test(worse, len(changes) - worse)
    lower = round(math.fsum(changes), 9) < 0  # tenths gained and lost do not cancel exactly
    tokens = sum(outcome.output_tokens for outcome in run.outcomes)
    endings = [outcome.finish_reason for outcome in run.outcomes]
    agreement = statistics.fmean(outcome.answer == baseline.answer for outcome, baseline in pairs)
    return ScoreRow(
        configuration=name,
        score=statistics.fmean(outcome.score for outcome, _ in pairs),
        agreement=agreement if COLD in results.runs else None,
        worse=worse,
        better=len(changes) - worse,
        p_value=p_value,
        below_cold=lower and (p_value is None or p_value < SIGNIFICANCE),
        hit_rate=_ratio(run.cached_tokens, run.prompt_tokens),
        acceptance=_ratio(run.accepted_tokens, run.draft_tokens),
        seconds=run.seconds,
        tokens_per_second=_ratio(tokens, run.seconds) if tokens else None,
        cut_off=endings.count("length") if any(endings) else None,
        errors=endings.count("error"),
    )


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def title(results: EvalResults) -> str:
    settings, items = results.settings, len(next(iter(results.runs.values())).outcomes)
    counted = f"{items} item" + "s" * (items > 1)
    return f"{settings['model']} in {results.dtype} on {settings['suite']['name']} ({counted})"


def text(results: EvalResults, rows: list[ScoreRow]) -> str:
    table = aligned_table([_HEADINGS, *map(_cells, rows)])
    return "\n".join([title(results), "", *table, "", *_notes(results, rows), _conclusion(results, rows)])


def _cells(row: ScoreRow) -> tuple[str, ...]:
    figures = (
        (row.score, ".3f"),
        (row.agreement, ".1%"),
        (row.hit_rate, ".1%"),
        (row.acceptance, ".1%"),
        (row.seconds, ".1f"),
        (row.tokens_per_second, ",.1f"),
        (row.cut_off, ","),
    )
    shown = ("-" if value is None else format(value, style) for value, style in figures)
    return row.configuration, *shown, _verdict(row)


def _verdict(row: ScoreRow) -> str:
    if row.configuration == COLD or row.agreement is None:
        return ""
    if not row.worse + row.better:
        return "same score"
    chance = "" if row.p_value is None else f", p = {row.p_value:.2g}"
    return "LOWER: " * row.below_cold + f"{row.worse} worse, {row.better} better{chance}"


def _notes(results: EvalResults, rows: list[ScoreRow]) -> list[str]:
    notes = []
    if (compiling := sum(run.compile_seconds for run in results.runs.values())) >= 1:
        notes.append(f"The times leave out start-up, and {compiling:.0f} s of compiling.")
    for row in rows:
        name, run = row.configuration, results.runs[row.configuration]
        if row.cut_off:
            notes.append(
                f"{name} had replies cut off in {row.cut_off:,} of {len(run.outcomes):,} items, "
                "by max_tokens or the context's end; they were graded as they stood."
            )
        if failed := next((outcome for outcome in run.outcomes if outcome.finish_reason == "error"), None):
            notes.append(
                f"{name} could not answer {row.errors:,} of {len(run.outcomes):,} items. "
                f"The first is {failed.id}: {failed.error}"
            )
        if run.resumes:
            notes.append(
                f"{name} was stopped, and resumed with an empty cache, so its hit rate and speed are not "
                "those of an unbroken run."
            )
        if name.startswith("cache") and not row.hit_rate:
            notes.append(f"{name} reused no token, so this suite did not test the cache.")
        if name not in (COLD, "cache") and not row.acceptance:
            tested = "tested only their rejection" if run.draft_tokens else "did not test speculation"
            notes.append(f"{name} accepted no draft, so this suite {tested}.")
        if results.dtype == "float32" and row.agreement not in (None, 1):
            notes.append(f"{name} changed some answers, which float32 should not allow; run `audit` on it.")
    return notes


def _conclusion(results: EvalResults, rows: list[ScoreRow]) -> str:
    beyond = "" if results.dtype == "float32" else f" by more than rounding explains (p < {SIGNIFICANCE})"
    if failed := [row.configuration for row in rows if row.below_cold]:
        return f"FAILED: {', '.join(failed)} scored below cold{beyond}."
    if any(row.errors for row in rows):
        return "INCOMPLETE: some items could not be answered, and count against the score."
    if len(rows) == 1:
        return f"Only the {rows[0].configuration} configuration ran, so nothing was compared."
    if not any(outcome.score for outcome in results.runs[COLD].outcomes):
        return "INCONCLUSIVE: the cold run scored nothing, so no score could fall; go by the agreement."
    return f"PASSED: no configuration scored below cold{beyond}."


def draw(title: str, rows: list[ScoreRow], path: Path) -> None:
    """Saves a bar chart of the rows. It avoids pyplot, which needs a display and has global state."""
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
