"""What the scheduler asks of the device, and what comes back, as plain Python values.

A request is known here by its request slot: its index in the device's per-request arrays.
"""

import dataclasses
import enum
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:  # the scheduler imports no NumPy
    import numpy as np


class ImagePatches(Protocol):
    """An image as the vision tower reads it."""

    @property
    def grid(self) -> tuple[int, int]: ...
    def patches(self) -> "np.ndarray": ...


@dataclasses.dataclass(frozen=True)
class PlacedImage:
    start: int
    """The position of its first token."""
    rows: int
    columns: int
    """Of tokens."""
    placeholder: int
    """The id of each of its tokens."""
    stand_in: int
    """What the caches see in place of that id."""
    picture: ImagePatches
    salt: str | None = None
    """Its request's."""

    @property
    def identity(self) -> tuple[int, str | None]:
        """Salts share no vectors, or skipping the tower would reveal that another had sent the image."""
        return self.stand_in, self.salt

    @property
    def end(self) -> int:
        return self.start + self.rows * self.columns

    @property
    def shift(self) -> int:
        """What it adds to the rotary positions after it: it takes only as many as its longer side."""
        return max(self.rows, self.columns) - self.rows * self.columns


SHORTLIST = 64
"""Up to this top_k, the sampler finds its cut-offs among the likeliest tokens alone."""


class SamplerKind(enum.IntEnum):
    """How much of the sampler a step needs. The host chooses, since a branch on a GPU would stall it."""

    ARGMAX = 0
    SHORTLIST = 1
    SEARCH = 2


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class Sampling:
    """One sample's settings, with every default filled in. Lengths count the prompt."""

    prompt_length: int
    min_length: int = 0
    max_length: int
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    seed: int = 0
    sample: int = 0
    stop_tokens: frozenset[int] = frozenset()
    logprobs: int | None = None
    masked: bool = False
    """Whether the host may send masks of the tokens that it can take."""

    @property
    def penalised(self) -> bool:
        return (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1, 0, 0)

    @property
    def sampler_kind(self) -> SamplerKind:
        if self.temperature and (self.top_k > SHORTLIST or (self.top_p < 1 and not self.top_k)):
            return SamplerKind.SEARCH
        adjusted = self.penalised or self.logit_bias or self.min_length > self.prompt_length
        if self.temperature or adjusted or self.masked or self.logprobs is not None:
            return SamplerKind.SHORTLIST
        return SamplerKind.ARGMAX


class NewRequest(NamedTuple):
    """A request takes a request slot, just before its first row runs."""

    request_slot: int
    sampling: Sampling
    tokens: list[int]
    pages: list[tuple[int, ...]]
    """Its table in each paged group."""
    copies: list[tuple[int, int] | None]
    """In each paged group, a page to copy, and where to."""
    shift: int = 0
    """What its images add to the rotary positions of its reply."""


class NewPage(NamedTuple):
    group: int
    request_slot: int
    place: int
    """Its index in the request slot's table."""
    page: int


class DecodeRow(NamedTuple):
    """The device knows the row's token, drafts and position, and whether its request has ended."""

    request_slot: int
    read: int
    write: int


class PrefillRow(NamedTuple):
    request_slot: int
    start: int
    tokens: list[int]
    read: int
    write: int
    snapshots: tuple[tuple[int, int], ...]
    """Positions, and the slots that receive the state at them."""
    samples: bool
    targets: list[int]
    """To score the prompt: the token that follows each of `tokens[unscored:]`, as far as the prompt goes."""
    unscored: int = 0
    images: tuple[PlacedImage, ...] = ()
    """All of its prompt's."""


class ScheduledBatch(NamedTuple):
    """The device takes its parts in this order."""

    commits: Sequence[tuple[int, int, int]]
    """Each is a slot to read, a slot to write, and how many tokens of the first one's window to fold in."""
    new_requests: list[NewRequest]
    new_pages: list[NewPage]
    decodes: list[DecodeRow]
    prefills: list[PrefillRow]

    @property
    def sampled_requests(self) -> list[int]:
        return [row.request_slot for row in self.decodes] + [
            row.request_slot for row in self.prefills if row.samples
        ]


IDLE = ScheduledBatch((), [], [], [], [])
"""For a rank that has nothing to do while others step."""


type Masks = dict[int, list[bytes]]
"""By request slot, for the first places of its window: a bit for each token that may be drawn there."""


class Scores(NamedTuple):
    """The logprob and rank of one token, and the likeliest tokens in its place."""

    logprob: float
    rank: int
    top_tokens: list[int]
    top_logprobs: list[float]


class StepResult(NamedTuple):
    """Keyed by request slot. A decode row whose request had ended on the device has no entry."""

    tokens: dict[int, list[int]]
    """The drafts that were accepted, and one more token unless the request ended with those."""
    drafts: dict[int, list[int]]
    scores: dict[int, list[Scores]]
    prompt_scores: dict[int, list[Scores]]
