"""The scheduler's random traffic again, with tiers that are roomy, cramped, or lose entries."""

import contextlib
from concurrent.futures import Future
from unittest import mock

from hypothesis import strategies as st
from hypothesis.stateful import precondition, rule

from hybridserve.tiers import reader, writer
from tests.engine import test_scheduler_stateful as plain
from tests.simulation import Simulation
from tests.tiers import simulated


class AtOnce:
    """Threads would keep a run from repeating."""

    unfinished = 0

    def __init__(self, *_):
        self.wait = self.close = lambda: None

    def submit(self, job):
        future = Future()
        future.set_result(job())
        return future


class TieredTraffic(plain.Traffic):
    def __init__(self):
        super().__init__()
        self.patches = contextlib.ExitStack()
        self.patches.enter_context(simulated.small_chunks())
        for module in reader, writer:
            self.patches.enter_context(mock.patch.object(module, "Workers", AtOnce))

    def simulation(self, data, **sizes):
        host = data.draw(st.sampled_from([1 << 30, 90_000, 0]))
        self.store = simulated.MemoryStore() if not host or data.draw(st.booleans()) else None
        return Simulation(**sizes, tiers=simulated.tiers(host=host, store=self.store))

    @rule()
    def evict_everything(self):
        self.sim.drain()
        self.sim.tiers.flush()
        self.sim.coordinator.reset()

    @precondition(lambda self: self.store)
    @rule(every=st.integers(2, 5))
    def damage(self, every):
        self.sim.tiers.flush()
        for key in sorted(self.store.values)[::every]:
            self.store.values[key] = b"damaged"

    def teardown(self):
        try:
            super().teardown()
            if hasattr(self, "sim"):
                host = self.sim.tiers.host
                assert (
                    sum(array.nbytes for entry in host.entries.values() for array in entry.arrays())
                    <= host.budget
                )
                self.sim.tiers.close()
        finally:
            self.patches.close()


def test_any_traffic_gets_the_cold_replies_from_any_tier():
    plain.run_examples(TieredTraffic, examples=250)
