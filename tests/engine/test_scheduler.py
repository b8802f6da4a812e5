"""Batching, bursts, aborts and preemption, on the simulated device."""

from collections import Counter

import pytest

from tests.simulation import Simulation, cold_reply

SHARED = list(range(10, 47))


def times_computed(sim):
    return Counter(sim.device.computed)


@pytest.mark.parametrize("slots", [0, 50])
def test_a_burst_computes_its_shared_prefix_once(slots):
    sim = Simulation(slots=slots, request_slots=16, step_tokens=32)
    burst = [sim.add([*SHARED, 100 + n, 200]) for n in range(16)]
    sim.drain()
    assert [sequence.cached_tokens for sequence in burst] == [0] + [len(SHARED)] * 15
    assert max(times_computed(sim).values()) == 1


@pytest.mark.parametrize("steps", range(5))
def test_a_follower_takes_over_from_an_aborted_leader(steps):
    sim = Simulation()
    leader, *followers = [sim.add([*SHARED, 100 + n, 200]) for n in range(4)]
    for _ in range(steps):
        sim.step()
    sim.scheduler.abort(leader)
    sim.drain()
    assert all(sequence.finish_reason == "length" for sequence in followers)
    assert max(times_computed(sim).values()) == 1


def test_followers_do_not_hold_up_unrelated_requests():
    sim = Simulation(step_tokens=64)
    _, follower, unrelated = sim.add([*SHARED, 1]), sim.add([*SHARED, 2]), sim.add([3, 4])
    sim.step()
    assert unrelated in sim.scheduler.running
    assert follower not in sim.scheduler.running


def test_decodes_go_on_beside_a_chunked_prefill():
    sim = Simulation(step_tokens=8)
    decoding = sim.add([1, 2], 50)
    sim.step()
    sim.add(SHARED)
    batch = sim.scheduler.schedule().batch
    assert [row.request_slot for row in batch.decodes] == [decoding.request_slot]
    assert [len(row.tokens) for row in batch.prefills] == [7]


@pytest.mark.parametrize("drafts", [0, 2])
def test_a_long_prompt_holds_decodes_up_for_one_chunk_at_most(drafts):
    sim = Simulation(step_tokens=16, drafts=drafts)
    decoding = [sim.add([first, 2], 120) for first in range(3)]
    sim.step()
    long = sim.add([5] * 200, 1)
    while not long.finish_reason:
        lengths, computed = [len(sequence.tokens) for sequence in decoding], len(sim.device.computed)
        sim.step()
        assert len(sim.device.computed) - computed <= 16
        assert all(len(sequence.tokens) > length for sequence, length in zip(decoding, lengths, strict=True))


def test_the_next_step_is_planned_before_the_last_token_is_known():
    sim = Simulation()
    sequence = sim.add([1, 2], 5)
    sim.scheduler.schedule()
    assert len(sim.scheduler.schedule().batch.decodes) == 1
    assert sequence.tokens == [1, 2]


@pytest.mark.parametrize("slots", [0, 50])
def test_a_preempted_request_resumes_from_the_cache(slots):
    sim = Simulation(pages=14, slots=slots, step_tokens=64)
    prompts = list(range(100, 116)), list(range(200, 216))
    first, second = sim.add(prompts[0], 16), sim.add(prompts[1], 20)
    sim.drain()
    assert sim.scheduler.stats.preemptions == 1
    assert (first.tokens[16:], second.tokens[16:]) == (cold_reply(prompts[0], 16), cold_reply(prompts[1], 20))
    assert all(count == 1 for prefix, count in times_computed(sim).items() if len(prefix) <= 16)


def test_a_request_as_long_as_the_pool_runs_beside_duplicates_of_its_pages():
    sim = Simulation(pages=7, request_slots=2)
    for length in 5, 6, 10, 11:
        sim.run(SHARED[:length], 2)
    sequence = sim.run(SHARED[:13], 11, scored=True)
    assert len(sequence.tokens) == sim.layout.longest_sequence


@pytest.mark.parametrize("drafts", [1, 8])
def test_a_speculating_request_holds_one_slot_and_steps_still_overlap(drafts):
    sim = Simulation(drafts=drafts)
    sequence = sim.add([1, 2], 200)
    sim.step()
    sim.step()
    for _ in range(12):
        known = len(sequence.tokens)
        sim.step()
        assert len(sim.device.request_slots[sequence.request_slot].tokens) > len(sequence.tokens) > known
        assert len(sim.coordinator.recurrent.pool.users) == 1


@pytest.mark.parametrize("drafts", [1, 3, 8])
def test_every_boundary_that_accepted_drafts_step_across_is_saved(drafts):
    sim = Simulation(drafts=drafts, mode="all")
    first = sim.run(SHARED[:3], 40)
    for end in range(4, 42, 4):
        assert sim.run([*first.tokens[:end], 99], 1).cached_tokens == end


def test_a_reply_that_ends_on_a_boundary_takes_no_second_slot():
    sim = Simulation(slots=3, mode="all")
    older = sim.run([7], 2)
    sim.run([9, 9, 9], 2)
    assert sim.run([*older.tokens, 1], 1).cached_tokens == 2


def test_a_head_with_no_snapshots_backs_off_one_token():
    sim = Simulation(slots=0, drafts=2)
    sim.run(SHARED, 1)
    hits = [sim.run(prompt, 3) for prompt in (SHARED, [*SHARED[:9], 1], [*SHARED[:8], 1], [SHARED[0], 1])]
    assert [sequence.cached_tokens for sequence in hits] == [len(SHARED) - 1, 8, 7, 0]
    assert "computed again for the draft head" in hits[1].cache.reason


def test_cancelling_at_every_stage_leaks_nothing():
    sim = Simulation(slots=4, step_tokens=8)
    for n in range(40):
        sequences = [sim.add([*SHARED[:20], 100 + n, extra], 9) for extra in range(3)]
        for _ in range(n % 8):
            sim.step()
        for sequence in sequences:
            sim.scheduler.abort(sequence)
    sim.drain()
    sim.assert_nothing_held()


@pytest.mark.parametrize("slots", [0, 20])
def test_freeing_duplicates_during_an_admission_keeps_the_page_that_it_will_copy(slots):
    sim, long = Simulation(pages=22, slots=slots, step_tokens=64), SHARED[:30]
    short = [5, *SHARED[:13]]
    sim.run(short, 1)
    sim.add(long, 12)
    sim.step()
    sim.step()
    sim.run(long, 1, scored=True)  # leaves a second copy of the running request's pages
    together = sim.add(short + [1] * 8, 2), sim.add([*short, 2], 2)
    sim.drain()
    assert [sequence.cached_tokens for sequence in together] == [14, 14]
