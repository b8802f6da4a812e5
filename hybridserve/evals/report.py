"""The table, and what it means."""

from hybridserve.evals.matrix.compare import SIGNIFICANCE, Row
from hybridserve.evals.matrix.configurations import COLD
from hybridserve.evals.matrix.results import Results

_HEADINGS = (
    "Configuration",
    "Score",
    "Agreement",
    "Hit rate",
    "Acceptance",
    "Seconds",
    "Tokens/s",
    "Cut off",
    "Against cold",
)


def title(results: Results) -> str:
    settings, items = results.settings, len(next(iter(results.runs.values())).outcomes)
    counted = f"{items} item" + "s" * (items > 1)
    return f"{settings['model']} in {results.dtype} on {settings['suite']['name']} ({counted})"


def text(results: Results, rows: list[Row]) -> str:
    lines = [_HEADINGS, *map(_cells, rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    table = [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, figures, widths[1:]), verdict]).rstrip()
        for name, *figures, verdict in lines
    ]
    return "\n".join([title(results), "", *table, "", *_notes(results, rows), _conclusion(results, rows)])


def _cells(row: Row) -> tuple[str, ...]:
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


def _verdict(row: Row) -> str:
    if row.configuration == COLD or row.agreement is None:
        return ""
    if not row.worse + row.better:
        return "same score"
    chance = "" if row.p_value is None else f", p = {row.p_value:.2g}"
    return "LOWER: " * row.below_cold + f"{row.worse} worse, {row.better} better{chance}"


def _notes(results: Results, rows: list[Row]) -> list[str]:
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
            notes.append(f"{name} accepted no draft, so this suite tested only their rejection.")
        if results.dtype == "float32" and row.agreement not in (None, 1):
            notes.append(f"{name} changed some answers, which float32 should not allow; run `audit` on it.")
    return notes


def _conclusion(results: Results, rows: list[Row]) -> str:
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
