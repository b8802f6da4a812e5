"""Real engines whose conversations are evicted, and come back from a tier."""

import numpy as np
import pytest

from hybridserve.cache.transfers import CHUNK
from hybridserve.runner.transfers import DeviceMover
from tests.engines import BLOCK, engine, for_models, on_worker_of, random_tokens
from tests.recorded import assert_answers
from tests.tiers import servers
from tests.tiers.conversations import (
    LENGTH,
    REPLY,
    assert_comes_back,
    conversation,
    evict,
    on_storage,
    served,
    store_first_turn,
)

PACKED, SIDECAR = "recall+mtp1", "recall+mtp2_sidecar"
"""A trained head's drafts depend on its cache, and a random one's hardly do."""
MTP_MODES = "qwen3_5", PACKED, SIDECAR


def check_host(name, length=LENGTH):
    expected, llm = conversation(name, length), engine(name, enable_hierarchical_cache=True)
    served(llm, expected.first)
    evict(llm)
    assert_comes_back(llm, expected, "host")


def check_store(name, location):
    """The salt keeps a sidecar engine from using what a packed one has stored."""
    expected = store_first_turn(name, location, cache_salt=name)
    assert_comes_back(on_storage(name, location), expected, "storage", cache_salt=name)


@for_models("qwen3_5", PACKED, "llama", "qwen3_5_moe+mtp1@4x2ep", slow=[SIDECAR])
def test_an_evicted_conversation_comes_back_from_the_host_and_from_a_folder(name, tmp_path):
    check_host(name)
    check_store(name, tmp_path)


@pytest.mark.slow
def test_an_evicted_conversation_comes_back_from_s3_redis_and_mooncake():
    for kind in "s3", "redis", "mooncake":
        with servers.STORES[kind]() as location:
            for name in MTP_MODES:
                check_store(name, location)


@for_models(PACKED, slow=[SIDECAR])
def test_the_accepted_counts_would_show_a_draft_cache_that_stayed_behind(name, monkeypatch):
    expected, write = conversation(name), DeviceMover.write
    assert 0 < expected.drafts.accepted < expected.drafts.made

    def without_draft_pages(mover, rank, pages, slot, parts):
        write(mover, rank, pages, slot, [parts[0], (np.zeros_like(parts[1][0]), *parts[1][1:])])

    monkeypatch.setattr(DeviceMover, "write", without_draft_pages)
    llm = engine(name, enable_hierarchical_cache=True)
    served(llm, expected.first)
    evict(llm)
    output, drafts = served(llm, expected.second)
    assert_answers(output, expected.answer)
    assert drafts != expected.drafts


@for_models("qwen3_5+mtp2", slow=[SIDECAR])
def test_what_other_requests_have_pushed_out_comes_back(name):
    expected = conversation(name)
    llm = engine(name, pages=len(expected.second) // BLOCK + 4, slots=2, hicache_size=0.1)
    served(llm, expected.first)
    served(llm, random_tokens(len(expected.second), seed=2))
    assert_comes_back(llm, expected, "host")


@on_worker_of("qwen3_5")
@pytest.mark.parametrize("past_the_end", [-1, 0, 1])
def test_hits_are_exact_around_a_chunks_end(past_the_end):
    check_host("qwen3_5+mtp2", length=CHUNK + past_the_end - (REPLY - 1))
