"""Random arrivals, aborts and resets on small pools, which force eviction and preemption."""

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from hybridserve.cache.allocation import SnapshotHints
from hybridserve.engine import thrashing
from hybridserve.engine.padding import BucketEdges
from tests.simulation import VOCAB, AnyToken, Simulation, cold_reply

tokens = st.integers(0, VOCAB - 1)
maybe_token = st.none() | tokens


class Traffic(RuleBasedStateMachine):
    @initialize(
        pages=st.sampled_from([6, 3, 9, 14, 60]),
        slots=st.sampled_from([3, 0, 1, 2, 6, 40]),
        state_pages=st.sampled_from([2, 0, 1, 5]),
        page_size=st.sampled_from([4, 2]),
        request_slots=st.sampled_from([4, 1, 2]),
        step_tokens=st.sampled_from([7, 4, 32]),
        mode=st.sampled_from(["align", "all", "align", "none"]),
        drafts=st.sampled_from([0, 0, 1, 3]),
        sidecar=st.booleans(),
        head=st.booleans(),
        cuts=st.booleans(),
        data=st.data(),
    )
    def start(self, pages, cuts, **sizes):
        edges = BucketEdges(lambda: [2, 5, 1000]) if cuts else None  # so most steps are cut to 5 tokens
        self.sim = self.simulation(pages=pages + sizes["state_pages"], edges=edges, **sizes)
        self.expected = {}

    def simulation(self, data, **sizes):
        return Simulation(**sizes)

    @rule(
        data=st.data(),
        fresh=st.lists(tokens, max_size=10),
        max_tokens=st.integers(1, 14),
        end=maybe_token,
        stop=maybe_token,
        tenant=st.sampled_from([0, 0, 0, 1]),
        scored=st.sampled_from([False, False, False, True]),
        copies=st.sampled_from([1, 1, 3]),
        caller=st.integers(0, 3),
        priority=st.sampled_from([0, 0, 0, 1, -1]),
        masker=st.sampled_from([None, AnyToken()]),
    )
    def arrive(self, data, fresh, max_tokens, end, stop, copies, **kwargs):
        earlier = data.draw(st.sampled_from([[0], *(list(sequence.tokens) for sequence in self.expected)]))
        dropped = data.draw(st.just(0) | st.integers(0, len(earlier) - 1))
        room = self.sim.layout.longest_sequence
        prompt = (earlier[: len(earlier) - dropped] + fresh)[: room - 1]
        max_tokens = min(max_tokens, room - len(prompt))
        position = st.none() | st.integers(1, len(prompt))
        hints = data.draw(st.builds(SnapshotHints, position, position, position))
        for _ in range(copies):
            sequence = self.sim.add(prompt, max_tokens, hints=hints, end=end, stop=stop, **kwargs)
            self.expected[sequence] = prompt + cold_reply(prompt, max_tokens, (end, stop))

    @rule(count=st.integers(1, 12))
    def steps(self, count):
        for _ in range(count):
            self.sim.step()

    @precondition(lambda self: any(not sequence.finish_reason for sequence in self.expected))
    @rule(data=st.data())
    def abort(self, data):
        live = [sequence for sequence in self.expected if not sequence.finish_reason]
        self.sim.scheduler.abort(data.draw(st.sampled_from(live)))
        self.sim.coordinator.check_invariants()

    @precondition(lambda self: any(sequence.masker for sequence in self.expected))
    @rule(data=st.data(), count=st.integers(1, 4))
    def slow_mask(self, data, count):
        sequence = data.draw(st.sampled_from([sequence for sequence in self.expected if sequence.masker]))
        self.sim.without_masks.add(sequence)
        self.steps(count)
        self.sim.without_masks.clear()

    @precondition(lambda self: self.sim.sampling())
    @rule(data=st.data())
    def late_mask(self, data):
        self.sim.scheduler.drop_sample(data.draw(st.sampled_from(self.sim.sampling())))

    @precondition(lambda self: len(self.expected) % 3 == 2)
    @rule()
    def preempt(self):
        self.sim.scheduler.force_preemption()

    @precondition(lambda self: len(self.expected) % 5 == 4)
    @rule()
    def reset_cache(self):
        self.sim.coordinator.reset()
        self.sim.coordinator.check_invariants()

    def teardown(self):
        if not hasattr(self, "sim"):
            return
        self.sim.drain()
        for sequence, expected in self.expected.items():
            if sequence.finish_reason == "abort":
                assert sequence.tokens == expected[: len(sequence.tokens)]
                continue
            assert sequence.tokens == expected
            if sequence.prompt_scores is not None:
                assert [s.rank for s in sequence.prompt_scores] == list(
                    range(sequence.sampling.prompt_length - 1)
                )
        self.sim.assert_nothing_held()


def run_examples(machine, examples):
    run_state_machine_as_test(
        machine,
        settings=settings(
            max_examples=examples,
            stateful_step_count=30,
            derandomize=True,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        ),
    )


@pytest.mark.parametrize(
    "examples", [120, pytest.param(400, marks=[pytest.mark.slow, pytest.mark.exhaustive])]
)
def test_any_traffic_gets_the_cold_replies_and_leaves_nothing_held(examples, monkeypatch):
    monkeypatch.setattr(thrashing, "TOKENS_PER_HELD_STEP", 1)  # or no prompt here would be long enough
    run_examples(Traffic, examples)
