"""Pages and states draw on one pool."""

import random

import pytest

from hybridserve.cache import allocation, ranking, states
from hybridserve.cache.allocation import SnapshotHints
from tests.simulation import VOCAB, Simulation, cold_reply
from tests.tiers import simulated

STATE_PAGES = 5


def one_pool(pages, **options):
    return Simulation(pages=pages, slots=pages // STATE_PAGES, state_pages=STATE_PAGES, **options)


def run_of(start, length):
    return list(range(start, start + length))


@pytest.mark.parametrize("drafts", [0, 3])
def test_the_longest_sequence_ends_alone_and_from_a_hit_inside_a_page(drafts):
    sim = one_pool(20, drafts=drafts, mode="all")
    longest = sim.layout.longest_sequence
    assert longest == (20 - STATE_PAGES - 1) * 4
    first = sim.run(run_of(10, 9), 2)
    second = sim.run([*first.tokens, *[7] * (longest - 12)], 1, stop=VOCAB)
    assert (second.cached_tokens, len(second.tokens)) == (10, longest)
    assert len(sim.run([3], longest - 1, stop=VOCAB).tokens) == longest
    assert sim.scheduler.stats.preemptions == 0


@pytest.mark.parametrize(("length", "at_once"), [(2, 8), (38, 3)])
def test_the_same_memory_runs_many_short_requests_or_a_few_long_ones(length, at_once):
    sim = one_pool(55, request_slots=16, step_tokens=256)
    for n in range(16):
        sim.add(run_of(100 * n, length), 2)
    sim.step()
    assert len(sim.scheduler.running) == at_once


@pytest.mark.parametrize("drafts", [0, 2])
def test_snapshots_on_their_way_cause_no_preemption(drafts):
    sim = one_pool(2 * (STATE_PAGES + 10), drafts=drafts, mode="all")
    sequences = [sim.add(run_of(100 * n, 6), 34, stop=VOCAB) for n in range(2)]
    sim.drain()
    assert [len(sequence.tokens) for sequence in sequences] == [40, 40]
    assert sim.scheduler.stats.preemptions == 0


def test_snapshots_on_their_way_keep_no_request_out():
    sim = one_pool(2 * (STATE_PAGES + 4) + 1, step_tokens=32, mode="all")
    sim.add(run_of(10, 13), 2)
    sim.step()
    late = sim.add(run_of(50, 13), 2)
    sim.step()
    assert late in sim.scheduler.running


def test_a_decode_that_swaps_slots_places_no_more_pages():
    sim = one_pool(100)
    sequence = sim.add([1, 2], 30, stop=VOCAB)
    for _ in range(6):
        sim.step()
    placed = []
    sim.device.place = placed.extend
    sim.drain()
    assert len(sequence.tokens) == 32
    assert not placed


@pytest.mark.parametrize("seed", range(40))
def test_heavy_traffic_in_a_small_pool_gets_the_cold_replies(seed, monkeypatch):
    """Each step also checks that every page has one use, and that each row finds its data."""
    rng = random.Random(seed)
    for module in allocation, states:
        monkeypatch.setattr(module, "SPARE_INTERVAL", 6)
    monkeypatch.setattr(allocation, "INTERVAL", 18)
    monkeypatch.setattr(ranking, "PRIVATE_TOKENS", 3)
    with simulated.small_chunks():
        sim = one_pool(
            rng.choice([16, 24, 40, 70]),
            drafts=rng.choice([0, 1, 3, 6]),
            sidecar=rng.random() < 0.5,
            mode=rng.choice(["align", "all"]),
            step_tokens=32,
            tiers=simulated.tiers() if seed % 4 else None,
        )
        expected, longest = {}, sim.layout.longest_sequence
        for _ in range(30):
            earlier = rng.choice([[0], *(sequence.tokens for sequence in expected)])
            prompt = earlier[: rng.choice([longest, rng.randint(1, len(earlier))])]
            prompt = (prompt + rng.choices(range(VOCAB), k=rng.randrange(8)))[: longest - 8]
            max_tokens, stop = min(rng.randint(1, 24), longest - len(prompt)), rng.randrange(2 * VOCAB)
            hints = SnapshotHints(*(rng.randint(1, len(prompt)) for _ in range(rng.randrange(3))))
            sequence = sim.add(prompt, max_tokens, hints=hints, stop=stop)
            expected[sequence] = prompt + cold_reply(prompt, max_tokens, [stop])
            for _ in range(rng.randrange(6)):
                sim.step()
            if rng.random() < 0.1:
                sim.scheduler.force_preemption()
        sim.drain()
        assert [sequence.tokens for sequence in expected] == list(expected.values())
        sim.assert_nothing_held()
        if sim.tiers:
            sim.tiers.close()
