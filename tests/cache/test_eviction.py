"""One order of eviction over pages and snapshots, and the snapshots that fill idle memory."""

import pytest

from hybridserve.cache import allocation, ranking, states
from hybridserve.cache.allocation import SnapshotHints
from hybridserve.cache.coordinator import Limit
from hybridserve.cache.tree import Namespace
from tests.cache.test_budget import STATE_PAGES, one_pool, run_of
from tests.simulation import Simulation
from tests.tiers import simulated


@pytest.fixture
def short_prompts_count(monkeypatch):
    monkeypatch.setattr(ranking, "PRIVATE_TOKENS", 8)


@pytest.fixture
def spares_every_8(monkeypatch):
    for module in allocation, states:
        monkeypatch.setattr(module, "SPARE_INTERVAL", 8)


def hit(sim, tokens):
    return sim.coordinator.lookup(Namespace("0"), tokens, Limit(len(tokens))).position


@pytest.mark.usefixtures("short_prompts_count")
@pytest.mark.parametrize("hybrid", [True, False])
def test_a_branch_that_was_left_behind_goes_before_an_older_conversation(hybrid):
    sim = one_pool(80) if hybrid else Simulation(pages=60, slots=0)
    older, start = run_of(1000, 60), run_of(10, 12)
    left, new = start + run_of(100, 60), start + run_of(200, 60)
    for prompt in older, left, new, run_of(2000, 72):
        sim.run(prompt, 1)
    assert hit(sim, older) >= 59 and hit(sim, new) >= 71
    assert hit(sim, left) < 60


@pytest.mark.usefixtures("short_prompts_count")
def test_a_prefix_to_which_a_branch_returns_is_shared_and_leaves_nothing_behind():
    sim, start = Simulation(pages=60, slots=0), run_of(10, 12)
    older, first, second, third = run_of(1000, 60), *(start + run_of(100 * n, 40) for n in (1, 2, 3))
    for prompt in older, first, second, first, second, third, run_of(2000, 80):
        sim.run(prompt, 1)
    assert [hit(sim, prompt) for prompt in (first, second, third)] == [52] * 3
    assert hit(sim, older) < 60


def test_a_conversation_keeps_its_last_snapshot_and_not_those_along_the_way(monkeypatch):
    monkeypatch.setattr(allocation, "INTERVAL", 16)
    sim, prompts = one_pool(4 * (25 + STATE_PAGES) + STATE_PAGES), [run_of(1000 * n, 100) for n in range(4)]
    for prompt in prompts:
        sim.run(prompt, 1)
    assert min(hit(sim, prompt) for prompt in prompts) >= 96


def test_a_path_does_not_keep_a_node_for_each_evicted_snapshot():
    sim, prompt = one_pool(40, mode="all", step_tokens=128), run_of(10, 24)
    sim.run(prompt, 1)
    nodes = len(list(sim.coordinator.tree.nodes()))
    sim.run(run_of(100, 90), 1)
    path = sim.coordinator.lookup(Namespace("0"), prompt, Limit(24)).path
    assert path.length == 24 and len(path.nodes) <= 2 < nodes - 3


def test_a_full_pool_keeps_the_snapshot_of_its_system_prompt():
    sim, system = one_pool(50, request_slots=16, step_tokens=64), run_of(10, 60)
    hints = SnapshotHints(preamble_end=60, next_user=63)
    chats = [sim.add(system + run_of(100 * (n + 1), 5), 12, hints=hints) for n in range(20)]
    sim.drain()
    assert [chat.cached_tokens for chat in chats[1:]] == [60] * 19


@pytest.mark.usefixtures("spares_every_8")
def test_idle_memory_takes_snapshots_along_a_prompt_and_the_tiers_do_not():
    with simulated.small_chunks():
        sim, prompt = one_pool(200, tiers=simulated.tiers()), run_of(10, 45)
        sim.run(prompt, 1, hints=SnapshotHints(messages=(11, 21)))
        sim.drain()
        assert [hit(sim, prompt[:cut]) for cut in (10, 12, 20, 23, 39)] == [8, 11, 16, 21, 32]
        sim.coordinator.reset()
        assert sim.run([*prompt[:39], 1, 1]).cached_tokens == 0
        assert sim.run(prompt).cached_tokens == 44
        sim.tiers.close()


@pytest.mark.usefixtures("spares_every_8")
def test_spare_snapshots_give_way_even_before_they_are_written():
    sim, conversation = one_pool(3 * (10 + STATE_PAGES) + 4, step_tokens=36), run_of(10, 36)
    sim.run(conversation, 1)
    sim.add(run_of(100, 36), 1)
    sim.step()
    assert any(pending.kept for pending in sim.scheduler.running.values())
    sim.run(run_of(200, 36), 1)
    assert hit(sim, conversation) >= 35


def test_short_messages_take_no_more_snapshots_than_the_steps_have_earned(monkeypatch):
    monkeypatch.setattr(states, "MOST_EXTRAS", 6)
    sim, hints = one_pool(400, step_tokens=64), SnapshotHints(next_user=38, messages=tuple(range(2, 38, 4)))
    prompts = run_of(100, 40), run_of(200, 40), run_of(300, 40)
    for prompt, reply in zip(prompts, (1, 8, 1), strict=True):
        sim.run(prompt, reply, hints=hints)
    taken = [[at for at in hints.messages if hit(sim, prompt[:at]) == at] for prompt in prompts]
    assert taken == [[10, 14, 18, 22, 26, 30, 34], [30, 34], [10, 14, 18, 22, 26, 30, 34]]


def test_the_host_tier_lets_the_snapshots_along_a_prompt_go_before_an_older_conversation(monkeypatch):
    monkeypatch.setattr(allocation, "INTERVAL", 8)
    with simulated.small_chunks():
        sim, older = one_pool(200, tiers=simulated.tiers(host=150_000)), run_of(10, 7)
        for prompt in older, run_of(100, 70):
            sim.run(prompt, 1)
        sim.drain()
        sim.coordinator.reset()
        assert sim.run(older).cached_tokens == 6
        sim.tiers.close()


def test_usage_counts_the_pages_that_store_states():
    sim = one_pool(100)
    sim.add(run_of(10, 1), 9)
    sim.step()
    assert sim.coordinator.usage() == {"attention": (100, 1 + STATE_PAGES, 0), "recurrent": (20, 1, 0)}
    sim.drain()
    assert sim.coordinator.usage() == {"attention": (100, 0, 3 + STATE_PAGES), "recurrent": (20, 0, 1)}
