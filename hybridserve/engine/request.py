"""`Request` is what the engine is given. `Sequence` is what the scheduler runs: one of its `n` samples."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Protocol

from hybridserve.cache.allocation import Allocation, Marks, SnapshotHints
from hybridserve.cache.coordinator import Limit
from hybridserve.cache.tree import Namespace
from hybridserve.outputs import CacheReport, FinishReason
from hybridserve.runner.batch import Adapter, PlacedImage, Sampling, Scores
from hybridserve.sampling_params import SamplingParams


class Detokenizer(Protocol):
    """Builds one sample's text as its tokens arrive, and finds stop strings in it."""

    can_stop: bool
    """Whether the request has stop strings."""

    @property
    def settled(self) -> str:
        """The text so far, without an ending that may yet become part of a stop string."""

    def add(self, token: int, *, may_stop: bool) -> str | None:
        """Returns the stop string that this token completes, if any."""

    def finish(self) -> None: ...


class Masker(Protocol):
    """Says which tokens one sample may take next, under a grammar, a thinking budget or a token filter.

    Only `masks` may be slow. It runs on any thread, but never beside that of a sample with the same grammar.
    """

    @property
    def grammar(self) -> Hashable | None:
        """Equal for the samples that share a compiled grammar. None if it has none, and so is never slow."""

    @property
    def active(self) -> bool: ...
    @property
    def error(self) -> str | None: ...
    def masks(self, drafts: list[int]) -> list[bytes]:
        """Bitmasks of the allowed tokens: for the next position, and for those after each draft."""

    def accept(self, token: int) -> None: ...


@dataclasses.dataclass(frozen=True)
class Request:
    """A tokenized prompt and its settings. The input processor has checked them, so no step fails on them.

    The engine has no tokenizer, so the request brings three callables for the work that needs one.
    """

    id: str
    prompt: str | None
    tokens: list[int]
    params: SamplingParams
    sampling: Sampling
    """What the device's sampler needs of `params`, with the defaults filled in."""
    hints: SnapshotHints
    salt: str | None
    """The `cache_salt`."""
    images: tuple[PlacedImage, ...] = ()
    new_detokenizer: Callable[[list[int], SamplingParams], Detokenizer] | None = None
    """Makes one sample's detokenizer from `tokens` and `params`."""
    decode_token: Callable[[int], str | None] = lambda token: None
    """Gives a token's text for logprobs, or None if there is no tokenizer."""
    new_masker: Callable[[], Masker] | None = None
    """Makes one sample's masker."""
    streams: bool = False
    """Whether it has an output after every step, or only when it finishes."""
    priority: int = 0
    """A lower one starts sooner, and is preempted later."""
    arrived_at: float | None = None
    """When a server received it, by `time.perf_counter`. Its latencies are timed from then."""
    adapter: Adapter | None = None

    def cache_tokens(self) -> list[int]:
        """The prompt as the prefix cache sees it, with an image's hash for each of that image's tokens."""
        tokens = list(self.tokens) if self.images else self.tokens
        for image in self.images:
            tokens[image.start : image.end] = [image.stand_in] * (image.end - image.start)
        return tokens


@dataclasses.dataclass(eq=False, slots=True)
class Sequence:
    """One sample of a request, with its tokens and its progress."""

    request_id: str
    tokens: list[int]
    """The prompt and the reply so far. An image's tokens hold a negative hash of it, as its cache key."""
    sampling: Sampling
    marks: Marks
    """The positions at which it wants snapshots."""
    namespace: Namespace = dataclasses.field(default_factory=Namespace)
    detokenizer: Detokenizer | None = None
    prompt_scores: list[Scores] | None = None
    """The logprobs of the prompt's tokens from `first_scored` on, or None if they are not wanted."""
    first_scored: int = 1
    masker: Masker | None = None
    images: tuple[PlacedImage, ...] = ()
    adapter: Adapter | None = None
    priority: int = 0
    caller: Hashable = dataclasses.field(default_factory=object)
    """Equal for all the sequences of one call. Callers get equal shares of the batch."""

    # Its results.
    scores: list[Scores] = dataclasses.field(default_factory=list)
    """The logprobs of the reply's tokens, if they are wanted."""
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    cached_tokens: int = 0
    cache: CacheReport | None = None
    """What the prefix cache did when it was first admitted."""
    restored_from: str | None = None
    """The slowest lower tier from which its prefix was copied."""

    # For its rank's stats. The times are `time.perf_counter`'s.
    resident_tokens: int = 0
    """The length of its hit before a lower tier added to it."""
    preemptions: int = 0
    arrived_at: float = 0.0
    queued_at: float = 0.0
    started_at: float = 0.0
    first_token_at: float = 0.0
    paused_at: float = 0.0
    """When it got its last token before a step that gave it none."""

    # The scheduler's state.
    arrival: int = -1
    """Its number among the sequences that its rank was given."""
    passes: int = 0
    """How many sequences have started ahead of it because their prefixes were resident."""
    computed_before: int = 0
    """How many of its first tokens a recent request is known to have had."""
    held_steps: int = 0
    """For how many steps it has been held back, because those tokens were evicted."""
    adapter_waits: int = 0
    """How often it could not start, because other adapters had all the slots."""
    shares_tokens: bool = True
    """Whether `tokens` is still its request's list. Thousands of waiting samples need no copies."""
    has_new_pages: bool = False
    """Whether it may have pages that the device has yet to learn."""
    request_slot: int = -1
    prefill_end: int = 0
    """Where its prefill ends: the prompt's length or, after a preemption, its length at that time."""
    scores_from: int | None = None
    """The first position whose logits this prefill needs for prompt logprobs, if any."""
    drafts: list[int] = dataclasses.field(default_factory=list)
    """The draft tokens in its next row. They are fetched from the device only to make masks."""
    masks: list[bytes] | None = None
    """The masks for its next row, once they have been computed."""
    waits_for: tuple[Allocation, int] | None = None
    """Its leader, a running prefill that shares its prefix, and the length of that prefix."""

    def own_tokens(self) -> None:
        """Makes `tokens` a list of its own, to which its reply can be appended."""
        if self.shares_tokens:
            self.tokens, self.shares_tokens = list(self.tokens), False

    def input_ids(self, start: int, end: int) -> list[int]:
        """`tokens[start:end]` as the model reads them, with the placeholder token for each image's hash."""
        tokens = self.tokens[start:end]
        return [self.images[0].placeholder if t < 0 else t for t in tokens] if self.images else tokens

    def hit_limit(self) -> Limit:
        """The longest cache hit that it can use. A position whose logits it needs must be computed."""
        if (position := self.next_to_score()) is not None:
            return Limit(position, "prompt logprobs need the logits of every token that is scored")
        return Limit(len(self.tokens) - 1)

    def next_to_score(self) -> int | None:
        """The position whose logits give the next prompt logprob that is wanted."""
        if self.prompt_scores is None:
            return None
        token = self.first_scored + len(self.prompt_scores)
        return token - 1 if token < self.sampling.prompt_length else None

    def append_token(self, token: int, scores: Scores | None) -> None:
        """Appends a sampled token, and checks whether it ends the reply.

        The device checks stop tokens and the length limit too, and the two must agree.
        """
        self.tokens.append(token)
        if scores is not None and self.sampling.logprobs is not None:
            self.scores.append(scores)
        if self.masker:
            self.masker.accept(token)
        may_stop = len(self.tokens) >= self.sampling.min_length
        if token in self.sampling.stop_tokens:
            error = self.masker.error if self.masker else None
            self.finish("error" if error else "stop", error or token)
        elif self.detokenizer and (stop := self.detokenizer.add(token, may_stop=may_stop)):
            self.finish("stop", stop)
        elif len(self.tokens) >= self.sampling.max_length:
            self.finish("length")

    def finish(self, reason: FinishReason, stop_reason: int | str | None = None) -> None:
        self.finish_reason, self.stop_reason = reason, stop_reason
        if self.detokenizer:
            self.detokenizer.finish()
