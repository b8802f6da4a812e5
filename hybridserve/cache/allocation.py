"""A running request's share of the cache: its `Allocation`, its snapshot `Marks`, and its `Resume` point."""

import dataclasses
import enum
from typing import NamedTuple

from hybridserve.cache.pool import ensure
from hybridserve.cache.tree import Namespace, Node

INTERVAL = 2048
"""Tokens between the snapshots along a long prompt or reply."""


class Mark(enum.IntEnum):
    """Why a snapshot is wanted. Where two reasons meet at one position, the greater counts."""

    SPARE = 0
    """It might be hit. It takes only a slot that nothing better wants, and is evicted first."""
    TURN = 1
    """The conversation's next request will resume here. After that it becomes spare."""
    SHARED = 2
    """Many requests may resume here."""


@dataclasses.dataclass(frozen=True)
class SnapshotHints:
    """Positions in a chat's prompt, found by rendering what could follow it."""

    preamble_end: int | None = None
    """Where the tools and the system prompt end."""
    next_user: int | None = None
    """How much of the prompt stands unchanged once the user speaks again."""
    next_tool: int | None = None
    """The same, once a tool's result comes back. None if there are no tools."""


class Marks:
    """The positions at which one request wants snapshots, each with its reason."""

    def __init__(self, prompt_length: int, hints: SnapshotHints, spare_every: int | None) -> None:
        self.turn_start = hints.next_user
        self.placed: dict[int, Mark] = {}
        self._spare_every = spare_every
        self.add(hints.preamble_end, Mark.SHARED)
        self.add(hints.next_user, Mark.TURN)
        if hints.next_tool != prompt_length:
            self.add(hints.next_tool, Mark.TURN)
        reply_stands = hints.next_user in (None, prompt_length) or hints.next_tool == prompt_length
        self.reply_end = Mark.TURN if reply_stands else Mark.SPARE
        # The last token is always computed, so a repeat resumes just before it. Chats seldom repeat.
        self.add(prompt_length - 1, Mark.TURN if hints.next_user is None else Mark.SPARE)

    def add(self, position: int | None, mark: Mark) -> None:
        if position:
            self.placed[position] = max(mark, self.placed.get(position, mark))

    def add_fork(self, position: int, fallback: int, page_size: int) -> None:
        """Marks where two prompts part. It matters only if no other snapshot lies just before it."""
        others = (at for at, mark in self.placed.items() if at < position and mark is not Mark.SPARE)
        self.add(position, Mark.SHARED if position - max(fallback, *others, 0) >= page_size else Mark.SPARE)

    def may_want(self, position: int) -> bool:
        """A quick test for decodes, which nearly always want nothing."""
        return bool(self._spare_every) or position % INTERVAL == 0 or position in self.placed

    def between(self, start: int, end: int) -> dict[int, Mark]:
        """The marks after `start`, up to and including `end`."""
        found: dict[int, Mark] = {}
        for every, mark in (self._spare_every, Mark.SPARE), (INTERVAL, Mark.SHARED):
            if every:
                found |= dict.fromkeys(range((start // every + 1) * every, end + 1, every), mark)
        for position, mark in self.placed.items():
            if start < position <= end:
                found[position] = max(mark, found.get(position, mark))
        return found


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
    """Whether its first row has finished, so that the page and snapshot that it copied can be let go."""

    slot: int = NULL_SLOT
    """The slot that its latest row writes."""
    source_slot: int = NULL_SLOT
    """The snapshot that its first step reads."""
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
