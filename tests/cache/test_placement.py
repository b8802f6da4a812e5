"""Where snapshots are taken, and which go first."""

import pytest

from hybridserve.cache import allocation
from hybridserve.cache.allocation import SnapshotHints
from tests.simulation import Simulation, cold_reply


def run_of(start, length):
    return list(range(start, start + length))


@pytest.mark.parametrize("slots", [0, 50])
@pytest.mark.parametrize("length", range(1, 11))
def test_repeats_and_continuations_recompute_at_most_one_token(slots, length):
    sim = Simulation(slots=slots)
    first = sim.run(run_of(10, length), 5)
    assert sim.run([*first.tokens, 7, 8]).cached_tokens == len(first.tokens) - 1
    assert sim.run(run_of(10, length)).cached_tokens == length - 1


@pytest.mark.parametrize("ending", ["end", "stop"])
def test_the_state_at_a_reply_end_outlives_the_step_in_flight(ending):
    sim, prompt = Simulation(), run_of(10, 6)
    first = sim.run(prompt, 30, **{ending: cold_reply(prompt, 4)[-1]})
    assert first.finish_reason == "stop"
    assert sim.run([*first.tokens, 7]).cached_tokens == len(first.tokens) - 1


def test_a_branch_point_gets_a_snapshot_so_the_third_request_hits():
    sim, shared = Simulation(), run_of(10, 21)
    hits = [sim.run(shared + run_of(100 * (n + 1), 5)).cached_tokens for n in range(3)]
    assert hits == [0, 0, 21]


def test_a_preamble_gets_a_snapshot_so_the_second_request_hits():
    sim, shared = Simulation(), run_of(10, 21)
    prompts = [shared + run_of(100 * (n + 1), 5) for n in range(2)]
    assert [sim.run(p, hints=SnapshotHints(preamble_end=21)).cached_tokens for p in prompts] == [0, 21]


def test_long_prompts_and_replies_get_snapshots_at_intervals(monkeypatch):
    monkeypatch.setattr(allocation, "INTERVAL", 10)
    sim = Simulation()
    tokens = sim.run(run_of(10, 25), 20).tokens
    assert [sim.run([*tokens[:cut], 99, 99]).cached_tokens for cut in (13, 23, 37)] == [10, 20, 30]


def test_mode_all_keeps_every_block_boundary_of_prompt_and_reply():
    sim = Simulation(mode="all")
    tokens = sim.run(run_of(10, 14), 12).tokens
    assert [sim.run([*tokens[:cut], 99, 99]).cached_tokens for cut in (6, 9, 18, 23)] == [4, 8, 16, 20]


def test_mode_none_reuses_nothing_on_a_hybrid_but_all_on_plain_attention():
    for slots, reused in (5, 0), (0, 11):
        sim = Simulation(mode="none", slots=slots)
        assert [sim.run(run_of(10, 12)).cached_tokens for _ in range(2)] == [0, reused]


def test_superseded_snapshots_go_before_older_ones():
    sim, other = Simulation(slots=7), run_of(500, 6)
    sim.run(other)
    history = run_of(10, 8)
    for turn in range(12):
        sequence = sim.run([*history, 1, 2], hints=SnapshotHints(next_user=len(history)))
        assert sequence.cached_tokens == (len(history) - 8 if turn else 0)
        history += run_of(20 + 10 * turn, 8)
    assert sim.run(other).cached_tokens == 5


@pytest.mark.parametrize("slots", [3, 4, 8])
def test_a_turn_start_outlasts_a_tool_loop_under_pressure(slots):
    sim, opener = Simulation(slots=slots, pages=400), 45
    tokens = run_of(10, opener + 2)
    for call in range(6):
        hints = SnapshotHints(preamble_end=10, next_user=opener, next_tool=len(tokens))
        sequence = sim.run(tokens, 20, hints=hints)
        assert sequence.cached_tokens == (len(tokens) - 11 if call else 0)
        tokens = sequence.tokens + run_of(100 + 10 * call, 10)
        if slots == 8:
            sim.run(run_of(1000 + 100 * call, 60))
    assert sim.run([*tokens[:opener], 7, 7]).cached_tokens == opener


def test_a_snapshot_that_saves_much_outlives_newer_ones_that_save_little():
    sim, long = Simulation(slots=16), run_of(1000, 300)
    sim.run(long, 1)
    for n in range(9):
        sim.run(run_of(10 * n + 10, 3), 1)
    assert sim.run(long).cached_tokens == 299


def test_but_not_for_ever():
    sim, long = Simulation(slots=16), run_of(10_000, 100)
    sim.run(long, 1)
    for n in range(300):
        sim.run(run_of(10 * n + 10, 3), 1)
    assert sim.run(long).cached_tokens == 0


def test_pages_are_evicted_from_the_end_of_the_least_recent_sequence():
    sim = Simulation(slots=0, pages=12)
    old, recent = run_of(100, 16), run_of(200, 16)
    for prompt in old, recent, run_of(300, 20):
        sim.run(prompt, 1)
    assert sim.run(old, 1).cached_tokens == 12


def test_snapshots_in_flight_give_way_to_an_arrival():
    sim = Simulation(slots=2, step_tokens=32)
    sim.add(run_of(10, 9), 5)
    sim.step()
    late = sim.add(run_of(50, 9), 5)
    sim.step()
    assert late in sim.scheduler.running
    assert sim.scheduler.stats.preemptions == 0
