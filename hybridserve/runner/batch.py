"""The scheduler's output and a step's result, as plain Python values.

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
    """An image, and where its tokens lie in a prompt."""

    start: int
    """The position of its first token."""
    rows: int
    columns: int
    """Its height and width, in tokens."""
    placeholder: int
    """The id of each of its tokens."""
    stand_in: int
    """A hash of its content, which the prefix cache sees in place of that id."""
    picture: ImagePatches
    salt: str | None = None
    """Its request's cache salt."""

    @property
    def identity(self) -> tuple[int, str | None]:
        """The key for reusing its vectors. It has the salt, since timing would reveal another's image."""
        return self.stand_in, self.salt

    @property
    def end(self) -> int:
        return self.start + self.rows * self.columns

    @property
    def shift(self) -> int:
        """The offset of later tokens' rotary positions. An image uses as many as its longer side."""
        return max(self.rows, self.columns) - self.rows * self.columns


@dataclasses.dataclass(frozen=True, eq=False)
class Adapter:
    """A LoRA adapter, ready to be uploaded."""

    digest: str
    """A hash of its content."""
    packed: "np.ndarray"


NO_ADAPTER = -1
"""The adapter slot of a request for the base model."""

SHORTLIST = 64
"""Up to this top_k, the sampler finds its cut-offs among the likeliest tokens alone."""


class SamplerKind(enum.IntEnum):
    """Which compiled sampler a step needs. The host chooses, since a branch on a GPU would stall it."""

    ARGMAX = 0
    SHORTLIST = 1
    SEARCH = 2


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class Sampling:
    """One sequence's sampling parameters, with every default filled in. Lengths include the prompt."""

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
    """Its index among a request's `n` samples."""
    stop_tokens: frozenset[int] = frozenset()
    logprobs: int | None = None
    logprob_tokens: tuple[int, ...] = ()
    """Further tokens to score at each position."""
    masked: bool = False
    """Whether a mask, such as a grammar's, may forbid some of its tokens."""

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
    """A request to put in a request slot, just before its first row runs."""

    request_slot: int
    sampling: Sampling
    tokens: list[int]
    pages: list[tuple[int, ...]]
    """Its block table in each paged cache group."""
    copies: list[tuple[int, int] | None]
    """In each such group, the source and destination of a page to copy on write, if any."""
    shift: int = 0
    """The offset that its images add to its reply's rotary positions."""
    adapter: Adapter | None = None
    adapter_slot: int = NO_ADAPTER


class NewPage(NamedTuple):
    """A page to append to a running request's block table."""

    group: int
    request_slot: int
    place: int
    """Its index in the block table."""
    page: int


class DecodeRow(NamedTuple):
    """One request's decode. The device already has its token, drafts and position, and knows if it ended."""

    request_slot: int
    read: int
    write: int
    """The state slots from which its recurrent state is read, and to which it is written."""


class PrefillRow(NamedTuple):
    """One chunk of a request's prefill, from position `start`."""

    request_slot: int
    start: int
    tokens: list[int]
    read: int
    write: int
    """State slots, as in `DecodeRow`."""
    snapshots: tuple[tuple[int, int], ...]
    """Positions at which to save the recurrent state, each with the state slot to save it in."""
    samples: bool
    """Whether a token is sampled after this chunk."""
    targets: list[int]
    """For prompt logprobs: the prompt's next token after each of `tokens[unscored:]`."""
    unscored: int = 0
    images: tuple[PlacedImage, ...] = ()
    """All the prompt's images, including those outside this chunk."""


class ScheduledBatch(NamedTuple):
    """One rank's work for a step, like vLLM's `SchedulerOutput`. The device does its parts in this order."""

    commits: Sequence[tuple[int, int, int]]
    """Each is a state slot to read, one to write, and how many tokens of the last verify window to apply."""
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
"""Grammar bitmasks by request slot, for the first positions of its verify window. A 1 allows a token."""


class Scores(NamedTuple):
    """The logprob and rank of one token, and the likeliest tokens at its position."""

    logprob: float
    rank: int
    top_tokens: list[int]
    top_logprobs: list[float]
    """Those of `top_tokens`, and then those of the request's `logprob_tokens`."""


class StepResult(NamedTuple):
    """One rank's results, by request slot. A request that had already ended on the device has no entry."""

    tokens: dict[int, list[int]]
    """The drafts that were accepted, and one more token unless the request ended with those."""
    drafts: dict[int, list[int]]
    scores: dict[int, list[Scores]]
    prompt_scores: dict[int, list[Scores]]
