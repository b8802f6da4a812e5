"""Timing helpers for the benchmarks. Compared runs alternate, so that a machine's drift affects both."""

import argparse
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from scipy.stats import quantile_test

from hybridserve.tools.bench.engine import TOKEN_IDS

_rng = random.Random(0)


def new_prompt(length: int) -> list[int]:
    return _rng.choices(TOKEN_IDS, k=length)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def in_turns(first: Callable[[], object], second: Callable[[], object], rounds: int) -> list[list[float]]:
    """Times both in each round, in alternating order. An extra first round, which compiles, is dropped."""
    orders = [(1, -1)[index % 2] for index in range(1 + rounds)]
    return [[seconds(work) for work in (first, second)[::order]][::order] for order in orders][1:]


CONFIDENCE = 0.95
FEWEST_ROUNDS = 6  # with fewer, no interval reaches that confidence


@dataclass(frozen=True)
class Cost:
    """The share of throughput that a feature costs, with its confidence interval."""

    median: float
    low: float
    high: float
    rounds: int

    @classmethod
    def of(cls, times: Sequence[Sequence[float]]) -> Self:
        """From each round's seconds without the feature and with it."""
        costs = [1 - without / with_it for without, with_it in times]
        # By ranks, since a shared machine's stalls are far from normal.
        low, high = quantile_test(costs).confidence_interval(CONFIDENCE)
        return cls(statistics.median(costs), low, high, len(costs))

    def surely_within(self, most: float) -> bool:
        return self.high <= most

    def __str__(self) -> str:
        interval = f"{CONFIDENCE:.0%} interval {self.low:.1%} to {self.high:.1%}"
        return f"{self.median:.1%} of throughput ({interval}, {self.rounds} rounds)"


def enough_rounds(text: str) -> int:
    if int(text) < FEWEST_ROUNDS:
        raise argparse.ArgumentTypeError(f"an interval needs at least {FEWEST_ROUNDS} rounds")
    return int(text)
