"""Generates seeded traces of agent traffic."""

import heapq
import itertools
import math
import random
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from hybridserve.cache.allocation import SnapshotHints
from hybridserve.tools.bench.replay.trace import Arrival, Text, TokenRun, Trace, WorkingSet, length_of

SYSTEM, USER, ASSISTANT = TokenRun(1, 3), TokenRun(2, 3), TokenRun(3, 3)
THINK, END_OF_THOUGHT = TokenRun(4, 2), TokenRun(5, 3)
END_OF_MESSAGE, NEWLINE = TokenRun(6, 1), TokenRun(7, 1)
_FIRST_TEXT_TOKEN = 8
OPEN_CONVERSATIONS, AT_ONCE = 256, 16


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


def make_trace(kind: str, requests: int, seed: int) -> Trace:
    """Generates a trace of at least `requests` requests, where each sample counts as one.

    Its working set is the distinct tokens of the open conversations' latest turns, and a state for each.
    """
    arrivals: list[Arrival] = []
    prefixes, live, made = _Prefixes(), _Live(), 0
    for conversation, turn, is_last in _turns(kind, random.Random(f"{kind} {seed}")):
        if made >= requests:
            break
        prompt = prefixes.numbered(turn.prompt)
        replies = tuple(prefixes.numbered(reply, after=prompt[-1].first) for reply in turn.replies)
        arrivals.append(Arrival(conversation, prompt, replies, turn.hints))
        made += len(replies)
        live.replace(conversation, () if is_last else sum(replies, prompt))
    return Trace(kind, arrivals, live.most, recorded=False, at_once=AT_ONCE)


def _turns(kind: str, rng: random.Random) -> Iterator[tuple[int, Turn, bool]]:
    """Yields turns as they arrive, forever, each with its conversation and whether it is the last there."""
    writer, numbers = Writer(rng), itertools.count()

    def fresh(now: float) -> tuple[float, int, list[Turn]]:
        return now + rng.expovariate(1), next(numbers), list(KINDS[kind](writer))[::-1]

    due = sorted(fresh(0) for _ in range(OPEN_CONVERSATIONS))
    while True:
        now, number, turns = due[0]
        yield number, (turn := turns.pop()), not turns
        later = now + turn.pause * rng.expovariate(1)
        heapq.heapreplace(due, (later, number, turns) if turns else fresh(now))


class _Prefixes:
    """A trie that numbers each distinct prefix. It shares no code with the cache that it judges."""

    def __init__(self) -> None:
        self._runs: dict[tuple[int, TokenRun], TokenRun] = {}

    def numbered(self, text: Text, after: int = -1) -> Text:
        """Returns the text with each run named after the prefix that it ends."""
        runs = []
        for run in text:
            runs.append(self._runs.setdefault((after, run), TokenRun(len(self._runs), run.length)))
            after = runs[-1].first
        return tuple(runs)


class _Live:
    """Tracks the working set: the prefixes that the open conversations hold."""

    def __init__(self) -> None:
        self._texts: dict[int, Text] = {}
        self._holders: Counter[TokenRun] = Counter()
        self._tokens, self.most = 0, WorkingSet(0, 0)

    def replace(self, conversation: int, text: Text) -> None:
        self._tokens += sum(run.length for run in text if run not in self._holders)
        self._holders.update(text)
        for run in self._texts.pop(conversation, ()):
            if holders := self._holders.pop(run) - 1:
                self._holders[run] = holders
            else:
                self._tokens -= run.length
        if text:
            self._texts[conversation] = text
        self.most = WorkingSet(max(self.most.tokens, self._tokens), max(self.most.states, len(self._texts)))
