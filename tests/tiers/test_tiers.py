"""What the tiers keep, find and survive, on the simulated device."""

import itertools
import random
import threading
import time

import pytest

from hybridserve.cache.allocation import SnapshotHints
from hybridserve.cache.transfers import Need
from hybridserve.cache.tree import Namespace
from hybridserve.tiers import fetches, health, writer
from tests.simulation import VOCAB, Simulation, cold_reply
from tests.tiers.simulated import CHUNK, STATE_BYTES, TOKEN_BYTES, MemoryStore, small_chunks, tiers

_open = []


@pytest.fixture(autouse=True)
def _small_chunks():
    with small_chunks():
        yield
        while _open:
            _open.pop().tiers.close()


def simulation(sizes=None, **options):
    _open.append(Simulation(**sizes or {}, tiers=tiers(**options)))
    return _open[-1]


def prompt_of(length, seed=0):
    return random.Random(seed).choices(range(VOCAB), k=length)


def evict(sim):
    sim.drain()
    sim.tiers.flush()
    sim.coordinator.reset()


def ask(sim, prompt, **kwargs):
    """Returns how much was reused, and from where."""
    sequence = sim.run(prompt, **kwargs)
    assert sequence.tokens == prompt + cold_reply(prompt, 3)
    return sequence.cached_tokens, sequence.cache.tier


MODELS = {
    "hybrid": {},
    "packed": {"drafts": 2},
    "sidecar": {"drafts": 2, "sidecar": True},
    "attention": {"slots": 0},
    "attention-with-a-head": {"slots": 0, "drafts": 1},
}


@pytest.mark.parametrize("tier", ["host", "storage"])
@pytest.mark.parametrize("model", MODELS)
def test_a_tier_hits_exactly_as_far_as_the_device(model, tier):
    sim = simulation(MODELS[model], **{} if tier == "host" else {"host": 0, "store": MemoryStore()})
    on_device, tenants = Simulation(**MODELS[model]), itertools.count()
    for length in range(3, 4 * CHUNK):
        first = [0, *prompt_of(length, seed=length)]
        hints = SnapshotHints(next_user=length - 1)
        for later in first, [*first, *cold_reply(first, 3), 1], [*first[: length - 1], VOCAB, 1]:
            tenant = next(tenants)
            on_device.coordinator.reset()
            for each in sim, on_device:
                ask(each, first, tenant=tenant, hints=hints)
                each.drain()
            evict(sim)
            assert ask(sim, later, tenant=tenant) == (ask(on_device, later, tenant=tenant)[0], tier)


def test_a_state_alone_comes_back_to_pages_that_stayed():
    sim, prompt = simulation({"slots": 2}), prompt_of(30)
    ask(sim, prompt)
    for seed in range(1, 9):
        ask(sim, prompt_of(40, seed), tenant=1)
    sim.drain()
    sim.tiers._mover.write = lambda rank, pages, *rest, write=sim.tiers._mover.write: (
        pytest.fail("pages were copied") if any(pages) else write(rank, pages, *rest)
    )
    assert ask(sim, prompt) == (29, "host")


def test_what_storage_served_is_then_in_the_host_tier():
    store, prompt = MemoryStore(), prompt_of(30)
    ask(first := simulation(store=store), prompt)
    evict(first)
    sim = simulation(store=store)
    assert ask(sim, prompt) == (29, "storage")
    assert ask(sim, prompt) == (29, "device")
    evict(sim)
    assert ask(sim, prompt) == (29, "host")
    assert ask(sim, prompt, tenant=1) == (0, None)


def test_a_hit_needs_the_drafters_part_too():
    store, prompt = MemoryStore(), prompt_of(30)
    for sizes, cached in ({}, 0), ({"drafts": 1}, 0), ({"drafts": 2, "sidecar": True}, 29), ({}, 29):
        sim = simulation(sizes, store=store)
        assert ask(sim, prompt)[0] == cached
        evict(sim)


def test_a_long_restore_is_spread_over_steps_in_which_others_decode():
    sim, prompt = simulation(), prompt_of(20 * CHUNK)
    ask(sim, prompt)
    evict(sim)
    other = sim.add(prompt_of(3, 1), 40)
    restored = sim.add(prompt)
    while restored.cache is None:
        sim.step()
    assert restored.cached_tokens == len(prompt) - 1
    assert len(other.tokens) >= 3 + 8


def held(sim):
    return sum(array.nbytes for entry in sim.tiers.host.entries.values() for array in entry.arrays())


def test_shared_pages_are_held_once_and_tails_unpadded():
    sim, shared = simulation(), prompt_of(5 * CHUNK)
    for last in range(3):
        sim.run([*shared, last, 0], 1)
    sim.drain()
    tails = 3 * (1 + 2)
    forks = len({key for key, entry in sim.tiers.host.entries.items() if entry.nbytes == STATE_BYTES})
    assert held(sim) == (len(shared) + tails) * TOKEN_BYTES + (3 * 2 + forks) * STATE_BYTES


def test_pages_states_and_drafts_share_one_budget_and_the_oldest_go():
    budget = 1_000_000
    sim = simulation({"drafts": 1}, host=budget)
    for seed in range(40):
        ask(sim, prompt_of(30, seed))
        assert held(sim) <= budget
    assert held(sim) > 0.9 * budget
    evict(sim)
    assert [ask(sim, prompt_of(30, seed))[1] for seed in (39, 35, 0)] == ["host", "host", None]


def test_a_lookup_probes_no_more_in_a_fuller_store():
    sim, probes = simulation(host=0, store=(store := MemoryStore())), []
    for count in 10, 100:
        for seed in range(count):
            ask(sim, prompt_of(30, seed))
        evict(sim)
        store.probed = 0
        sequence = sim.add(prompt_of(30, 0))
        while sequence.cache is None:
            sim.step()
        probes.append(store.probed)
    assert probes[0] == probes[1] > 0


@pytest.mark.parametrize("damage", ["truncated", "empty", "flipped", "deleted", "swapped"])
def test_a_damaged_entry_costs_the_hit_that_needs_it_and_is_written_again(damage):
    store, prompt = MemoryStore(), prompt_of(30)
    ask(sim := simulation(host=0, store=store), prompt, hints=SnapshotHints(preamble_end=CHUNK + 2))
    evict(sim)
    whole, hits = dict(store.values), set()
    for key, value in whole.items():
        store.values = whole | {
            key: {
                "truncated": value[:-1],
                "empty": b"",
                "flipped": value[:-1] + bytes([value[-1] ^ 1]),
                "swapped": max((v for k, v in whole.items() if k != key), key=lambda v: len(v) == len(value)),
            }.get(damage)
        }
        if damage == "deleted":
            del store.values[key]
        hits.add(ask(sim, prompt)[0])
        evict(sim)
        assert ask(sim, prompt) == (29, "storage")
        evict(sim)
    assert hits == {0, CHUNK + 2, 29}


def test_a_read_does_not_wait_for_a_damaged_entry_to_be_deleted():
    store, prompt, unlocked, deleted = MemoryStore(), prompt_of(30), threading.Event(), []
    ask(sim := simulation(host=0, store=store, timeout=600), prompt)
    evict(sim)
    store.values = dict.fromkeys(store.values, b"damaged")
    store.delete = lambda key: deleted.append(unlocked.wait(60))
    assert ask(sim, prompt)[0] == 0 and not deleted
    unlocked.set()
    evict(sim)
    assert deleted


@pytest.mark.parametrize("broken", [("has", "get", "put"), ("get",), ("put", "delete")], ids="-".join)
def test_a_failing_store_costs_hits_and_is_used_again_when_it_is_back(broken, monkeypatch, caplog):
    monkeypatch.setattr(health, "FIRST_PAUSE", 1e-9)
    sim, (old, new) = simulation(host=0, store=(store := MemoryStore())), (prompt_of(30), prompt_of(30, 1))
    ask(sim, old)
    evict(sim)
    store.broken = broken
    assert ask(sim, old)[0] == (0 if "get" in broken else 29)
    ask(sim, new)
    evict(sim)
    assert "is broken" in caplog.text
    store.broken = set()
    ask(sim, new)
    evict(sim)
    assert ask(sim, old) == ask(sim, new) == (29, "storage")


def test_a_request_that_storage_keeps_waiting_is_computed_and_holds_up_no_other(caplog):
    sim, prompt = simulation(host=0, store=(store := MemoryStore()), timeout=0.2), prompt_of(30)
    ask(sim, prompt)
    evict(sim)
    ask(sim, on_device := prompt_of(9, 1))
    store.open.clear()
    waiting = sim.add(prompt)
    passing = sim.add(on_device)
    sim.step()
    assert (waiting.cache, passing.cached_tokens) == (None, 8)
    sim.drain()
    store.open.set()
    assert (waiting.cached_tokens, waiting.tokens) == (0, prompt + cold_reply(prompt, 3))
    assert "hicache_timeout" in caplog.text


def test_a_store_that_cannot_keep_up_holds_up_nothing_and_its_queue_is_bounded(monkeypatch):
    monkeypatch.setattr(writer, "MOST_BYTES", 100_000)
    sim = simulation(host=0, store=(store := MemoryStore()), timeout=1e-3)
    store.open.clear()
    for seed in range(20):
        ask(sim, prompt_of(30, seed))
    store.open.set()
    evict(sim)
    assert 0 < sim.tiers.writer.written <= 100_000
    assert sim.tiers.writer.skipped > 20


def stored(*prompts, sizes=None, **options):
    """A new engine on a store that has the prompts."""
    first = simulation(host=0, store=(store := MemoryStore()))
    for prompt in prompts:
        ask(first, prompt)
    evict(first)
    return simulation(sizes, **{"host": 0, "store": store} | options)


def await_reads(sim):
    while sim.tiers.reader.busy:
        sim.tiers.await_storage()


def behind_a_full_engine(sim, prompts):
    """Queues the prompts, and lets their reads go as far as they can."""
    sim.add([1], 20, tenant=1)
    sim.step()
    while not sim.scheduler.running:
        sim.step()
    sequences = [sim.add(prompt) for prompt in prompts]
    sim.step()
    await_reads(sim)
    return sequences


def test_what_the_host_evicts_while_a_request_queues_comes_from_the_store():
    sim = stored(prompt := prompt_of(30), sizes={"request_slots": 1}, host=1 << 30)
    ask(sim, prompt)
    evict(sim)
    (queued,) = behind_a_full_engine(sim, [prompt])
    sim.tiers.host.clear()
    sim.drain()
    assert (queued.cached_tokens, queued.cache.tier) == (29, "storage")


def test_what_the_device_evicts_while_a_request_waits_for_the_store_is_read_too():
    sim = stored(first := prompt_of(30), longer := first + prompt_of(20, 1))
    ask(sim, first)
    sim.drain()
    sim.tiers.store.open.clear()
    waiting = sim.add(longer)
    sim.step()
    sim.coordinator.reset()
    sim.tiers.store.open.set()
    sim.drain()
    assert waiting.cached_tokens == 49


@pytest.mark.parametrize("budget", [1, 1 << 30])
def test_a_burst_reads_what_it_shares_once(budget, monkeypatch):
    monkeypatch.setattr(fetches, "MOST_BYTES", budget)
    prompts = [[*prompt_of(4 * CHUNK), last, 0] for last in range(3)]
    sim, asked = stored(*prompts, sizes={"request_slots": 1}), []
    get = sim.tiers.store.get
    sim.tiers.store.get = lambda keys: asked.extend(keys) or time.sleep(0.02) or get(keys)
    burst = behind_a_full_engine(sim, prompts * 3)
    sim.drain()
    assert [sequence.cached_tokens for sequence in burst] == [4 * CHUNK + 1] * 9
    assert len(asked) == 4 + 3


def test_reads_keep_to_their_budget_and_go_on_as_requests_are_admitted(monkeypatch):
    one = 29 * TOKEN_BYTES + STATE_BYTES
    monkeypatch.setattr(fetches, "MOST_BYTES", 2 * one)
    prompts = [prompt_of(30, seed) for seed in range(10)]
    queued = behind_a_full_engine(sim := stored(*prompts, sizes={"request_slots": 1}), prompts)
    assert sim.tiers.reader.read == 2 * one
    sim.drain()
    assert [sequence.cached_tokens for sequence in queued] == [29] * 10


def test_a_wait_for_room_that_others_hold_is_not_the_stores_failure(monkeypatch):
    monkeypatch.setattr(fetches, "MOST_BYTES", 1)
    sim = stored(first := prompt_of(30), second := prompt_of(30, 1), timeout=0.02)
    sim.tiers.search(Namespace("0"), first).prefetch(Need(0, 0, 29))
    await_reads(sim)
    assert ask(sim, second) == (0, None)
    assert sim.tiers.reader.health.failures == 0


def test_a_prefix_that_the_host_evicts_before_it_is_written_counts_as_skipped():
    sim = simulation(store=(store := MemoryStore()), timeout=1e-3)
    store.open.clear()
    sim.run(prompt_of(30), 1)
    sim.drain()
    queued = sim.tiers.writer._pending
    sim.tiers.host.clear()
    store.open.set()
    evict(sim)
    assert sim.tiers.writer.skipped == queued > 0


def test_a_wait_for_a_slow_store_is_logged_and_can_end_while_the_writes_go_on(monkeypatch, caplog):
    monkeypatch.setattr(writer, "QUIET_SECONDS", 0)
    caplog.set_level("INFO", "hybridserve")
    sim, prompt = simulation(host=0, store=(store := MemoryStore()), timeout=1e-3), prompt_of(30)
    store.open.clear()
    ask(sim, prompt)
    sim.drain()
    sim.tiers.flush(patience=0.15)
    assert "Waiting for the test's store" in caplog.text
    assert not store.values
    store.open.set()
    evict(sim)
    assert ask(simulation(host=0, store=store), prompt) == (29, "storage")
