"""A running request's share of the cache: its `Allocation`, its snapshot `Marks`, and its `Resume` point."""

import bisect
import dataclasses
import enum
import math
from collections.abc import Callable
from typing import NamedTuple

from hybridserve.cache.pool import ensure
from hybridserve.cache.tree import Namespace, Node

INTERVAL = 2048
"""Tokens between the fallback snapshots along a long prompt or reply."""
SPARE_INTERVAL = 256
"""Tokens between the spare snapshots along a prompt. It is a whole number of the prefill kernels' chunks."""
MOST_EXTRAS = 128
"""The most snapshots that idle memory takes in a burst.

Each step earns one more, and so do each `SPARE_INTERVAL` tokens prefilled. Either costs a hundred times what
writing a state does, so snapshots take a bounded share of the throughput, however short the messages are.
"""


class Mark(enum.IntEnum):
    """Why a snapshot is wanted. Where two reasons meet at one position, the greater counts."""

    SPARE = 0
    """It might be hit. It takes only memory that nothing better wants."""
    FALLBACK = 1
    """The same, but it is also saved to the tiers, where there is room for the unlikely."""
    TURN = 2
    """The conversation's next request will resume here."""
    SHARED = 3
    """Many requests may resume here."""


# The chances that the next request on a prompt's path parts from it in each way. Only their ratios matter.
_AT_MARK = {Mark.SPARE: 0.01, Mark.FALLBACK: 0.03, Mark.TURN: 1.0, Mark.SHARED: 0.5}
_AT_MESSAGE, _NEAR_START, _ANYWHERE = 0.002, 0.02, 0.005
_END_TOKENS, _START_TOKENS = 64, 8192
"""Half of the forks near a prompt's end, or its start, lie within this many tokens of it."""


@dataclasses.dataclass(frozen=True)
class SnapshotHints:
    """Positions in a chat's prompt, found by rendering what could follow it."""

    preamble_end: int | None = None
    """Where the tools and the system prompt end."""
    next_user: int | None = None
    """How much of the prompt stands unchanged once the user speaks again."""
    next_tool: int | None = None
    """The same, once a tool's result comes back. None if there are no tools."""
    messages: tuple[int, ...] = ()
    """Where the text of each of its latest messages starts, in order."""

    def moved(self, move: Callable[[int], int]) -> "SnapshotHints":
        """The same places, in a prompt whose positions have changed."""
        preamble_end, next_user, next_tool = (
            at and move(at) for at in (self.preamble_end, self.next_user, self.next_tool)
        )
        return SnapshotHints(preamble_end, next_user, next_tool, tuple(map(move, self.messages)))


class Marks:
    """The positions at which one request wants snapshots, each with its reason."""

    def __init__(self, prompt_length: int, hints: SnapshotHints, spare_every: int | None) -> None:
        self.preamble_end, self.messages = hints.preamble_end or 0, hints.messages
        self.prompt_length = prompt_length
        self.is_raw, self._near_end = hints.next_user is None, 0.0
        self.placed: dict[int, Mark] = {}
        self._spare_every = spare_every
        self.add(hints.preamble_end, Mark.SHARED)
        self.add(hints.next_user, Mark.TURN)
        if hints.next_tool != prompt_length:
            self.add(hints.next_tool, Mark.TURN)
        reply_stands = hints.next_user in (None, prompt_length) or hints.next_tool == prompt_length
        self.reply_end = Mark.TURN if reply_stands else Mark.SPARE
        # The last token is always computed, so a repeat resumes just before it. Chats seldom repeat.
        self.add(prompt_length - 1, Mark.FALLBACK if self.is_raw else Mark.SPARE)

    def add(self, position: int | None, mark: Mark) -> None:
        if position:
            self.placed[position] = max(mark, self.placed.get(position, mark))

    def add_fork(self, position: int, fallback: int, page_size: int) -> None:
        """Marks where two prompts part. It matters only if no other snapshot lies just before it."""
        others = (at for at, mark in self.placed.items() if at < position and mark is not Mark.SPARE)
        self.add(position, Mark.SHARED if position - max(fallback, *others, 0) >= page_size else Mark.SPARE)

    def expect(self, *, continues: bool, near_end: float) -> None:
        """Takes what the cache has seen, for a raw prompt. A chat has its hints instead.

        `continues` is whether it extends a conversation, and so will hardly be repeated. `near_end` is the
        chance that the next prompt parts from it just before its end.
        """
        if self.is_raw:
            self._near_end = near_end
            if continues and self.placed.get(self.prompt_length - 1) is Mark.FALLBACK:
                self.placed[self.prompt_length - 1] = Mark.SPARE

    def may_want(self, position: int) -> bool:
        """A quick test for decodes, which nearly always want nothing."""
        return bool(self._spare_every) or position % INTERVAL == 0 or position in self.placed

    def between(self, start: int, end: int) -> dict[int, Mark]:
        """The marks after `start`, up to and including `end`."""
        found: dict[int, Mark] = {}
        for every, mark in (self._spare_every, Mark.SPARE), (INTERVAL, Mark.FALLBACK):
            if every:
                found |= dict.fromkeys(range((start // every + 1) * every, end + 1, every), mark)
        for position, mark in self.placed.items():
            if start < position <= end:
                found[position] = max(mark, found.get(position, mark))
        return found

    def extras(self, start: int, end: int) -> set[int]:
        """The further positions in that span, within the prompt, at which idle memory may take a snapshot."""
        first = (start // SPARE_INTERVAL + 1) * SPARE_INTERVAL
        messages = self.messages[bisect.bisect(self.messages, start) : bisect.bisect(self.messages, end)]
        return {*range(first, min(end + 1, self.prompt_length), SPARE_INTERVAL), *messages}

    def next_after(self, position: int) -> float:
        """The next position at which a snapshot is sure to be wanted."""
        later = (at for at, mark in self.placed.items() if at > position and mark >= Mark.TURN)
        return min(later, default=max(self.prompt_length, position + 1))

    def chance(self, start: int, end: float, ending: Mark | None = None) -> float:
        """The chance that the next request parts from this one at `start`, or later but before `end`.

        With an `ending`, the request has ended within that span.
        """
        chance = self._reaches(start) - self._reaches(end) + (0 if ending is None else _AT_MARK[ending])
        for position, mark in self.placed.items():
            if start <= position < end:
                chance += _AT_MARK[mark]
        if messages := self.messages:
            chance += _AT_MESSAGE * (bisect.bisect_left(messages, end) - bisect.bisect_left(messages, start))
        return chance

    def _reaches(self, position: float) -> float:
        """The chance of a fork at an unmarked place in the prompt, at `position` or later."""
        if (left := self.prompt_length - position) <= 0:
            return 0.0
        early = _START_TOKENS / (_START_TOKENS + position) - _START_TOKENS / (
            _START_TOKENS + self.prompt_length
        )
        return (
            self._near_end * left / (left + _END_TOKENS)
            + _NEAR_START * early
            + _ANYWHERE * left / self.prompt_length
        )


NULL_SLOT = -1


class PageGrant(NamedTuple):
    """The pages of one group with which a request starts."""

    covers: int
    """How many tokens the cached pages among `table` hold for this request."""
    table: tuple[int, ...]
    copy: tuple[int, int] | None
    """Source and target, where the hit ends inside a page. It must precede the request's first step."""
    lookahead: int = 0
    """How many cached entries past `covers` the request needs too."""


class StateGrant(NamedTuple):
    """The recurrent state from which a request starts."""

    covers: int
    """How many tokens the state in `slot` has absorbed."""
    slot: int


@dataclasses.dataclass(frozen=True)
class Resume:
    """A start position, with every group's data for it. It cannot be made if they disagree."""

    position: int
    pages: tuple[PageGrant, ...]
    """One for each paged group."""
    state: StateGrant | None
    page_size: int

    def __post_init__(self) -> None:
        position, state = self.position, self.state
        for pages in self.pages:
            ensure(pages.covers == position, f"resuming at {position} with pages for {pages.covers} tokens")
            ensure(len(pages.table) * self.page_size > position, f"no page for position {position}")
            part_used = position % self.page_size + pages.lookahead > 0
            ensure((pages.copy is not None) == part_used, "a part-used page must be copied")
        if state is not None:
            ensure(state.covers == position, f"resuming at {position} with a state of {state.covers} tokens")
            ensure((state.slot == NULL_SLOT) == (position == 0), "only position 0 starts from zeros")


class PendingSnapshot(NamedTuple):
    """A slot that holds, or is about to receive, a state that may become a snapshot."""

    slot: int
    mark: Mark | None
    """None if it is wanted only should the request turn out to have ended there."""
    tokens_saved: float = math.inf
    """What it is expected to save, if it took its slot only because nothing better wanted the memory."""


class Commit(NamedTuple):
    """Applies a verify window's accepted tokens to a recurrent state, so that it can serve as a snapshot."""

    read: int
    write: int
    tokens: int


class Advance(NamedTuple):
    """One row of a step: the tokens that it computes, and the state slots that it uses."""

    start: int
    end: int
    read: int = NULL_SLOT
    write: int = NULL_SLOT
    snapshots: tuple[tuple[int, int], ...] = ()
    """Positions, and the slots that receive the state at them."""
    verifies: bool = False
    """Whether it has drafts. Until it has run, `start` and `end` are then only upper bounds."""


@dataclasses.dataclass(eq=False, slots=True)
class Allocation:
    """The pages and slots that a running request holds. Only the coordinator and its groups change it."""

    namespace: Namespace
    tokens: list[int]
    """The request's own list, which grows as tokens are sampled."""
    marks: Marks
    planned: int
    """Tokens handed to the device, if every draft in flight is accepted."""
    written: int
    """Tokens whose step has finished. Only these are ever published."""
    tip: Node | None = None
    """The tree's node at the end of what it has published, or None if it publishes nothing."""
    capacity: int = 0
    """How many tokens its pages can hold."""
    has_run: bool = False
    """Whether its first row has finished, so that the page that it copied can be let go."""

    slot: int = NULL_SLOT
    """The slot that its latest row writes."""
    source_slot: int = NULL_SLOT
    """The snapshot that its first row reads, until that row is planned."""
    shared_slot: int = NULL_SLOT
    """That snapshot, if many requests resume from it. It is held to the end, as the pages before it are."""
    started: bool = False
    written_slot: int = NULL_SLOT
    """The slot that received the state at `written`."""
    kept: dict[int, PendingSnapshot] = dataclasses.field(default_factory=dict)
    """The snapshots that rows in flight are writing, by position."""

    windows_in_flight: int = 0
    unfolded: int = 0
    """How many of the written tokens wait in `written_slot`'s window, and have not reached its state."""
    aside: int = NULL_SLOT
    """The slot of a verify window in flight, set aside since it may hold a state worth a snapshot."""
    reserved: list[int] = dataclasses.field(default_factory=list)
    """Slots for the snapshots that may be committed from the windows in flight."""
