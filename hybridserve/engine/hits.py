"""Looks waiting sequences up in the prefix cache, and remembers the answers, since long prompts are slow."""

from collections.abc import Collection

from hybridserve.cache.coordinator import Coordinator, Match
from hybridserve.engine.request import Sequence

_TOKENS_PER_STEP, _LEAST_CHARGE = 1 << 19, 1 << 10
"""A step looks up prompts of this many tokens in all. Each counts as at least the second number."""
_FIRST_ESTIMATES, _RENEWALS = _TOKENS_PER_STEP // 2, _TOKENS_PER_STEP // 4
"""Estimates are made only while the step has looked up fewer tokens, which leaves some for admissions."""
_FRESH_STEPS = 512
"""For how many steps a lookup serves as an estimate."""


class Hits:
    """The hits of one rank's waiting sequences: exact for one about to start, and estimated for the rest."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._known: dict[Sequence, tuple[int, int]] = {}  # a hit's length, and the step at which it expires
        self._latest: tuple[Sequence, Match] | None = None
        self._step = self._spent = 0

    @property
    def exhausted(self) -> bool:
        """Whether this step has done its share of lookups, so that more would hold the decodes up."""
        return self._spent >= _TOKENS_PER_STEP

    def start_step(self) -> None:
        self._step, self._spent, self._latest = self._step + 1, 0, None

    def lookup(self, sequence: Sequence) -> Match:
        """The exact hit. Within a step, a change to the cache must be followed by `forget`."""
        if self._latest is None or self._latest[0] is not sequence:
            match = self._coordinator.lookup(sequence.namespace, sequence.tokens, sequence.hit_limit())
            self._latest, self._known[sequence] = (
                (sequence, match),
                (match.position, self._step + _FRESH_STEPS),
            )
            self._spent += max(len(sequence.tokens), _LEAST_CHARGE)
        return self._latest[1]

    def forget(self, sequence: Sequence) -> None:
        self._known.pop(sequence, None)
        self._latest = None

    def to_prefill(self, sequence: Sequence) -> int:
        return len(sequence.tokens) - self.lookup(sequence).position

    def prefills_at_most(self, sequence: Sequence, tokens: int) -> bool:
        """Whether it could start with so short a prefill. A yes is exact, and a no may be out of date."""
        hit, expiry = self._known.get(sequence, (0, 0))
        may_renew = (
            tokens > 0 and expiry <= self._step and self._spent < (_RENEWALS if expiry else _FIRST_ESTIMATES)
        )
        return (may_renew or len(sequence.tokens) - hit <= tokens) and self.to_prefill(sequence) <= tokens

    def is_cold_and_evicts(self, sequence: Sequence) -> bool:
        """Whether most of it must be computed, into more pages than are free."""
        layout, tokens = self._coordinator.layout, self.to_prefill(sequence)
        room = (self._coordinator.free_pages - layout.state_pages) * layout.page_size
        return tokens > max(room, len(sequence.tokens) // 2)

    def footprint(self, sequences: Collection[Sequence]) -> int:
        """The tokens' worth of pages that they take, where a request's samples share their prompt."""
        layout = self._coordinator.layout
        prompts = {sequence.request_id: sequence.sampling.prompt_length for sequence in sequences}
        replies = sum(len(sequence.tokens) - sequence.sampling.prompt_length for sequence in sequences)
        return sum(prompts.values()) + replies + len(sequences) * layout.state_pages * layout.page_size
