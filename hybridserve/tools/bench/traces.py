"""Generates seeded traces of agent traffic, and counts the tokens that even a perfect cache must compute."""

import dataclasses
import heapq
import itertools
import math
import random
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from hybridserve.cache.allocation import SnapshotHints


class TokenRun(NamedTuple):
    """A run of tokens. Its first token identifies it, so that a long text takes little memory."""

    first: int
    length: int


type Text = tuple[TokenRun, ...]

SYSTEM, USER, ASSISTANT = TokenRun(1, 3), TokenRun(2, 3), TokenRun(3, 3)
THINK, END_OF_THOUGHT = TokenRun(4, 2), TokenRun(5, 3)
END_OF_MESSAGE, NEWLINE = TokenRun(6, 1), TokenRun(7, 1)
_FIRST_TEXT_TOKEN = 8
OPEN_CONVERSATIONS = 256


def length_of(text: Text) -> int:
    return sum(piece.length for piece in text)


class Turn(NamedTuple):
    prompt: Text
    replies: tuple[Text, ...]
    """One reply for each sample."""
    hints: SnapshotHints
    pause: float
    """The wait before the conversation's next turn, as a multiple of a person's."""


class Writer:
    """Generates text whose every run of tokens is new."""

    def __init__(self, rng: random.Random) -> None:
        self.rng, self._firsts = rng, itertools.count(_FIRST_TEXT_TOKEN)
        self._preambles = [self.message(SYSTEM, rng.randrange(1000, 8000), spread=0) for _ in range(8)]

    def words(self, median: int, spread: float = 0.8) -> TokenRun:
        length = median * math.exp(min(max(self.rng.gauss(0, spread), -2), 2))
        return TokenRun(next(self._firsts), round(length))

    def message(self, role: TokenRun, median: int, spread: float = 0.8) -> Text:
        return role, self.words(median, spread), END_OF_MESSAGE, NEWLINE

    def reply(self, thought: int, answer: int) -> Text:
        return self.words(thought), END_OF_THOUGHT, self.words(answer), END_OF_MESSAGE

    def preamble(self) -> Text:
        """Picks one of a few system prompts, with Zipf's popularity."""
        return self.rng.choices(self._preambles, [1 / rank for rank in range(1, 9)])[0]


def _without_thought(reply: Text) -> Text:
    return ASSISTANT, *reply[2:], NEWLINE


def _chat(writer: Writer, preamble: Text, turns: int, question: int, samples: int = 1) -> Iterator[Turn]:
    history = preamble
    for _ in range(turns):
        history += writer.message(USER, question)
        replies = tuple(writer.reply(200, 150) for _ in range(samples))
        hints = SnapshotHints(length_of(preamble) or None, length_of(history) + ASSISTANT.length)
        yield Turn((*history, ASSISTANT, THINK), replies, hints, pause=1)
        history += _without_thought(writer.rng.choice(replies))


def _tool_loop(writer: Writer) -> Iterator[Turn]:
    """Reasoning stays in the prompt while tools are called, and is dropped when the user speaks again."""
    history = preamble = writer.preamble()
    for _ in range(writer.rng.randint(1, 3)):
        history += writer.message(USER, 100)
        turn_start, with_thoughts = length_of(history) + ASSISTANT.length, history
        for calls_left in reversed(range(writer.rng.randint(2, 10))):
            prompt, reply = (*with_thoughts, ASSISTANT, THINK), writer.reply(100, 50)
            hints = SnapshotHints(length_of(preamble), turn_start, length_of(prompt))
            yield Turn(prompt, (reply,), hints, pause=0.2 if calls_left else 1)
            result = writer.message(USER, 300) if calls_left else ()
            with_thoughts = *prompt, *reply, NEWLINE, *result
            history += _without_thought(reply) + result


KINDS: dict[str, Callable[[Writer], Iterator[Turn]]] = {
    "chats": lambda writer: _chat(writer, (), writer.rng.randint(2, 16), question=100),
    "tool-loops": _tool_loop,
    "shared-prompts": lambda writer: _chat(writer, writer.preamble(), writer.rng.randint(1, 3), question=100),
    "best-of-n": lambda writer: _chat(writer, (), writer.rng.randint(1, 3), question=1000, samples=8),
}


class Arrival(NamedTuple):
    conversation: int
    call: Turn
    is_last: bool


@dataclasses.dataclass(frozen=True)
class Trace:
    arrivals: list[Arrival]
    requests: int
    prompt_tokens: int
    new_tokens: int
    """Prompt tokens that no earlier prompt or reply had after the same prefix."""
    live_tokens: int
    """The peak number of distinct tokens in the open conversations' latest turns."""
    live_conversations: int


def make_trace(kind: str, requests: int, seed: int) -> Trace:
    """Generates a trace of at least `requests` requests, where each sample counts as one."""
    arrivals: list[Arrival] = []
    prefixes, live = _Prefixes(), _Live()
    made = prompt_tokens = new_tokens = 0
    for arrival in _arrivals(kind, random.Random(f"{kind} {seed}")):
        if made >= requests:
            break
        arrivals.append(arrival)
        prompt, replies, *_ = arrival.call
        known = len(prefixes.lengths)
        path = prefixes.path(prompt)
        new_tokens += sum(prefixes.lengths[known:])
        prompt_tokens += len(replies) * length_of(prompt)
        made += len(replies)
        path += [prefix for reply in replies for prefix in prefixes.path(reply, after=path[-1])]
        live.replace(arrival.conversation, [] if arrival.is_last else path, prefixes.lengths)
    return Trace(arrivals, made, prompt_tokens, new_tokens, live.most_tokens, live.most_conversations)


def _arrivals(kind: str, rng: random.Random) -> Iterator[Arrival]:
    """Yields turns in their order of arrival, forever. A new conversation replaces each that ends."""
    writer, numbers = Writer(rng), itertools.count()

    def fresh(now: float) -> tuple[float, int, list[Turn]]:
        return now + rng.expovariate(1), next(numbers), list(KINDS[kind](writer))[::-1]

    due = sorted(fresh(0) for _ in range(OPEN_CONVERSATIONS))
    while True:
        now, number, calls = due[0]
        yield Arrival(number, call := calls.pop(), not calls)
        later = now + call.pause * rng.expovariate(1)
        heapq.heapreplace(due, (later, number, calls) if calls else fresh(now))


class _Prefixes:
    """A trie that numbers each distinct prefix. It shares no code with the cache that it judges."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[int, TokenRun], int] = {}
        self.lengths: list[int] = []
        """The length of each prefix's last run."""

    def path(self, text: Text, after: int = -1) -> list[int]:
        path = []
        for piece in text:
            after = self._numbers.setdefault((after, piece), len(self.lengths))
            if after == len(self.lengths):
                self.lengths.append(piece.length)
            path.append(after)
        return path


class _Live:
    """Tracks the working set: the prefixes that the open conversations hold."""

    def __init__(self) -> None:
        self._paths: dict[int, list[int]] = {}
        self._holders: Counter[int] = Counter()
        self._tokens = self.most_tokens = self.most_conversations = 0

    def replace(self, conversation: int, path: list[int], lengths: list[int]) -> None:
        self._tokens += sum(lengths[prefix] for prefix in path if prefix not in self._holders)
        self._holders.update(path)
        for prefix in self._paths.pop(conversation, ()):
            if holders := self._holders.pop(prefix) - 1:
                self._holders[prefix] = holders
            else:
                self._tokens -= lengths[prefix]
        if path:
            self._paths[conversation] = path
        self.most_tokens = max(self.most_tokens, self._tokens)
        self.most_conversations = max(self.most_conversations, len(self._paths))
