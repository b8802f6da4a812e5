"""The engine's gauges for /metrics: how many sequences run or wait, and how full each pool is."""

from typing import NamedTuple

from hybridserve.engine.core import Engine


class PoolUse(NamedTuple):
    """How one cache group's pool is used, in pages or in state slots."""

    size: int
    used: int
    """Held by running requests."""
    cached: int
    """Held by the prefix cache alone."""


class Gauges(NamedTuple):
    running: int
    waiting: int
    pools: dict[str, PoolUse]


def read_gauges(engine: Engine) -> Gauges:
    """Sums the gauges over all ranks. It reads only integers, so any thread may call it during a step."""
    pools = {}
    for groups in zip(*(coordinator.groups for coordinator in engine.coordinators), strict=True):
        by_rank = [(group.pool.size, group.pool.available, group.pool.free) for group in groups]
        size, available, free = map(sum, zip(*by_rank, strict=True))
        pools[groups[0].name] = PoolUse(size, size - available, max(available - free, 0))
    ranks = engine.schedulers
    return Gauges(sum(len(rank.running) for rank in ranks), sum(len(rank.waiting) for rank in ranks), pools)
