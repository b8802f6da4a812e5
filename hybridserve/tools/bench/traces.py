"""Many conversations in one order of arrival, and what the trace alone says of the work that it needs."""

import dataclasses
import heapq
import itertools
import random
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from hybridserve.tools.bench.traces.conversations import KINDS, Call, Piece, Text, Writer

OPEN_CONVERSATIONS = 256


class Arrival(NamedTuple):
    conversation: int
    call: Call
    is_last: bool


@dataclasses.dataclass(frozen=True)
class Trace:
    arrivals: list[Arrival]
    requests: int
    prompt_tokens: int
    new_tokens: int
    """Those of prompts that no earlier prompt or reply had after the same prefix."""
    live_tokens: int
    """The most at one time that the open conversations' latest calls hold, counting shared ones once."""
    live_conversations: int


def make_trace(kind: str, requests: int, seed: int) -> Trace:
    """Each sample counts as a request."""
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
        prompt_tokens += len(replies) * sum(piece.length for piece in prompt)
        made += len(replies)
        path += [prefix for reply in replies for prefix in prefixes.path(reply, after=path[-1])]
        live.replace(arrival.conversation, [] if arrival.is_last else path, prefixes.lengths)
    return Trace(arrivals, made, prompt_tokens, new_tokens, live.most_tokens, live.most_conversations)


def _arrivals(kind: str, rng: random.Random) -> Iterator[Arrival]:
    """A conversation that ends gives its place to a new one."""
    writer, numbers = Writer(rng), itertools.count()

    def fresh(now: float) -> tuple[float, int, list[Call]]:
        return now + rng.expovariate(1), next(numbers), list(KINDS[kind](writer))[::-1]

    due = sorted(fresh(0) for _ in range(OPEN_CONVERSATIONS))
    while True:
        now, number, calls = due[0]
        yield Arrival(number, call := calls.pop(), not calls)
        later = now + call.pause * rng.expovariate(1)
        heapq.heapreplace(due, (later, number, calls) if calls else fresh(now))


class _Prefixes:
    """Numbers each distinct run of pieces. It shares no code with the cache that it judges."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[int, Piece], int] = {}
        self.lengths: list[int] = []
        """Of each one's last piece."""

    def path(self, text: Text, after: int = -1) -> list[int]:
        path = []
        for piece in text:
            after = self._numbers.setdefault((after, piece), len(self.lengths))
            if after == len(self.lengths):
                self.lengths.append(piece.length)
            path.append(after)
        return path


class _Live:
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
