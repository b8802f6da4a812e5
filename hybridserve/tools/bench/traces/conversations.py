"""The kinds of conversation, laid out as Qwen's chat template does it."""

import itertools
import math
import random
from collections.abc import Callable, Iterator
from typing import NamedTuple

from hybridserve.cache.allocation import SnapshotHints


class Piece(NamedTuple):
    """A run of tokens. Two different pieces differ in their first."""

    first: int
    length: int


type Text = tuple[Piece, ...]

SYSTEM, USER, ASSISTANT = Piece(1, 3), Piece(2, 3), Piece(3, 3)
THINK, END_OF_THOUGHT, END_OF_MESSAGE, NEWLINE = Piece(4, 2), Piece(5, 3), Piece(6, 1), Piece(7, 1)
_FIRST_OWN_TOKEN = 8


def length_of(text: Text) -> int:
    return sum(piece.length for piece in text)


class Call(NamedTuple):
    prompt: Text
    replies: tuple[Text, ...]
    """One for each sample."""
    hints: SnapshotHints
    pause: float
    """Before the conversation's next call, as a multiple of a person's."""


class Writer:
    """Makes text that nobody has written before."""

    def __init__(self, rng: random.Random) -> None:
        self.rng, self._firsts = rng, itertools.count(_FIRST_OWN_TOKEN)
        self._preambles = [self.message(SYSTEM, rng.randrange(1000, 8000), spread=0) for _ in range(8)]

    def words(self, median: int, spread: float = 0.8) -> Piece:
        length = median * math.exp(min(max(self.rng.gauss(0, spread), -2), 2))
        return Piece(next(self._firsts), round(length))

    def message(self, role: Piece, median: int, spread: float = 0.8) -> Text:
        return role, self.words(median, spread), END_OF_MESSAGE, NEWLINE

    def reply(self, thought: int, answer: int) -> Text:
        return self.words(thought), END_OF_THOUGHT, self.words(answer), END_OF_MESSAGE

    def preamble(self) -> Text:
        """One of a few, of which the first are the most popular."""
        return self.rng.choices(self._preambles, [1 / rank for rank in range(1, 9)])[0]


def _without_thought(reply: Text) -> Text:
    return ASSISTANT, *reply[2:], NEWLINE


def _chat(writer: Writer, preamble: Text, turns: int, question: int, samples: int = 1) -> Iterator[Call]:
    history = preamble
    for _ in range(turns):
        history += writer.message(USER, question)
        replies = tuple(writer.reply(200, 150) for _ in range(samples))
        hints = SnapshotHints(length_of(preamble) or None, length_of(history) + ASSISTANT.length)
        yield Call((*history, ASSISTANT, THINK), replies, hints, pause=1)
        history += _without_thought(writer.rng.choice(replies))


def chats(writer: Writer) -> Iterator[Call]:
    return _chat(writer, (), writer.rng.randint(2, 16), question=100)


def shared_prompts(writer: Writer) -> Iterator[Call]:
    return _chat(writer, writer.preamble(), writer.rng.randint(1, 3), question=100)


def best_of_n(writer: Writer) -> Iterator[Call]:
    return _chat(writer, (), writer.rng.randint(1, 3), question=1000, samples=8)


def tool_loops(writer: Writer) -> Iterator[Call]:
    """Reasoning stays in the prompt while tools are called, and is dropped when the user speaks again."""
    history = preamble = writer.preamble()
    for _ in range(writer.rng.randint(1, 3)):
        history += writer.message(USER, 100)
        turn_start, with_thoughts = length_of(history) + ASSISTANT.length, history
        for calls_left in reversed(range(writer.rng.randint(2, 10))):
            prompt, reply = (*with_thoughts, ASSISTANT, THINK), writer.reply(100, 50)
            hints = SnapshotHints(length_of(preamble), turn_start, length_of(prompt))
            yield Call(prompt, (reply,), hints, pause=0.2 if calls_left else 1)
            result = writer.message(USER, 300) if calls_left else ()
            with_thoughts = *prompt, *reply, NEWLINE, *result
            history += _without_thought(reply) + result


KINDS: dict[str, Callable[[Writer], Iterator[Call]]] = {
    "chats": chats,
    "tool-loops": tool_loops,
    "shared-prompts": shared_prompts,
    "best-of-n": best_of_n,
}
