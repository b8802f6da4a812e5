"""Replays a trace at each cache size, on our cache and on the yardsticks, and tabulates the results."""

import dataclasses
from pathlib import PurePath
from typing import NamedTuple

from hybridserve.tools import reporting
from hybridserve.tools.bench.replay import yardsticks
from hybridserve.tools.bench.replay.caches import ModelCaches
from hybridserve.tools.bench.replay.driver import replay
from hybridserve.tools.bench.replay.trace import Trace
from hybridserve.utils import console
from hybridserve.utils.console import log, size

SHARES = {
    "a tenth": 0.1,
    "a quarter": 0.25,
    "a half": 0.5,
    "three quarters": 0.75,
    "all": 1,
    "twice": 2,
    "ample": 10,
}
"""Cache sizes, as multiples of the working set."""
_FOR_SYNTHETIC, _FOR_RECORDED = ("a tenth", "a half", "ample"), ("a quarter", "a half", "all")
_FOR_PLOTS = "a tenth", "a quarter", "a half", "three quarters", "all", "twice"
GIVEN = "given"


class Budget(NamedTuple):
    device: int
    host: int


@dataclasses.dataclass(frozen=True)
class Comparison:
    """One trace's results, as `--json` prints them. The dicts have the names of the sizes for keys."""

    trace: str
    model: str
    users: int | None
    requests: int
    prompt_tokens: int
    new_tokens: int
    working_set_bytes: int
    cache_bytes: dict[str, int] = dataclasses.field(default_factory=dict)
    host_bytes: dict[str, int] = dataclasses.field(default_factory=dict)
    ours: dict[str, int] = dataclasses.field(default_factory=dict)
    """The tokens that hybridserve prefills. `lru` and `clairvoyant` are those of the yardsticks."""
    restored: dict[str, int] = dataclasses.field(default_factory=dict)
    """The tokens that it copies back from the host tier."""
    lru: dict[str, int] = dataclasses.field(default_factory=dict)
    clairvoyant: dict[str, int] = dataclasses.field(default_factory=dict)

    @property
    def title(self) -> str:
        name = PurePath(self.trace).name or self.trace
        return f"{name}, {self.users:,} user{'s' * (self.users > 1)}" if self.users else name


def budgets_for(trace: Trace, caches: ModelCaches, *, sweep: bool) -> dict[str, Budget]:
    """Chooses the sizes to replay, smallest first. With `sweep`, they are enough for a plot.

    A sweep varies the device's cache or, if its size is given and it has a host tier, that tier.
    """
    given, longest = caches.options.kv_cache_memory_bytes, trace.longest
    whole = caches.bytes_for(trace.working_set)
    if longest > caches.context_length:
        log.warning(
            f"{trace.name} has a request of {longest:,} tokens, which {caches.name} would refuse: its "
            f"context is {caches.context_length:,}. Every request is replayed all the same."
        )
    if given and not caches.holds(given, longest):
        raise ValueError(
            f"A cache of {given:,} bytes cannot hold the longest request of {trace.name}, which has "
            f"{longest:,} tokens; raise --kv-cache-memory-bytes to {caches.least_for(longest)} or more."
        )
    names = _FOR_PLOTS if sweep else () if given else _FOR_RECORDED if trace.recorded else _FOR_SYNTHETIC
    shares = {name: int(SHARES[name] * whole) for name in names}
    if given and sweep and caches.options.tiered:
        budgets = {name: Budget(given, nbytes) for name, nbytes in shares.items() if nbytes > given}
        budgets["no host tier"] = Budget(given, 0)
    else:
        budgets = {n: Budget(b, caches.host_bytes(b)) for n, b in shares.items() if caches.holds(b, longest)}
        if small := [name for name in shares if name not in budgets]:
            problem = f"{small[-1].capitalize()} of the working set"
            if not (trace.recorded or sweep):
                raise ValueError(
                    f"{problem} of {trace.requests:,} requests of {trace.name} cannot hold the longest of "
                    "them; raise --num-requests, to 1,000 or so."
                )
            log.info(f"Leaving out the sizes that cannot hold the longest request of {trace.name}.")
    if given:
        budgets[GIVEN] = Budget(given, caches.host_bytes(given))
    elif not budgets:
        least = caches.least_for(longest)
        budgets["least"] = Budget(least, caches.host_bytes(least))
    largest = max(budgets.values()).device
    if (usable := caches.cache(largest).layout.num_pages * caches.units.page) + caches.units.page <= largest:
        log.warning(
            f"One rank's cache for {caches.name} uses at most {size(usable)}; the yardsticks use all."
        )
    return dict(sorted(budgets.items(), key=lambda item: item[1]))


def compare(trace: Trace, caches: ModelCaches, budgets: dict[str, Budget]) -> Comparison:
    counts = trace.requests, trace.prompt_tokens, trace.new_tokens, caches.bytes_for(trace.working_set)
    result = Comparison(trace.name, caches.name, trace.users, *counts)
    log.info(f"Replaying {trace.requests:,} requests of {trace.name}.")
    with console.progress("Replaying", len(budgets) * len(trace.arrivals), unit="request") as bar:
        for name, budget in budgets.items():
            result.cache_bytes[name], result.host_bytes[name] = budget
            result.ours[name], result.restored[name] = replay(
                trace, caches.cache(*budget), on_arrival=bar.update
            )
            capacity = caches.tokens_in(sum(budget)) // trace.block * trace.block
            result.lru[name] = yardsticks.least_recently_used(trace.arrivals, capacity)
            result.clairvoyant[name] = yardsticks.clairvoyant(trace.arrivals, capacity)
    return result


def table(comparisons: list[Comparison]) -> str:
    tiered = any(any(comparison.host_bytes.values()) for comparison in comparisons)
    traces = [
        [c.title, f"{c.requests:,}", f"{c.prompt_tokens:,}", f"{c.new_tokens:,}", size(c.working_set_bytes)]
        for c in comparisons
    ]
    rows = [
        [
            c.title,
            size(nbytes) + f" ({name})" * (name in SHARES and not (tiered and GIVEN in c.ours)),
            *[size(c.host_bytes[name]) if c.host_bytes[name] else "none"] * tiered,
            *(f"{tokens[name] / c.new_tokens:.2f}" for tokens in (c.ours, c.lru, c.clairvoyant)),
            *[f"{c.restored[name] / c.new_tokens:.2f}"] * tiered,
        ]
        for c in comparisons
        for name, nbytes in c.cache_bytes.items()
    ]
    header = ["Trace", "Cache", *["Host tier"] * tiered, "hybridserve", "LRU", "Clairvoyant"]
    return "\n\n".join(
        [
            reporting.table(["Trace", "Requests", "Prompt tokens", "New tokens", "Working set"], traces),
            f"Tokens prefilled for each new one, at the sizes of {comparisons[0].model}. LRU and the "
            "clairvoyant limit pay nothing for states.",
            reporting.table([*header, *["Restored from the host"] * tiered], rows),
        ]
    )
