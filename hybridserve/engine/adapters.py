"""Decides which LoRA adapters a rank's devices hold, and so which waiting sequences may start."""

from collections import Counter

from hybridserve.engine.request import Sequence
from hybridserve.runner.batch import NO_ADAPTER

PATIENCE = 32
"""How often a sequence finds every slot in use before one is kept for it. Until then, the adapters that are
there go on taking requests, which keeps the batch full."""


class AdapterSlots:
    """An adapter keeps its slot while a running sequence uses it, and afterwards until the slot is needed."""

    def __init__(self, count: int) -> None:
        self._unused = list(range(count))[::-1]
        self._slots: dict[str, int] = {}  # by digest, with the one that was loaded longest ago first
        self._users: Counter[str] = Counter()
        self._draining: str | None = None

    def start_step(self) -> None:
        self._draining = None

    def admits(self, sequence: Sequence) -> bool:
        """Ask in the queue's order, since a sequence that has waited long closes a slot to later ones."""
        if sequence.adapter is None:
            return True
        if (digest := sequence.adapter.digest) in self._slots:
            return digest != self._draining
        if self._unused or len(self._users) < len(self._slots):
            return True
        sequence.adapter_waits += 1
        if sequence.adapter_waits > PATIENCE:
            self._draining = next(iter(self._slots))
        return False

    def take(self, sequence: Sequence) -> int:
        """The slot for a sequence that was admitted."""
        if sequence.adapter is None:
            return NO_ADAPTER
        if (digest := sequence.adapter.digest) not in self._slots:
            idle = (other for other in self._slots if other not in self._users)
            self._slots[digest] = self._unused.pop() if self._unused else self._slots.pop(next(idle))
        self._users[digest] += 1
        return self._slots[digest]

    def release(self, sequence: Sequence) -> None:
        if sequence.adapter:
            self._users -= Counter([sequence.adapter.digest])
