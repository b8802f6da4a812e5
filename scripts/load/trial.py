"""Loads a running server, and judges what it did."""

import asyncio
import dataclasses
import itertools
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

from hybridserve.utils.console import progress
from scripts.load.clients import CHAINED, FUZZED, GOOD, HUNG_UP, MALFORMED, Clients, ScrapedMetrics

MEMORY_ALLOWANCE = 16 << 20
"""The allocator's slack. Over 2,000 requests, a leak of 12 KiB each would exceed it."""
IDLE_SECONDS = 10
_GAUGES = [
    "vllm:num_requests_running",
    "vllm:num_requests_waiting",
    "hybridserve:num_requests_in_flight",
    "vllm:kv_cache_usage_perc",
    "hybridserve:pool_used",
    "hybridserve:upload_bytes",
]
_READINGS = 40


@dataclasses.dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    seen: str

    def __str__(self) -> str:
        return f"{'ok' if self.passed else 'FAILED':<8}{self.name:<12}{self.seen}"


class MemorySample(NamedTuple):
    resident_bytes: int
    compilations: int


async def run_trial(
    clients: Clients,
    requests: int,
    warm_up: int,
    at_once: int,
    memory: Callable[[], int],
    *,
    pressure: bool = False,
) -> list[Check]:
    """Sends the requests, and returns the checks. All but the memory check cover the warm-up too."""
    await _send(clients, "Warming up", warm_up, at_once, memory)
    start = time.perf_counter()
    ended, readings = await _send(clients, "Requests", requests, at_once, memory)
    pace = f"{ended:,} from {at_once} clients in {time.perf_counter() - start:.0f} s"
    metrics, tally = await _once_idle(clients), clients.tally
    statuses = ", ".join(f"{count:,} x {status}" for status, count in sorted(metrics.statuses.items()))

    def all_passed(name: str, kind: str, did: str) -> Check:
        passed, sent = tally.passed[kind], tally.sent[kind]
        return Check(name, passed == sent > 0, f"{passed:,} of {sent:,} {did}")

    return [
        Check("Requests", ended == requests, f"{pace}, after {warm_up:,} to warm up"),
        Check("Statuses", max(metrics.statuses) < 500, statuses),
        all_passed("Answers", GOOD, "equal the cold ones"),
        all_passed("Chains", CHAINED, "equal the cold ones at every turn"),
        await _stored(clients, metrics),
        all_passed("Malformed", MALFORMED, "got a 4xx in their protocol's shape"),
        all_passed("Fuzzed", FUZZED, "were served, or refused in that shape"),
        all_passed("Hang-ups", HUNG_UP, "met no error before they left"),
        _exercised(metrics.totals),
        *[_pressed(metrics)] * pressure,
        Check("Gauges", not (busy := _busy(metrics.totals)), busy or "all back at zero"),
        _level(readings),
    ]


async def _send(
    clients: Clients, description: str, requests: int, at_once: int, memory: Callable[[], int]
) -> tuple[int, list[MemorySample]]:
    """Sends requests. Returns how many ended, and memory samples taken evenly among them."""
    ended, readings = 0, []

    async def read() -> None:
        compilations = (await clients.metrics()).totals["hybridserve:compilations_total"]
        readings.append(MemorySample(memory(), int(compilations)))

    async def after_each() -> None:
        nonlocal ended
        ended += 1
        bar.update()
        if ended % max(1, requests // _READINGS) == 0:
            await read()

    await read()
    with progress(description, requests) as bar:
        await clients.send(requests, at_once, after_each)
    return ended, readings


async def _once_idle(clients: Clients) -> ScrapedMetrics:
    deadline = time.monotonic() + IDLE_SECONDS
    while _busy((metrics := await clients.metrics()).totals) and time.monotonic() < deadline:
        await asyncio.sleep(0.05)
    return metrics


def _busy(totals: dict[str, float]) -> str:
    return ", ".join(f"{name} is {totals[name]:g}" for name in _GAUGES if totals[name])


def _exercised(totals: dict[str, float]) -> Check:
    """Checks that the cache and the drafter were used, or equal answers would show nothing."""
    prompt, reused, drafted, accepted, preemptions = (
        int(totals.get(f"vllm:{name}_total", 0))
        for name in (
            "prompt_tokens",
            "prompt_tokens_cached",
            "spec_decode_num_draft_tokens",
            "spec_decode_num_accepted_tokens",
            "num_preemptions",
        )
    )
    seen = f"{reused:,} of {prompt:,} prompt tokens reused, {accepted:,} of {drafted:,} drafts accepted"
    return Check("Engine", reused > 0 and accepted > 0, f"{seen}, {preemptions:,} preemptions")


async def _stored(clients: Clients, metrics: ScrapedMetrics) -> Check:
    """Checks that stored responses were continued, and that the store filled and let its oldest go."""
    stored, continued = clients.tally.stored, clients.tally.continued
    evicted = bool(stored) and not await clients.is_stored(stored[0])
    size = metrics.totals["hybridserve:stored_response_bytes"]
    seen = f"{continued:,} turns continued, {size / 2**20:.1f} MiB held, and the oldest "
    return Check("Store", continued > 0 and evicted, seen + ("evicted" if evicted else "still there"))


def _pressed(metrics: ScrapedMetrics) -> Check:
    """Checks that requests were preempted, and that prefixes came back from both tiers."""
    host, storage = (metrics.tier_hits.get(tier, 0) for tier in ("host", "storage"))
    passed = min(host, storage, metrics.totals["vllm:num_preemptions_total"]) > 0
    return Check("Pressure", passed, f"{host:,} tokens reused from host memory and {storage:,} from storage")


def _level(readings: list[MemorySample]) -> Check:
    """Checks that memory did not grow, leaving out the intervals in which a program was compiled.

    If those are most intervals, they count too, or a server that never stops compiling could not fail.
    """
    intervals = list(itertools.pairwise(readings))
    compiled = [after.compilations != before.compilations for before, after in intervals]
    spared = 2 * sum(compiled) <= len(intervals)
    changes = (
        0 if compiling and spared else after.resident_bytes - before.resident_bytes
        for (before, after), compiling in zip(intervals, compiled, strict=True)
    )
    levels, quarter = list(itertools.accumulate(changes, initial=0)), max(1, len(readings) // 4)
    growth = statistics.median(levels[-quarter:]) - statistics.median(levels[:quarter])
    first, last = readings[0], readings[-1]
    seen = (
        f"{growth / 2**20:+.1f} MiB from the first quarter to the last, "
        f"compiling {'aside' if spared else 'included'}; "
        f"{first.resident_bytes / 2**20:,.0f} to {last.resident_bytes / 2**20:,.0f} MiB in all, "
        f"with {last.compilations - first.compilations} programs compiled"
    )
    return Check("Memory", growth <= MEMORY_ALLOWANCE, seen)
