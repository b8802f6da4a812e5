"""Which request starts next and which gives way: priority, fair shares and resident prefixes."""

import itertools
import random
from collections import Counter
from unittest import mock

import pytest

from hybridserve.engine import thrashing, waiting
from tests.simulation import AnyToken, Simulation, cold_reply

LAYOUTS = pytest.mark.parametrize("layout", [{"slots": 0}, {"state_pages": 2}, {"drafts": 2}], ids=str)
_unused = itertools.count(100)


def fresh(length):
    """A prompt that shares nothing with any other."""
    return list(itertools.islice(_unused, length))


def steps(sim, count):
    for _ in range(count):
        sim.step()


def order_of_starts(sim, sequences):
    started = {}
    while sim.scheduler.has_work:
        sim.step()
        started |= dict.fromkeys(sim.scheduler.running)
    return [sequences.index(sequence) for sequence in started if sequence in sequences]


def assert_cold_replies(sequences):
    for sequence in sequences:
        prompt, limit = sequence.tokens[: sequence.sampling.prompt_length], sequence.sampling.max_length
        assert sequence.tokens == prompt + cold_reply(prompt, limit - len(prompt))


def test_the_lowest_priority_value_starts_first_and_ties_go_by_arrival():
    sim = Simulation(request_slots=1)
    sequences = [sim.add(fresh(3), priority=priority) for priority in (2, 0, -1, 0, 2, -1)]
    assert order_of_starts(sim, sequences) == [2, 5, 1, 3, 0, 4]


@pytest.mark.parametrize(("priorities", "victim"), [((0, 0, 0), 2), ((1, 0, 0), 0), ((1, 1, 0), 1)])
def test_the_latest_of_the_worst_priority_is_preempted(priorities, victim):
    sim, sequences = Simulation(pages=12, slots=0), []
    for priority in priorities:
        sequences.append(sim.add(fresh(4), 20, priority=priority))
        sim.step()
    while not sim.scheduler.stats.preemptions:
        sim.step()
    assert list(sim.scheduler.waiting) == [sequences[victim]]


@LAYOUTS
def test_a_plain_request_takes_a_slot_from_a_greedy_caller_and_nothing_is_computed_twice(layout):
    sim = Simulation(pages=400, **layout)
    greedy = [sim.add(fresh(3), 30, caller="greedy") for _ in range(12)]
    steps(sim, 4)
    plain = sim.add(fresh(3), 4)
    steps(sim, 2)
    assert plain in sim.scheduler.running
    sim.drain()
    assert sim.scheduler.stats.preemptions == 1
    assert_cold_replies([*greedy, plain])
    if not sim.layout.drafts:  # a rejected draft is computed too
        assert max(Counter(sim.device.computed).values()) == 1


def test_greedy_callers_end_up_with_equal_shares_and_then_leave_each_other_alone():
    sim = Simulation(pages=900, request_slots=7, step_tokens=32)
    for caller in "abc":
        for _ in range(20):
            sim.add(fresh(2), 90, caller=caller)
        steps(sim, 12)
    preemptions = sim.scheduler.stats.preemptions
    steps(sim, 20)
    assert sorted(Counter(sequence.caller for sequence in sim.scheduler.running).values()) == [2, 2, 3]
    assert sim.scheduler.stats.preemptions == preemptions


@pytest.mark.parametrize(("callers", "priority"), [("abcd", -1), ("aaaa", 1)])
def test_neither_a_callers_only_sequence_nor_a_better_priority_gives_way(callers, priority):
    sim = Simulation()
    for caller in callers:
        sim.add(fresh(2), 20, caller=caller)
    sim.step()
    sim.run(fresh(2), priority=priority)
    assert sim.scheduler.stats.preemptions == 0


def test_a_greedy_caller_gives_up_pages_too():
    sim = Simulation(pages=40, slots=0, request_slots=16, step_tokens=256)
    greedy = [sim.add(fresh(29), 20, caller="greedy") for _ in range(8)]
    sim.step()
    plain = sim.add(fresh(24), 2)
    steps(sim, 3)
    assert plain in sim.scheduler.running
    sim.drain()
    assert_cold_replies([*greedy, plain])


def test_a_slot_that_was_given_up_is_kept_for_a_request_that_cannot_start_yet():
    sim = Simulation()
    for _ in range(8):
        sim.add(fresh(2), 40, caller="greedy")
    sim.step()
    sim.without_masks.add(sim.add(fresh(2), masker=AnyToken()))
    steps(sim, 20)
    assert (sim.scheduler.stats.preemptions, len(sim.scheduler.running)) == (1, 3)


def test_one_callers_batch_runs_in_order_with_full_steps_and_no_preemption():
    sim = Simulation(pages=900, request_slots=8)
    batch = [sim.add(fresh(length), 1, caller="batch") for length in (90, 3, 40, 5, 5, 17)]
    steps(sim, 10)
    assert len(sim.device.computed) == 10 * 16
    assert sim.device.computed[:90] == [(0, *batch[0].tokens[:end]) for end in range(1, 91)]
    assert sim.scheduler.stats.preemptions == 0


@pytest.mark.parametrize("length", [3, 20])
def test_a_short_prompt_does_not_wait_for_a_long_prefill(length):
    sim = Simulation()
    long, queued = sim.add(fresh(200), 1), sim.add(fresh(200), 1)
    sim.step()
    short = sim.add(fresh(length), 1)
    steps(sim, 1 + -(-length // 8))
    assert short.finish_reason and long in sim.scheduler.running and queued not in sim.scheduler.running


def test_endless_short_prompts_at_most_double_a_long_prefills_steps():
    sim = Simulation(pages=900, request_slots=16)
    long = sim.add(fresh(160), 1)
    for _ in range(2 * 160 // 16):
        sim.step()
        sim.add(fresh(8), 1), sim.add(fresh(8), 1)
    assert long.finish_reason


def with_a_conversation(pages):
    """Returns a simulation whose only request slot is free, and the 60 tokens that it has cached."""
    sim = Simulation(pages=pages, slots=0, request_slots=1, step_tokens=128)
    history = sim.run(fresh(60), 1).tokens
    sim.drain()
    return sim, history


@pytest.mark.parametrize(
    ("pages", "priority", "order"), [(24, 0, [1, 0]), (200, 0, [0, 1]), (24, 1, [0, 1])], ids=str
)
def test_a_resident_prefix_goes_first_only_under_pressure_and_within_its_priority(pages, priority, order):
    sim, history = with_a_conversation(pages)
    sequences = [sim.add(fresh(70)), sim.add(history + fresh(2), priority=priority)]
    assert order_of_starts(sim, sequences) == order
    assert (sequences[1].cached_tokens == 60) == (priority == 0)


def test_endless_resident_requests_pass_a_cold_one_only_so_often():
    sim, history = with_a_conversation(pages=24)
    cold = sim.add(fresh(70))
    residents = [sim.add(history + fresh(2), 1) for _ in range(2 * waiting.MAX_PASSES)]
    assert order_of_starts(sim, [cold, *residents]).index(0) == waiting.MAX_PASSES


def after_an_eviction(busy_tokens=300, **fields):
    """Returns a simulation with a long reply under way, and a prompt that it has just evicted."""
    sim = Simulation(pages=200, slots=0, step_tokens=1024)
    history = sim.run(fresh(300), 1).tokens
    sim.run(fresh(780), 1)
    sim.add(fresh(busy_tokens), 60, **fields)
    steps(sim, 2)
    return sim, history


def steps_until_started(sim, sequence):
    return next(count for count in range(100) if sim.step() or sequence in sim.scheduler.running)


def test_a_conversation_that_was_evicted_is_held_for_as_long_as_its_loss_warrants(monkeypatch):
    for most, expected in (1024, 256 // thrashing.TOKENS_PER_HELD_STEP), (3, 3):
        monkeypatch.setattr(thrashing, "MAX_HELD_STEPS", most)
        sim, history = after_an_eviction()
        returning, new = sim.add(history + fresh(2)), sim.add(fresh(20))
        assert steps_until_started(sim, new) == 0
        assert 1 + steps_until_started(sim, returning) == expected


@pytest.mark.parametrize("case", ["new prompt", "other tenant", "little runs", "batch", "better priority"])
def test_nothing_else_is_held(case):
    sim, history = after_an_eviction(100 if case == "little runs" else 300, caller="batch")
    fields = {
        "other tenant": {"tenant": 1},
        "batch": {"caller": "batch"},
        "better priority": {"priority": -1},
    }
    sequence = sim.add(fresh(300) if case == "new prompt" else history, **fields.get(case, {}))
    assert steps_until_started(sim, sequence) == 0


def test_long_prompts_that_wait_are_not_looked_up_on_every_step():
    sim = Simulation(pages=60, slots=0, step_tokens=256)
    sim.add(fresh(130), 100)
    for _ in range(20):
        sim.add(fresh(150))
    steps(sim, 2)
    with mock.patch.object(sim.coordinator, "lookup", wraps=sim.coordinator.lookup) as lookup:
        steps(sim, 50)
    assert len(sim.scheduler.waiting) == 20 and lookup.call_count == 50  # only the first in the queue


def agents_prefill(users=12, turns=12):
    """The tokens that are prefilled for each new one, by agents of which memory holds about half."""
    sim, rng = Simulation(pages=220, slots=0, request_slots=4, step_tokens=256), random.Random(0)
    agents = {sim.add(fresh(120), 2): turns for _ in range(users)}
    while agents:
        sim.step()
        for done in [sequence for sequence in agents if sequence.finish_reason]:
            if left := agents.pop(done) - 1:
                agents[sim.add(done.tokens + fresh(2), rng.randint(1, 3))] = left
    stats = sim.scheduler.stats
    return (stats.prompt_tokens - stats.cached_tokens) / (users * (120 + 3 * (turns - 1)))


def test_preferring_resident_prefixes_stops_agents_from_evicting_each_other(monkeypatch):
    preferred = agents_prefill()
    monkeypatch.setattr(waiting, "MAX_PASSES", 0)
    assert preferred < agents_prefill() / 3
