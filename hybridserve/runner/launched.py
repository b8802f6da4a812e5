"""A step that the devices may still be running, and how its results are read."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from hybridserve.runner.batch import Scores, StepResult
from hybridserve.runner.programs import NOTHING
from hybridserve.runner.sampling import ScoreArrays


class Launched(NamedTuple):
    """Lists of request slots are by rank, and arrays hold the ranks' own end to end."""

    sampled_requests: list[list[int]]
    tokens: Any
    """If nothing was sampled, any array that is ready once the step has run."""
    scores: ScoreArrays | None
    scored_requests: list[list[int]]
    """The request slot of each prompt token that was scored."""
    prompt_scores: list[ScoreArrays]
    proposed: Any = None

    def next_drafts(self, rank: int) -> dict[int, list[int]]:
        """By request slot, what the next step will verify. It is a second wait, so only masks are worth it."""
        rows = [] if self.proposed is None else self._of(rank, self.proposed).tolist()
        return {
            request_slot: _unpadded(row)
            for request_slot, row in zip(self.sampled_requests[rank], rows, strict=False)
        }

    def result(self, rank: int) -> StepResult:
        """Waits for the devices."""
        result, request_slots = StepResult({}, {}, {}, {}), self.sampled_requests[rank]
        sampled = self._of(rank, self.tokens).tolist()
        for request_slot, tokens, drafts in (
            zip(request_slots, *sampled, strict=False) if request_slots else ()
        ):
            if tokens[0] != NOTHING:
                result.tokens[request_slot] = _unpadded(tokens)
                if drafts[0] != NOTHING:
                    result.drafts[request_slot] = _unpadded(drafts)
        if self.scores is not None:
            by_offset = map(_by_row, zip(*self._scores_of(rank, self.scores), strict=True))
            result.scores.update(zip(request_slots, map(list, zip(*by_offset, strict=True)), strict=False))
        scored = itertools.chain.from_iterable(_by_row(self._scores_of(rank, s)) for s in self.prompt_scores)
        for request_slot, scores in zip(self.scored_requests[rank], scored, strict=False):
            result.prompt_scores.setdefault(request_slot, []).append(scores)
        return result

    def _of(self, rank: int, array: Any) -> np.ndarray:
        length = len(array) // len(self.sampled_requests)
        return np.asarray(array)[rank * length : (rank + 1) * length]

    def _scores_of(self, rank: int, arrays: ScoreArrays) -> tuple[np.ndarray, ...]:
        return tuple(self._of(rank, array) for array in arrays)


def _unpadded(row: list[int]) -> list[int]:
    return row[: row.index(NOTHING)] if row[-1] == NOTHING else row


def _by_row(arrays: tuple[np.ndarray, ...]) -> list[Scores]:
    return [Scores(*row) for row in zip(*(array.tolist() for array in arrays), strict=True)]
