"""What passes between a device's cache and the tiers behind it, as plain values."""

import dataclasses
from typing import Any, NamedTuple, Protocol

from hybridserve.cache.tree import Namespace

CHUNK = 256
"""Tiers hold pages in runs of this many tokens. Every `block_size` divides it."""


class Save(NamedTuple):
    """A newly cached prefix to copy to the tiers. It must be read before the next step's rows run."""

    namespace: Namespace
    tokens: list[int]
    pages: tuple[list[int], ...]
    """For each paged group, from the first token."""
    slot: int
    spare: bool


class Need(NamedTuple):
    """What the device lacks of a prompt."""

    position: int
    """The hit that the device has by itself."""
    held: int
    """How many tokens its pages hold."""
    limit: int
    """The longest hit that the request could use."""


@dataclasses.dataclass(frozen=True)
class Offer:
    """The tiers have the pages from `start` to `end` and, for a hybrid, the state at `end`."""

    start: int
    end: int
    tier: str
    """The slowest tier that it needs."""
    entries: Any
    """Only the tiers look inside."""


class Load(NamedTuple):
    """Part of an offer to copy to the device. It can be hit already, so it precedes the next step's rows."""

    offer: Offer
    start: int
    end: int
    pages: tuple[list[int], ...]
    """For each paged group, from `start`."""
    slot: int


class TierLookup(Protocol):
    """One waiting request's look into the tiers."""

    def prefetch(self, need: Need) -> None: ...
    def ready(self, need: Need) -> bool:
        """Whether storage has answered, or has had its time. That runs from the first call."""

    def offer(self, need: Need) -> Offer | None: ...
    def close(self) -> None: ...


class LowerTiers(Protocol):
    """Host memory and storage, as the scheduler sees them."""

    tokens_per_step: int
    """The most that one step restores, so that other requests' steps hide the copy."""

    def search(self, namespace: Namespace, tokens: list[int]) -> TierLookup: ...
