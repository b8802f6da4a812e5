"""Generates the audit's cases: requests around each page, chunk and verify window boundary."""

import dataclasses
import enum
import itertools
import random
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from hybridserve.cache.transfers import CHUNK
from hybridserve.sampling_params import SamplingParams
from hybridserve.text.input_processor import InputProcessor
from hybridserve.tools.audit.cases import TIERS, Case, CaseRequest, Kind

LIKELIEST = 8
"""How many tokens' logprobs are compared in each place, beside the sampled one's."""

_NAMES = "otter", "heron", "yak", "puffin", "badger", "lynx", "walrus", "gecko", "bison", "falcon"
_OVERWHELMING_BIAS = 100
_KERNEL_CHUNKS = 64, 128


class Style(enum.Enum):
    """Ways of sampling that together get drafts both accepted and rejected, with any drafter."""

    GREEDY = enum.auto()
    HOT = enum.auto()
    """The sampling noise, which the drafter shares, decides each token, so most drafts are accepted."""
    SEEDED = enum.auto()
    """Sampling with penalties, which must count accepted drafts and no others."""
    REPETITIVE = enum.auto()
    """Two tokens in a random order, which gives prompt lookup something to find."""


class RequestFactory:
    """Makes seeded prompts and sampling parameters."""

    def __init__(self, input_processor: InputProcessor, seed: int) -> None:
        self.random = random.Random(seed)
        self._tokenizer = input_processor.tokenizer.backend_tokenizer if input_processor.tokenizer else None
        self._vocab_size = input_processor.limits.vocab_size

    def notes(self, count: int) -> str:
        return " ".join(
            f"{self.random.choice(_NAMES)} {self.random.randrange(100, 1000)}." for _ in range(count)
        )

    def question(self) -> str:
        return f"What is the code for {self.random.choice(_NAMES)}?"

    def tokens(self, length: int) -> list[int]:
        """Makes a prompt. It is text if there is a tokenizer, since a trained model ignores random tokens."""
        if self._tokenizer and len(tokens := self._encode(self.notes(length))) >= length:
            return tokens[:length]
        return self.random.choices(range(self._vocab_size), k=length)

    def params(self, style: Style, length: int) -> SamplingParams:
        match style:
            case Style.GREEDY:
                return self._params(length, temperature=0)
            case Style.HOT:
                return self._params(length, temperature=20)
            case Style.SEEDED:
                return self._params(length, temperature=1, top_k=20, frequency_penalty=0.5)
            case Style.REPETITIVE:
                return self._params(length, **_only(self.random.sample(range(self._vocab_size), 2)))

    def ending_on_token(self, length: int, spare: int) -> SamplingParams:
        """A stop token ends the reply at `length`, with room for `spare` more tokens to be drafted."""
        stop, *others = self.random.sample(range(self._vocab_size), 3)
        bias = dict.fromkeys(others, _OVERWHELMING_BIAS / 2) | {stop: _OVERWHELMING_BIAS}
        return self._params(
            length + spare, temperature=3, logit_bias=bias, min_tokens=length - 1, stop_token_ids=[stop]
        )

    def ending_on_text(self, length: int, spare: int) -> SamplingParams | None:
        """A stop string, which only the host can see, ends the reply at `length` or soon after."""
        pair = [token for name in _NAMES[:2] for token in self._encode(f" {name}")[-1:]]
        if not (self._tokenizer and pair and (stop := self._tokenizer.decode(pair[:1]).strip())):
            return None
        return self._params(length + spare, **_only(pair), min_tokens=length, stop=[stop])

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids if self._tokenizer else []

    def _params(self, length: int, **fields: Any) -> SamplingParams:
        seed = self.random.getrandbits(31)
        return SamplingParams(max_tokens=length, ignore_eos=True, logprobs=LIKELIEST, seed=seed, **fields)


def _only(tokens: list[int]) -> dict[str, Any]:
    return {"temperature": 5, "logit_bias": dict.fromkeys(tokens, _OVERWHELMING_BIAS)}


class Boundaries(NamedTuple):
    """The engine's sizes, in tokens."""

    window: int
    """The verify window: a token and its drafts."""
    page: int
    step: int
    room: int
    """The longest prompt plus reply."""


class Workload:
    def __init__(
        self, boundaries: Boundaries, input_processor: InputProcessor, seed: int, burst_size: int
    ) -> None:
        self._sizes, self._input_processor, self._burst_size = boundaries, input_processor, burst_size
        self._factory = RequestFactory(input_processor, seed)
        self._tokens, self._random = self._factory.tokens, self._factory.random
        self._styles = itertools.cycle(Style)
        # A hit's first tokens still read the convolution's saved inputs.
        self._suffix_lengths = itertools.cycle((1, 2, 3))
        self._reply_length = boundaries.window + 4

    def cases(self) -> list[Case]:
        window, page, step, _ = self._sizes
        return [
            *self._resent(Kind.WINDOWS, range(1, window + 2)),
            self._batch_of_windows(),
            *self._resent(Kind.PAGES, _around(page, 2 * page)),
            *self._resent(Kind.KERNEL_CHUNKS, _around(*_KERNEL_CHUNKS)),
            *self._resent(Kind.STEP_CHUNKS, {*_around(step), step + window}),
            *self._chunks_beside_a_decode(),
            *self._reply_ends(),
            *self._chats(),
            *self._bursts(),
            *self._preemptions(),
            *(case for tier in TIERS for case in self._evictions(tier)),
        ]

    def _resent(self, kind: Kind, lengths: Iterable[int]) -> Iterator[Case]:
        """Sends a prompt, repeats it, extends it, then branches where there are pages but no snapshot."""
        for length in sorted(lengths):
            if not 0 < length < self._sizes.room:
                continue
            first = self._new(length)
            asks = [first, first, self._extending(first.tokens)]
            if length > 2:
                stem = first.tokens[: max(length - 3, 1)]
                asks += [self._extending(stem, reply=2) for _ in range(2)]
            yield Case(kind, f"a prompt of length {length}", asks)

    def _batch_of_windows(self) -> Case:
        """Prefills that have the shape of a step of verifies."""
        asks = [self._new(self._sizes.window, delay=0) for _ in range(3)]
        return Case(Kind.WINDOWS, "a batch of prompts one window long", self._each_continued(asks))

    def _chunks_beside_a_decode(self) -> Iterator[Case]:
        """Prompts beside a running decode, whose last chunk is as short as a decode or a verify."""
        window, _, step, room = self._sizes
        for last in sorted({1, window}):
            if 0 < (length := step - window + last) < room:
                decode = self._new(3, reply=4 * window + 4)
                asks = [decode, self._new(length, delay=2)]
                yield Case(Kind.STEP_CHUNKS, f"a last chunk of length {last} beside a decode", asks)

    def _reply_ends(self) -> Iterator[Case]:
        """Replies that cross a page's edge and end at each offset of a window, in each way that one can."""
        window, page, _, room = self._sizes
        factory = self._factory
        for length in range(1, window + 3):
            endings = {
                "its length": factory.params(Style.HOT, length),
                "a stop token": factory.ending_on_token(length, spare=window),
                "a stop string": factory.ending_on_text(length, spare=window + 2),
            }
            prompt_length = max(min(page, room // 2) - (length + 1) // 2, 1)
            for cause, params in endings.items():
                if params is not None:
                    asks = self._each_continued([CaseRequest(params, self._tokens(prompt_length))])
                    yield Case(Kind.REPLY_ENDS, f"a reply ended by {cause} from token {length}", asks)

    def _chats(self) -> Iterator[Case]:
        """Two conversations on one preamble take turns."""
        factory = self._factory
        if (preamble := self._chat_preamble()) is not None:
            asks = []
            for number in range(6):
                said = {"role": "user", "content": f"Notes: {factory.notes(2)} {factory.question()}"}
                earlier = number - 2 if number >= 2 else None
                messages = [*preamble, said] if earlier is None else [said]
                asks.append(CaseRequest(self._params(), messages=messages, continues=earlier))
            yield Case(Kind.CHATS, "two chats through the template", asks)

        system = self._tokens(self._capped(40))
        asks = [CaseRequest(self._params(), system + self._tokens(self._capped(9))) for _ in range(2)]
        asks += [self._new(self._capped(7), continues=turn) for turn in range(4)]
        asks.append(self._extending(asks[0].tokens))  # as when reasoning is dropped
        yield Case(Kind.CHATS, "two conversations in token ids", asks)

    def _chat_preamble(self) -> list[dict[str, str]] | None:
        """Returns a system message if the template takes one, or None if no template works."""
        for preamble in [{"role": "system", "content": f"Notes: {self._factory.notes(6)}"}], []:
            try:
                messages = [*preamble, {"role": "user", "content": "Hello."}]
                self._input_processor.from_chat("probe", messages, SamplingParams(max_tokens=1))
            except ValueError:
                continue
            return preamble
        return None

    def _bursts(self) -> Iterator[Case]:
        """Bursts in which requests join and leave at different steps, so their batch rows keep changing."""
        shared = self._tokens(self._capped(2 * self._sizes.page + 5))
        for name, stem, delays in (
            ("staggered arrivals", [], (0, 1, 2)),
            ("one shared prefix", shared, (0, 0, 1)),
        ):
            asks = [
                CaseRequest(
                    self._params(self._random.randint(2, 3 * self._reply_length)),
                    stem + self._tokens(self._random.randint(1, self._capped(40))),
                    delay=self._random.choice(delays),
                )
                for _ in range(self._burst_size)
            ]
            yield Case(Kind.BURSTS, name, self._each_continued(asks, every=3))

    def _preemptions(self) -> Iterator[Case]:
        window, page, step, room = self._sizes
        long_reply = min(4 * window + 8, room // 2)
        for style in Style:
            ask = CaseRequest(self._factory.params(style, long_reply), self._tokens(self._capped(page + 3)))
            name = f"a {style.name.lower()} reply, preempted three times"
            yield Case(Kind.PREEMPTIONS, name, self._each_continued([ask]), preempt_at=[2, 7, 13])
        asks = [self._new(self._capped(5 + 9 * n), reply=long_reply, delay=n) for n in range(3)]
        yield Case(Kind.PREEMPTIONS, "a batch", self._each_continued(asks), preempt_at=[4, 6, 9, 13, 18])
        if step + page < room:
            ask = self._new(step + page)
            yield Case(Kind.PREEMPTIONS, "a prompt between two chunks", [ask], preempt_at=[1])

    def _evictions(self, tier: Kind) -> Iterator[Case]:
        """Two conversations evict each other, so that an incomplete restore reads the other's data."""
        window, page, _, room = self._sizes
        short = self._capped(page + 3)
        # Sent again, the second resumes exactly at the end of a stored chunk.
        for length in short, CHUNK + 1, 2 * CHUNK + 5:
            if length + 2 * self._reply_length + 3 <= room:
                firsts = [self._new(length, evicts=True) for _ in range(2)]
                sequels = [self._extending([], continues=n, evicts=True) for n in range(2)]
                yield Case(tier, f"two evicted prompts of length {length}", [*firsts, *sequels, firsts[0]])

        asks = [self._new(short + n) for n in range(2)]
        asks.append(self._new(3, reply=min(4 * window + 8, room // 2), evicts=True))
        asks += [self._extending([], continues=n, delay=2 - 2 * n) for n in range(2)]
        yield Case(tier, "two that come back together beside a decode", asks)

    def _each_continued(self, asks: list[CaseRequest], every: int = 1) -> list[CaseRequest]:
        """Adds follow-up requests, since a wrong state at a reply's end shows only when one resumes there."""
        sequels = [self._extending([], continues=number, delay=0) for number in range(0, len(asks), every)]
        return [*asks, dataclasses.replace(sequels[0], delay=None), *sequels[1:]]

    def _new(self, length: int, reply: int | None = None, **fields: Any) -> CaseRequest:
        """Makes a request with `length` new tokens."""
        return CaseRequest(self._params(reply), self._tokens(length), **fields)

    def _extending(self, stem: list[int], reply: int | None = None, **fields: Any) -> CaseRequest:
        """Makes a request with a few new tokens after `stem`."""
        return CaseRequest(self._params(reply), stem + self._tokens(next(self._suffix_lengths)), **fields)

    def _params(self, length: int | None = None) -> SamplingParams:
        return self._factory.params(next(self._styles), length or self._reply_length)

    def _capped(self, length: int) -> int:
        """Shrinks a length that tests no boundary to suit a short context."""
        return max(min(length, self._sizes.room // 4), 1)


def _around(*edges: int) -> set[int]:
    return {edge + offset for edge in edges for offset in (-1, 0, 1)}
