"""How busy and how full the engine is, for any thread to read."""

from typing import NamedTuple

from hybridserve.engine.core import Engine


class PoolUse(NamedTuple):
    """In pages, or in state slots."""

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
    """Reads only lengths and integers, which is safe in the middle of a step, and so never waits for one."""
    pools = {}
    for groups in zip(*(coordinator.groups for coordinator in engine.coordinators), strict=True):
        by_rank = [(group.pool.size, group.pool.available, group.pool.free) for group in groups]
        size, available, free = map(sum, zip(*by_rank, strict=True))
        pools[groups[0].name] = PoolUse(size, size - available, max(available - free, 0))
    ranks = engine.schedulers
    return Gauges(sum(len(rank.running) for rank in ranks), sum(len(rank.waiting) for rank in ranks), pools)
