"""A checked request, and the sequence that the scheduler runs for each of its samples."""

import dataclasses
from collections.abc import Callable
from typing import Protocol

from hybridserve.cache.allocation import Allocation, Marks, SnapshotHints
from hybridserve.cache.coordinator import Limit
from hybridserve.cache.tree import Namespace
from hybridserve.outputs import CacheReport, FinishReason
from hybridserve.runner.batch import PlacedImage, Sampling, Scores
from hybridserve.sampling_params import SamplingParams


class Detokenizer(Protocol):
    """Builds one sample's text as its tokens arrive, and finds stop strings in it."""

    @property
    def can_stop(self) -> bool: ...
    @property
    def settled(self) -> str: ...
    def add(self, token: int, *, may_stop: bool) -> str | None: ...
    def finish(self) -> None: ...


class Masker(Protocol):
    """Says which tokens one sample may take next, under a grammar or a budget for its reasoning."""

    @property
    def active(self) -> bool: ...
    @property
    def error(self) -> str | None: ...
    def masks(self, drafts: list[int]) -> list[bytes]: ...
    def accept(self, token: int) -> None: ...


@dataclasses.dataclass(frozen=True)
class Request:
    """A tokenized prompt and its settings, all checked, so that nothing about it can fail in a step.

    The engine has no tokenizer. What needs one comes with the request, as the three callables.
    """

    id: str
    prompt: str | None
    tokens: list[int]
    params: SamplingParams
    sampling: Sampling
    hints: SnapshotHints
    salt: str | None
    images: tuple[PlacedImage, ...] = ()
    new_detokenizer: Callable[[list[int], SamplingParams], Detokenizer] | None = None
    """Is called for each sample, with `tokens` and `params`."""
    decode_token: Callable[[int], str] | None = None
    """Names a token in logprobs."""
    new_masker: Callable[[], Masker] | None = None
    """Is called for each sample."""
    streams: bool = False
    """Whether it is reported after every token, or only at its end."""


@dataclasses.dataclass(eq=False, slots=True)
class Sequence:
    request_id: str
    tokens: list[int]
    """The prompt, and then each token as the host learns it. An image's tokens are its stand-in."""
    sampling: Sampling
    marks: Marks
    namespace: Namespace = dataclasses.field(default_factory=Namespace)
    text: Detokenizer | None = None
    prompt_scores: list[Scores] | None = None
    """If wanted: one for each prompt token from `first_scored` on."""
    first_scored: int = 1
    masker: Masker | None = None
    images: tuple[PlacedImage, ...] = ()

    scores: list[Scores] = dataclasses.field(default_factory=list)
    finish_reason: FinishReason | None = None
    stopped_by: int | str | None = None
    cached_tokens: int = 0
    cache: CacheReport | None = None
    """From its first admission."""
    restored_from: str | None = None
    """The slowest lower tier that was read for it."""

    request_slot: int = -1
    prefill_end: int = 0
    """The length at its latest admission. Past this it decodes."""
    scores_from: int | None = None
    """Where this admission starts to need the prompt's logits, if it does."""
    drafts: list[int] = dataclasses.field(default_factory=list)
    """Those that the device holds for its next row. Known only while it is masked."""
    waits_for: tuple[Allocation, int] | None = None
    """Another prefill that shares its prompt, and how far."""

    def __post_init__(self) -> None:
        for image in self.images:
            self.tokens[image.start : image.end] = [image.stand_in] * (image.end - image.start)

    def ids(self, start: int, end: int) -> list[int]:
        """As the model reads them."""
        tokens = self.tokens[start:end]
        return [self.images[0].placeholder if t < 0 else t for t in tokens] if self.images else tokens

    def limit(self) -> Limit:
        if (position := self.next_to_score()) is not None:
            return Limit(position, "prompt logprobs need the logits of every token that is scored")
        return Limit(len(self.tokens) - 1)

    def next_to_score(self) -> int | None:
        """The position whose logits give the next prompt logprob that is wanted."""
        if self.prompt_scores is None:
            return None
        token = self.first_scored + len(self.prompt_scores)
        return token - 1 if token < self.sampling.prompt_length else None

    def accept(self, token: int, scores: Scores | None) -> None:
        """Takes a sampled token. End tokens and the length limit end it exactly as on the device."""
        self.tokens.append(token)
        if scores is not None and self.sampling.logprobs is not None:
            self.scores.append(scores)
        if self.masker:
            self.masker.accept(token)
        if token in self.sampling.stop_tokens:
            error = self.masker.error if self.masker else None
            self.finish("error" if error else "stop", error or token)
        elif self.text and (
            stop := self.text.add(token, may_stop=len(self.tokens) >= self.sampling.min_length)
        ):
            self.finish("stop", stop)
        elif len(self.tokens) >= self.sampling.max_length:
            self.finish("length")

    def finish(self, reason: FinishReason, stopped_by: int | str | None = None) -> None:
        self.finish_reason, self.stopped_by = reason, stopped_by
        if self.text:
            self.text.finish()
