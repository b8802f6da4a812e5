"""Holds each configuration to the cold run, item by item."""

import dataclasses
import math
import statistics

from hybridserve.evals.matrix.configurations import COLD
from hybridserve.evals.matrix.results import Results

SIGNIFICANCE = 0.05
_SAME_SCORE = 1e-3
"""Scores made from logprobs differ by this much, or this share, even in float32."""


@dataclasses.dataclass(frozen=True)
class Row:
    configuration: str
    score: float
    agreement: float | None
    """The share of items whose answer is the cold run's. None if there is no cold run."""
    worse: int
    better: int
    """How many items scored less, and more, than they did cold."""
    p_value: float | None
    """The chance that rounding would make as many of them worse. None in float32."""
    below_cold: bool
    """By more than noise."""
    hit_rate: float | None
    acceptance: float | None
    seconds: float
    tokens_per_second: float | None
    cut_off: int | None
    """How many items have a reply that ran out of tokens. None if no item has a finish reason."""
    errors: int
    """How many could not be answered."""


def compare(results: Results) -> list[Row]:
    return [_row(name, results) for name in results.settings["configurations"]]


def sign_test(worse: int, better: int) -> float:
    """The chance of at least `worse` tails, where each item that changed tossed a fair coin."""
    changed = worse + better
    return sum(math.comb(changed, tails) for tails in range(worse, changed + 1)) / 2**changed


def _row(name: str, results: Results) -> Row:
    run = results.runs[name]
    cold = {outcome.id: outcome for outcome in results.runs.get(COLD, run).outcomes}
    if sorted(outcome.id for outcome in run.outcomes) != sorted(cold):
        raise ValueError(f"The suite did not give {name} and {COLD} the same items.")
    pairs = [(outcome, cold[outcome.id]) for outcome in run.outcomes]
    changes = [
        own.score - other.score
        for own, other in pairs
        if not math.isclose(own.score, other.score, rel_tol=_SAME_SCORE, abs_tol=_SAME_SCORE)
    ]
    worse = sum(change < 0 for change in changes)
    p_value = None if results.dtype == "float32" else sign_test(worse, len(changes) - worse)
    lower = round(math.fsum(changes), 9) < 0  # tenths gained and lost do not cancel exactly
    tokens = sum(outcome.output_tokens for outcome in run.outcomes)
    endings = [outcome.finish_reason for outcome in run.outcomes]
    agreement = statistics.fmean(own.answer == other.answer for own, other in pairs)
    return Row(
        configuration=name,
        score=statistics.fmean(own.score for own, _ in pairs),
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
