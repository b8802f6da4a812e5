"""Notices conversations that return to find their prefixes evicted, and says when they should wait.

Such a return shows that memory holds too few conversations. If each starts as soon as it fits, running
requests fill the pool, every finished turn is evicted before its next, and nothing ever hits.
"""

from hybridserve.cache.coordinator import Coordinator
from hybridserve.engine.request import Sequence

MAX_HELD_STEPS, TOKENS_PER_HELD_STEP = 1024, 64
"""A sequence is held for one step for every so many tokens lost, so a small loss hardly delays it."""
_RUNNING_SHARE = 1 / 3
"""While running requests hold less of the pool, nothing is held. The rest keeps the turns that have ended."""
_REMEMBERED = 1024
_SAMPLE_TOKENS = 32


class ThrashGuard:
    """Remembers one rank's latest prompts, each by a hash of a few tokens that end at a power of two."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._prompts: dict[int, None] = {}  # the oldest first

    def note_arrival(self, sequence: Sequence) -> None:
        landmark = _landmark(sequence)
        places = (at for at in (landmark, landmark // 2) if _key(sequence, at) in self._prompts)
        sequence.computed_before = next(places, 0)

    def note_stop(self, sequence: Sequence) -> None:
        sequence.computed_before = 0  # a reply that was preempted is not held
        self._prompts.pop(key := _key(sequence, _landmark(sequence)), None)
        self._prompts[key] = None
        if len(self._prompts) > _REMEMBERED:
            del self._prompts[next(iter(self._prompts))]

    def holds(self, sequence: Sequence, hit: int, running: int) -> bool:
        """Whether a sequence with this hit should not start in this step, beside that many running ones."""
        patience = min((sequence.computed_before - hit) // TOKENS_PER_HELD_STEP, MAX_HELD_STEPS)
        pool = self._coordinator.attention.pool
        used = pool.size - pool.available + running * self._coordinator.layout.state_pages
        return running > 0 and sequence.held_steps < patience and used > _RUNNING_SHARE * pool.size


def _landmark(sequence: Sequence) -> int:
    """A power of two well before the prompt's end, which the next turn may rewrite."""
    return 1 << (sequence.sampling.prompt_length * 7 // 8).bit_length() >> 1


def _key(sequence: Sequence, end: int) -> int:
    return hash((sequence.namespace, end, *sequence.tokens[max(end - _SAMPLE_TOKENS, 0) : end]))
