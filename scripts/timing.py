"""Timing for the benchmarks. What is compared takes turns, so that a machine's drift reaches all alike."""

import random
import time
from collections.abc import Callable

from hybridserve.tools.bench.engine import TOKEN_IDS

_rng = random.Random(0)


def new_prompt(length: int) -> list[int]:
    return _rng.choices(TOKEN_IDS, k=length)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def in_turns(first: Callable[[], object], second: Callable[[], object], rounds: int) -> list[list[float]]:
    """The seconds of both in each round. They swap places, and a first round, which compiles, is left out."""
    orders = [(1, -1)[index % 2] for index in range(1 + rounds)]
    return [[seconds(work) for work in (first, second)[::order]][::order] for order in orders][1:]
