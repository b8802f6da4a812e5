"""Replays varied arrivals through the real scheduler, and prints their padding and times to the first token.

Usage: python -m scripts.bench_padding [--requests N] [--seed N]

There is no device. The sizes and buckets are an H100's, and `StepCost` estimates each step's time. Each load
runs twice. Uncut, only the step's budget ends a chunk, and it has the three further buckets that a TPU has.
Cut, a chunk may end at a bucket's edge.
"""

import argparse
import dataclasses
import functools
import math
import random
import statistics
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from hybridserve.cache.allocation import SnapshotHints
from hybridserve.cache.coordinator import Coordinator
from hybridserve.engine.padding import BucketEdges
from hybridserve.engine.request import Sequence
from hybridserve.engine.scheduler import ScheduledStep, Scheduler
from hybridserve.models.families import read_config
from hybridserve.options import EngineOptions
from hybridserve.runner.batch import Sampling, StepResult
from hybridserve.setup.memory import cache_layout
from hybridserve.tools.plan.chips import CHIPS
from hybridserve.tools.plan.fit import MemoryPlan, make_plan
from hybridserve.tools.presets import PRESETS
from hybridserve.tools.reporting import table

DENSE, EXPERTS = "qwen3.5-4b", "qwen3.5-35b-a3b-fp8"
PROMPTS: dict[str, Callable[[random.Random], int]] = {
    "512 to 1,536": lambda rng: rng.randint(512, 1536),
    "Log-normal, median 400": lambda rng: min(1 + int(rng.lognormvariate(6, 1.1)), 16_000),
    "2,000 to 12,000": lambda rng: rng.randint(2000, 12_000),
}
REPLY = 64, 192


class Load(NamedTuple):
    preset: str
    prompts: str
    rate: float
    """Requests a second, which arrive at random."""


LOADS = [
    Load(preset, prompts, rate)
    for preset, prompts, rates in (
        (DENSE, "512 to 1,536", (1, 10, 25, 35, 60)),
        (DENSE, "Log-normal, median 400", (1, 15, 35, 80)),
        (DENSE, "2,000 to 12,000", (0.3, 4, 12)),
        (EXPERTS, "512 to 1,536", (1, 25, 45, 70)),
    )
    for rate in rates
]


class StepCost(NamedTuple):
    """A step's seconds. Reading weights overlaps with multiplying by them, so their times add as squares."""

    weights: float
    token: float
    """For each token of the bucket, padding included."""
    experts: float = 0
    """To read all of them. A token chooses one in 32."""
    routed: float = 0
    """For each token that is not padding."""
    fixed: float = 1e-3
    row: float = 4e-5

    def seconds(self, size: int, tokens: int, rows: int) -> float:
        experts = math.hypot(self.experts * (1 - (31 / 32) ** tokens), self.routed * tokens)
        return self.fixed + self.row * rows + math.hypot(self.weights, self.token * size) + experts


COSTS = {DENSE: StepCost(2.6e-3, 12.5e-6), EXPERTS: StepCost(1e-3, 5e-6, 11e-3, 3e-6)}


class Figures(NamedTuple):
    padding: float
    """Its share of the mixed steps' buckets."""
    mean: float
    tail: float
    """The mean and the 99th percentile of the seconds to the first token."""


@functools.cache
def plan_for(preset: str) -> MemoryPlan:
    return make_plan(read_config(PRESETS[preset]), EngineOptions(), CHIPS["h100"])


def replay(load: Load, requests: int, seed: int, *, cut: bool) -> Figures:
    """As in the engine, each step is scheduled while the one before it runs."""
    plan = plan_for(load.preset)
    buckets = plan.sizes.buckets if cut else dataclasses.replace(plan.sizes.buckets, few=False)
    coordinator = Coordinator(cache_layout(plan.model, plan.sizes))
    edges = BucketEdges(buckets.token_counts, buckets.expert_ratio) if cut else None
    scheduler = Scheduler(coordinator, buckets.max_rows, buckets.max_tokens, edges=edges)
    sent = arrivals(load, requests, random.Random(seed), coordinator)
    due, now, ends, padded, real, waits = deque(sent), 0.0, 0.0, 0, 0, list[float]()
    in_flight: ScheduledStep | None = None
    while due or scheduler.has_work:
        now = now if scheduler.has_work else max(now, sent[due[0]])
        while due and sent[due[0]] <= now:
            scheduler.add(due.popleft())
        previous, in_flight = in_flight, scheduler.schedule()
        if previous:
            now = ends
            result = StepResult({sequence.request_slot: [0] for sequence in previous.rows}, {}, {}, {})
            advanced = scheduler.complete(previous, result)
            waits += [now - sent[s] for s in advanced if len(s.tokens) == s.sampling.prompt_length + 1]
        if in_flight:
            decodes, prefills = in_flight.batch.decodes, in_flight.batch.prefills
            tokens = len(decodes) + sum(len(row.tokens) for row in prefills)
            size = min(
                n for n in (buckets.token_counts() if prefills else buckets.row_counts()) if n >= tokens
            )
            ends = now + COSTS[load.preset].seconds(size, tokens, len(in_flight.rows))
            padded, real = (padded + size, real + tokens) if prefills else (padded, real)
    tail = statistics.quantiles(waits, n=100, method="inclusive")[-1]
    return Figures(1 - real / padded, statistics.mean(waits), tail)


def arrivals(
    load: Load, requests: int, rng: random.Random, coordinator: Coordinator
) -> dict[Sequence, float]:
    """Each request's sequence, and when it is sent. No two share a prefix."""
    sent, now = {}, 0.0
    for index in range(requests):
        now, length = now + rng.expovariate(load.rate), PROMPTS[load.prompts](rng)
        sampling = Sampling(prompt_length=length, max_length=length + rng.randint(*REPLY))
        marks = coordinator.marks_for(length, SnapshotHints())
        sent[Sequence("", [1 + index] * length, sampling, marks, caller=index)] = now
    return sent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    args, rows = parser.parse_args(), []
    for load in LOADS:
        whole, cut = (replay(load, args.requests, args.seed, cut=cut) for cut in (False, True))
        times = (f"{1e3 * t:,.0f}" for t in (whole.mean, cut.mean, whole.tail, cut.tail))
        rows.append([*load, f"{whole.padding:.1%}", f"{cut.padding:.1%}", *times])
    loads = "Model", "Prompt tokens", "Requests a second"
    figures = "Padding, uncut", "Cut", "First token: mean, ms, uncut", "Cut", "99th percentile, uncut", "Cut"
    print(table([*loads, *figures], rows))


if __name__ == "__main__":
    main()
