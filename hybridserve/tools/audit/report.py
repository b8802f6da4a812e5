"""An audit's findings, and how they are printed."""

import dataclasses
import statistics
from typing import NamedTuple

from hybridserve.tools.audit.cases import TIERS, Answer, Attempt, Case, Kind
from hybridserve.tools.audit.driver import CaseResult
from hybridserve.tools.audit.judge import Tolerance, Verdict
from hybridserve.tools.reporting import aligned_table

_HEADINGS = "Cases", "Requests", "Hits", "Preempted", "Accepted", "Rejected", "Ties", "Worst error", "Result"


class Fault(NamedTuple):
    case: Case
    """The case, cut down to the requests that can have caused the fault."""
    what: str
    attempt: Attempt | None = None
    """None if the engine failed, rather than gave a wrong answer."""
    cold: Answer | None = None

    def __str__(self) -> str:
        place = f"{self.case.kind}, {self.case.name}"
        if self.attempt is None:
            return f"{place}: {self.what}"
        number, prompt, _, answer, _ = self.attempt
        source = f" in the {answer.tier} tier" * (answer.tier in TIERS)
        cached = f"{answer.cached_tokens} of {len(prompt)} tokens cached{source}"
        return f"{place}, request {number} ({cached}): {self.what}"

    @property
    def size(self) -> tuple[int, int]:
        asks = self.case.asks
        return len(asks), sum(len(ask.tokens) + (ask.params.max_tokens or 0) for ask in asks)


@dataclasses.dataclass
class KindTotals:
    """The totals of one kind of case."""

    requests: int = 0
    left_out: int = 0
    hits: int = 0
    """Requests with a cache hit. A tier's row counts only those that the tier served."""
    lost: int = 0
    """Evicted requests that the row's tier did not serve."""
    preemptions: int = 0
    accepted: int = 0
    rejected: int = 0
    ties: int = 0
    error: float = 0
    faults: list[Fault] = dataclasses.field(default_factory=list)

    def count(self, result: CaseResult) -> None:
        self.left_out += result.left_out
        case = result.case
        if case.kind in TIERS:
            served = [a.answer.tier == case.kind for a in result.attempts if case.comes_back(a.number)]
            self.hits += served.count(True)
            self.lost += served.count(False)
        else:
            self.hits += sum(attempt.answer.cached_tokens > 0 for attempt in result.attempts)
        self.preemptions += result.preemptions
        self.accepted += result.accepted
        self.rejected += result.rejected
        if result.failure:
            self.faults.append(Fault(result.case, f"the engine {result.failure}"))

    def note(self, verdict: Verdict) -> None:
        self.requests += 1
        self.ties += verdict.ties
        self.error = max(self.error, verdict.error)


@dataclasses.dataclass
class Report:
    rows: dict[Kind, KindTotals]
    tolerance: Tolerance
    caches: bool = False
    speculates: bool = False
    replays: bool = False
    stopped_by: str | None = None
    """An engine's failure outside any case."""

    @property
    def faults(self) -> list[Fault]:
        """All faults, the smallest case first."""
        return sorted((fault for row in self.rows.values() for fault in row.faults), key=lambda f: f.size)

    @property
    def failed(self) -> bool:
        return bool(self.faults or self.stopped_by)

    def gaps(self, kind: Kind) -> list[str]:
        """Lists what cases of this kind should have exercised but did not, such as a cache hit."""
        row = self.rows[kind]
        if not row.requests:
            return ["not reached" if self.failed else "nothing fits the context"]
        if self.replays:
            return []
        missing = {
            "no cache hit": self.caches and not row.hits and kind not in TIERS,
            "no hit from this tier": kind in TIERS and not row.hits,
            f"{row.lost} evicted requests did not come back": row.hits and row.lost,
            "no preemption": kind is Kind.PREEMPTIONS and not row.preemptions,
            "no draft accepted": self.speculates and not row.accepted,
            "no draft rejected": self.speculates and not row.rejected,
        }
        return [gap for gap, is_missing in missing.items() if is_missing]

    def text(self) -> str:
        table = aligned_table([_HEADINGS, *map(self._cells, self.rows)])
        return "\n".join([*table, "", *self._notes(), self._conclusion()])

    def _cells(self, kind: Kind) -> tuple[str, ...]:
        row, gaps = self.rows[kind], self.gaps(kind)
        result = f"NOT EXERCISED: {', '.join(gaps)}" if gaps else "ok"
        return (
            kind,
            str(row.requests),
            str(row.hits) if self.caches else "-",
            str(row.preemptions),
            *(str(drafts) if self.speculates else "-" for drafts in (row.accepted, row.rejected)),
            str(row.ties),
            f"{row.error:.1e}" if row.requests else "-",
            f"FAULT in {len(row.faults)}" if row.faults else result,
        )

    def _notes(self) -> list[str]:
        tolerance, notes = self.tolerance, []
        if tolerance.exact:
            notes.append(
                f"In float32, tokens must equal the cold ones, and logprobs be within {tolerance.limit}."
            )
        elif any(row.requests for row in self.rows.values()):
            notes.append(
                f"In {tolerance.dtype}, chunking the cold run differently moves logprobs by up to "
                f"{tolerance.noise:.2g}, so the limit is {tolerance.limit:.2g}."
            )
        if controls := tolerance.controls:
            notes.append(
                f"Losing one prompt token moves them by {statistics.median(controls):.2g} at the median; "
                f"the limit catches {tolerance.controls_caught} of {len(controls)} such losses."
            )
        if left_out := sum(row.left_out for row in self.rows.values()):
            notes.append(f"Left out {left_out} requests that the engine's limits or chat template refuse.")
        for kind, row in self.rows.items():
            if row.lost and not row.hits:
                notes.append(f"WARNING: the {kind} tier is configured but NEVER HIT, so it was not checked.")
        if self.stopped_by:
            notes.append(f"The audit stopped because {self.stopped_by}.")
        return notes

    def _conclusion(self) -> str:
        if faults := self.faults:
            return f"FAILED. The smallest fault of {len(faults)}: {faults[0]}."
        if self.failed:
            return "FAILED."
        if self.tolerance.blind:
            return "INCONCLUSIVE: no fault showed, but this much noise could hide one. Try --dtype float32."
        if self.replays:
            return "PASSED. The saved fault did not recur."
        passed = f"All {sum(row.requests for row in self.rows.values())} answers match the cold ones"
        if unexercised := [kind for kind in self.rows if self.gaps(kind)]:
            return f"PASSED IN PART. {passed}, but these were not exercised: {', '.join(unexercised)}."
        return f"PASSED. {passed}."
