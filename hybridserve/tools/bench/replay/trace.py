"""A trace: requests in their order of arrival. It has no text, only lengths and which prefixes are shared."""

import dataclasses
from typing import NamedTuple

from hybridserve.cache.allocation import SnapshotHints


class TokenRun(NamedTuple):
    """A run of tokens. Its first token identifies it, so that a long text takes little memory."""

    first: int
    length: int


type Text = tuple[TokenRun, ...]


def length_of(text: Text) -> int:
    return sum(run.length for run in text)


def tokens_of(text: Text) -> list[int]:
    tokens: list[int] = []
    for first, length in text:
        tokens += [first] * length
    return tokens


class Arrival(NamedTuple):
    """A request. Each of its runs names a whole prefix: wherever it appears, the same runs precede it."""

    conversation: int
    prompt: Text
    replies: tuple[Text, ...] = ((),)
    """One for each sample. An empty one was not recorded, and leaves nothing in the cache."""
    hints: SnapshotHints = SnapshotHints()


class WorkingSet(NamedTuple):
    """The most that a trace needs cached at one time."""

    tokens: int
    states: int


@dataclasses.dataclass(frozen=True)
class Trace:
    name: str
    arrivals: list[Arrival]
    working_set: WorkingSet
    recorded: bool
    at_once: int = 1
    """How many requests run together."""
    block: int = 1
    """The tokens for which one recorded hash stands."""
    users: int | None = None
    """How many recorded conversations are open at a time."""

    @property
    def requests(self) -> int:
        """Each sample counts as one."""
        return sum(len(arrival.replies) for arrival in self.arrivals)

    @property
    def prompt_tokens(self) -> int:
        return sum(len(arrival.replies) * length_of(arrival.prompt) for arrival in self.arrivals)

    @property
    def new_tokens(self) -> int:
        """Prompt tokens that no earlier prompt or reply had after the same prefix."""
        seen: set[TokenRun] = set()
        new = 0
        for arrival in self.arrivals:
            new += sum(run.length for run in arrival.prompt if run not in seen)
            seen.update(arrival.prompt, *arrival.replies)
        return new

    @property
    def longest(self) -> int:
        """The most tokens in a prompt and its reply."""
        return max(length_of(a.prompt) + max(1, *map(length_of, a.replies)) for a in self.arrivals)
