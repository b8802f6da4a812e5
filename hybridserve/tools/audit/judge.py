"""Compares answers with the cold ones, within a tolerance that separates rounding from real faults."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hybridserve.tools.audit.cases import Answer, Attempt
from hybridserve.tools.audit.cold import ColdEngine
from hybridserve.utils import console

FLOAT32_LIMIT = 1e-3
NOISE_MARGIN = 3
"""The limit, in multiples of the largest rounding error that a sample of the requests shows."""

_EPSILON = {"float8_e4m3fn": 2**-3, "bfloat16": 2**-7, "float16": 2**-10, "float32": 0}
_NOISE_SAMPLES, _CONTROLS = 48, 12
_CHUNK_SHARES = 0.35, 0.2, 0.6, 0.8
_LOST_TOKEN = -4
"""The index of the prompt token that a control drops, to show what a real fault would look like."""


@dataclasses.dataclass(frozen=True)
class Tolerance:
    dtype: str
    """The narrowest type that the engine computes or caches in."""
    noise: float = 0
    controls: tuple[float, ...] = ()
    """How far logprobs moved when a prompt lost one token on purpose."""

    @property
    def exact(self) -> bool:
        return self.dtype == "float32"

    @property
    def limit(self) -> float:
        return FLOAT32_LIMIT if self.exact else NOISE_MARGIN * max(self.noise, _EPSILON[self.dtype])

    @property
    def controls_caught(self) -> int:
        return sum(error > self.limit for error in self.controls)

    @property
    def blind(self) -> bool:
        """Whether the limit is so wide that it would let most lost tokens pass."""
        return 2 * self.controls_caught < len(self.controls)


class Verdict(NamedTuple):
    error: float
    """The largest difference in a logprob."""
    ties: int
    """How many tokens differ only because two candidates were almost equally likely."""
    fault: str | None


def narrowest(*dtypes: str) -> str:
    return max(dtypes, key=_EPSILON.__getitem__)


def calibrate(dtype: str, attempts: Sequence[Attempt], cold: ColdEngine) -> Tolerance:
    """Measures rounding noise on the cold engine alone, so that a fault cannot widen the tolerance."""
    if dtype == "float32":
        return Tolerance(dtype)
    samples = _spread([a for a in attempts if len(a.prompt) > 1], _NOISE_SAMPLES)
    to_damage = _spread([a for a in attempts if len(a.prompt) > -2 * _LOST_TOKEN], _CONTROLS)
    noise, controls = [], []
    with console.progress("Measuring noise", len(samples) + len(to_damage)) as bar:
        for attempt in samples:
            rechunked = cold.rechunked(attempt, _CHUNK_SHARES[0])
            noise.append(_error_before_divergence(cold.answer(attempt), rechunked))
            bar.update()
        for attempt in to_damage:
            shortened = attempt.prompt[:_LOST_TOKEN] + attempt.prompt[_LOST_TOKEN + 1 :]
            damaged = attempt._replace(prompt=shortened)
            controls.append(_error_before_divergence(cold.answer(attempt), cold.answer(damaged)))
            bar.update()
    return Tolerance(dtype, _largest_finite(noise), tuple(controls))


def judge(attempt: Attempt, cold: ColdEngine, tolerance: Tolerance) -> Verdict:
    """Checks every token of an answer. After a tie, the cold engine goes on from the answer's token."""
    answer = attempt.answer
    if len(answer.logprobs) != len(answer.tokens):
        return Verdict(0, 0, f"it has {len(answer.tokens)} tokens but logprobs for {len(answer.logprobs)}")
    worst, ties, start = 0.0, 0, 0
    expected = cold.answer(attempt)
    for position, (token, logprobs) in enumerate(zip(answer.tokens, answer.logprobs, strict=True)):
        if position - start == len(expected.tokens):
            return Verdict(worst, ties, f"it goes on past token {position - 1}, where the cold reply ends")
        cold_logprobs, limit = expected.logprobs[position - start], tolerance.limit
        worst = max(worst, error := distance(logprobs, cold_logprobs))
        if error > limit and not tolerance.exact:
            limit = NOISE_MARGIN * _noise_at(attempt, position, cold_logprobs, cold)
        if error > limit:
            fault = f"at token {position} of the reply, a logprob is {error:.3g} from cold"
            return Verdict(worst, ties, fault)
        if token == (wanted := expected.tokens[position - start]):
            continue
        if tolerance.exact or cold.pick(attempt, position, {token: limit, wanted: -limit}) != token:
            return Verdict(worst, ties, f"token {position} of the reply is {token}, and cold it is {wanted}")
        ties += 1
        if (start := position + 1) in (len(answer.tokens), attempt.params.max_tokens):
            expected = Answer([], [])
        else:
            expected = cold.answer(attempt, start)
    if len(answer.tokens) < start + len(expected.tokens):
        return Verdict(worst, ties, f"it ends after {len(answer.tokens)} tokens, and the cold reply goes on")
    return Verdict(worst, ties, None)


def distance(ours: dict[int, float], theirs: dict[int, float]) -> float:
    """Returns the largest provable difference in a token's logprob between two top-k lists."""
    if any(map(math.isnan, (*ours.values(), *theirs.values()))):
        return math.inf
    gaps = [abs(ours[t] - theirs[t]) for t in ours.keys() & theirs if ours[t] != theirs[t]]
    for one, other in (ours, theirs), (theirs, ours):
        # A token that a list lacks is at most as likely as its last but one: the last may be a rare sample.
        ceiling = sorted(other.values())[:2][-1]
        gaps += [one[token] - ceiling for token in one.keys() - other]
    return max([0.0, *gaps])


def _noise_at(attempt: Attempt, position: int, cold_logprobs: dict[int, float], cold: ColdEngine) -> float:
    """Measures the noise at one position, since a few magnify rounding far more than the sample did."""
    others = (cold.rechunked(attempt, share, position).logprobs[0] for share in _CHUNK_SHARES)
    return _largest_finite(distance(cold_logprobs, other) for other in others)


def _largest_finite(errors: Iterable[float]) -> float:
    """The largest error but for NaN and infinity, which are faults and must not widen the tolerance."""
    return max(filter(math.isfinite, errors), default=0)


def _error_before_divergence(one: Answer, other: Answer) -> float:
    errors = []
    for position, logprobs in enumerate(zip(one.logprobs, other.logprobs, strict=False)):
        errors.append(distance(*logprobs))
        if one.tokens[position] != other.tokens[position]:
            break
    return max(errors)


def _spread(attempts: Sequence[Attempt], count: int) -> list[Attempt]:
    count = min(count, len(attempts))
    return [attempts[index * len(attempts) // count] for index in range(count)]
