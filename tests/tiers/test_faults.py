"""Ways in which tiers have failed other engines. A failing store may cost hits, and never an answer."""

import errno
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from hybridserve import LLM
from hybridserve.setup import startup
from hybridserve.tiers import health
from scripts.fixtures import corpus
from tests.engines import assert_equal_cold, close_all, engine, on_worker_of, options_for, random_tokens
from tests.recorded import greedy, ids
from tests.tiers import servers
from tests.tiers.conversations import (
    assert_comes_back,
    cached_with_the_cold_answer,
    evict,
    on_storage,
    store_first_turn,
)

pytestmark = on_worker_of("recall")

NAME = "recall+mtp1"
DAMAGE = {
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path: os.truncate(path, 0),
    "flipped": lambda path: path.write_bytes(_flipped(path.read_bytes())),
    "deleted": os.unlink,
}


def _flipped(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 0x40]) + content[middle + 1 :]


def entries_in(folder):
    """Largest first, and without the flags, which have only a header."""
    files = [path for path in folder.rglob("*.entry") if path.stat().st_size > 100]
    return sorted(files, key=lambda path: -path.stat().st_size)


def ask(llm, *seeds):
    return llm.generate([ids(random_tokens(30, seed)) for seed in seeds], greedy(2), use_tqdm=False)


@pytest.fixture
def short_pauses(monkeypatch):
    monkeypatch.setattr(health, "FIRST_PAUSE", 0.01)
    monkeypatch.setattr(health, "LONGEST_PAUSE", 0.01)


@pytest.mark.parametrize("name", ["recall", NAME])
def test_each_chat_keeps_its_own_secret_from_the_host_and_then_from_the_device(name):
    llm, params, outputs = engine(name, hicache_size=0.1), greedy(48, ignore_eos=False), []
    facts = corpus.notes(random.Random(0), 6)
    animal = next(iter(facts))
    chats = {
        secret: [corpus.system_message(facts | {animal: secret}), corpus.question(animal)]
        for secret in ("482", "907")
    }
    llm.chat(list(chats.values()), params)
    evict(llm)
    for tier in "host", "device":
        for secret, chat in chats.items():
            outputs += llm.chat(chat, params)
            assert outputs[-1].cache.tier == tier
            assert outputs[-1].num_cached_tokens > len(outputs[-1].prompt_token_ids) - 4
            assert outputs[-1].outputs[0].content == f"It is {animal} {secret}."
    assert_equal_cold(name, outputs)


def test_a_damaged_file_costs_only_the_hits_that_need_it_and_is_written_again(tmp_path):
    expected = store_first_turn(NAME, tmp_path)
    target_chunk, draft_chunk, target_snapshot, *_ = entries_in(tmp_path)
    llm = on_storage(NAME, tmp_path, hicache_timeout=600)
    outputs = ask(llm, 0)
    evict(llm)
    for index, damage in enumerate(DAMAGE.values()):
        kept = set(entries_in(tmp_path))
        damage(victim := (target_chunk, draft_chunk)[index % 2])
        assert cached_with_the_cold_answer(llm, expected) == 0
        outputs += ask(llm, 0)
        assert outputs[-1].cache.tier == "storage"
        evict(llm)
        assert victim in entries_in(tmp_path)
        for later in set(entries_in(tmp_path)) - kept:
            later.unlink()
    assert_comes_back(llm, expected, "storage")
    evict(llm)

    for later in set(entries_in(tmp_path)) - kept:
        later.unlink()
    DAMAGE["flipped"](target_snapshot)
    assert cached_with_the_cold_answer(llm, expected) == len(expected.first) - 1
    reader = llm._engine.tiers.reader
    assert (reader.damaged, reader.health.failures) == (4, 0)
    assert_equal_cold(NAME, outputs)


def test_a_full_disk_still_serves_what_it_has_and_takes_more_once_there_is_room(
    tmp_path, short_pauses, caplog
):
    llm, write = on_storage(NAME, tmp_path), os.write
    ask(llm, 0)
    evict(llm)

    def until_full(descriptor, content):
        if os.fstat(descriptor).st_size >= 4096:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(descriptor, content[:4096])

    with mock.patch.object(os, "write", until_full):
        ask(llm, 1)
        evict(llm)
        outputs = ask(llm, 0, 1)
        evict(llm)
    assert "No space left on device" in caplog.text
    assert not list(tmp_path.rglob("*.part"))
    time.sleep(health.LONGEST_PAUSE)
    outputs += ask(llm, 1)
    evict(llm)
    outputs += ask(llm, 1)
    assert [output.num_cached_tokens for output in outputs] == [29, 0, 0, 29]
    assert_equal_cold(NAME, outputs)


@pytest.mark.slow
def test_redis_can_stop_and_start_under_load_and_is_then_used_again(short_pauses, caplog):
    with servers.redis() as location, ThreadPoolExecutor(1) as other_thread:
        llm, outputs = on_storage(NAME, location), []

        def one_round():
            outputs.extend(ask(llm, *range(6)))
            llm.reset_prefix_cache()
            return {output.cache.tier for output in outputs[-6:]}

        assert [one_round(), one_round()] == [{None}, {"storage"}]
        for change, settled in (location.stop, {None}), (location.start, {"storage"}):
            load = other_thread.submit(ask, llm, *range(100 + len(outputs), 124 + len(outputs)))
            change()
            outputs += load.result()
            llm.reset_prefix_cache()
            assert any(one_round() == settled for _ in range(20))
        close_all()
    assert "failed" in caplog.text
    assert "works again" in caplog.text
    assert servers.PASSWORD not in caplog.text
    assert_equal_cold(NAME, outputs)


def test_an_unreachable_store_is_refused_before_any_weight_is_read(tmp_path):
    (tmp_path / "file").touch()
    closed = f"redis://:{servers.PASSWORD}@{servers.HOST}:{servers.free_port()}"
    for location in closed, tmp_path / "file":
        with (
            mock.patch.object(startup, "open_model") as open_model,
            pytest.raises(ValueError, match=r"^Cannot use .* as a store: .+\.$") as refusal,
        ):
            LLM(**options_for(NAME), hicache_storage=location)
        open_model.assert_not_called()
        assert servers.PASSWORD not in str(refusal.value)
