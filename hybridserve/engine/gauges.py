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
    for group in engine.coordinator.groups:
        size, available, free = group.pool.size, group.pool.available, group.pool.free
        pools[group.name] = PoolUse(size, size - available, max(available - free, 0))
    return Gauges(len(engine.scheduler.running), len(engine.scheduler.waiting), pools)
