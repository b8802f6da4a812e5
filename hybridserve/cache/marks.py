"""Where a request leaves snapshots of its recurrent state: the places where later ones will resume."""

import dataclasses
import enum

INTERVAL = 2048
"""Tokens between the snapshots along a long prompt or reply."""


class Mark(enum.IntEnum):
    """Why a snapshot is wanted. Where two reasons meet at one position, the greater counts."""

    SPARE = 0
    """It might help. It takes only memory that nothing better wants, and is the first to go."""
    TURN = 1
    """The conversation's next request resumes here, and then it has served."""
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
    """The positions that one request wants kept."""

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
