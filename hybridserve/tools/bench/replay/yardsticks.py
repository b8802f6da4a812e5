"""Two simple caches to measure ours against. Each returns the prompt tokens that it would compute.

Both hold `capacity` tokens of attention's keys and values, and can resume at any token, as if recurrent
states took no memory. They serve one request at a time, and share no code with the cache that they judge.
"""

import bisect
import itertools
from collections import OrderedDict

from hybridserve.tools.bench.replay.trace import Arrival, Text, TokenRun, length_of


def least_recently_used(arrivals: list[Arrival], capacity: int) -> int:
    """Evicts from the end of the sequence that was used longest ago."""
    cache: OrderedDict[TokenRun, int] = OrderedDict()  # how much of each run is held; the oldest comes first
    held = computed = 0
    for arrival in arrivals:
        computed += sum(run.length - cache.get(run, 0) for run in arrival.prompt)
        for run in reversed(_written(arrival)):
            held += run.length - cache.pop(run, 0)
            cache[run] = run.length
        while held > capacity:
            run, length = next(iter(cache.items()))
            if length > held - capacity:
                cache[run], held = length - (held - capacity), capacity
            else:
                held -= cache.pop(run)
    return computed


def clairvoyant(arrivals: list[Arrival], capacity: int) -> int:
    """Belady's rule: evicts the tokens whose next use is furthest off. No cache computes less."""
    waiting: dict[int, int] = {}  # how many tokens are held for each later request
    times: list[int] = []  # those requests, in order
    held = computed = 0
    for now, (arrival, uses) in enumerate(zip(arrivals, next_uses(arrivals), strict=True)):
        hits = waiting.pop(times.pop(0)) if now in waiting else 0
        computed, held = computed + length_of(arrival.prompt) - hits, held - hits
        for when, tokens in uses.items():
            if when not in waiting:
                bisect.insort(times, when)
            waiting[when], held = waiting.get(when, 0) + tokens, held + tokens
        while held > capacity:
            if waiting[times[-1]] > held - capacity:
                waiting[times[-1]], held = waiting[times[-1]] - (held - capacity), capacity
            else:
                held -= waiting.pop(times.pop())
    return computed


def next_uses(arrivals: list[Arrival]) -> list[dict[int, int]]:
    """For each request: the later requests that are the next to use some of its tokens, and how many."""
    upcoming: dict[TokenRun, int] = {}
    found = []
    for now in reversed(range(len(arrivals))):
        uses: dict[int, int] = {}
        for run in _written(arrivals[now]):
            if (when := upcoming.pop(run, None)) is not None:
                uses[when] = uses.get(when, 0) + run.length
        upcoming.update(dict.fromkeys(arrivals[now].prompt, now))
        found.append(uses)
    return found[::-1]


def _written(arrival: Arrival) -> Text:
    return tuple(itertools.chain(arrival.prompt, *arrival.replies))
