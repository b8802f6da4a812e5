"""Real engines whose conversations are evicted, and come back from a tier."""

import pytest

from hybridserve.cache.transfers import CHUNK
from tests.engines import close_all, engine, fill_pools_with_nan, for_models, on_worker_of, random_tokens
from tests.recorded import answer_of, assert_answers, ids, seeded

PARAMS = seeded(12)


def served(llm, prompt):
    """The output, and how many drafts were made and accepted for it."""
    before = llm.stats()
    (output,) = llm.generate(ids(prompt), PARAMS)
    after = llm.stats()
    return output, (after.draft_tokens - before.draft_tokens, after.accepted_tokens - before.accepted_tokens)


def evict(llm):
    llm.reset_prefix_cache()
    llm._thread.call(lambda: fill_pools_with_nan(llm)).result()


def conversation(name, length=CHUNK + 37):
    """A first prompt, and a second with its cold answer, its device hit and its counts of drafts."""
    llm, first = engine(name), random_tokens(length, seed=length)
    second = [*first, *served(llm, first)[0].outputs[0].token_ids, *random_tokens(5, seed=1)]
    warm, counts = served(llm, second)
    llm.reset_prefix_cache()
    cold, cold_counts = served(llm, second)
    assert (cold.num_cached_tokens, cold_counts) == (0, counts)
    close_all()
    return first, second, answer_of(cold), warm.num_cached_tokens, counts


def assert_comes_back(llm, expected, tier):
    _, second, answer, cached, counts = expected
    output, own_counts = served(llm, second)
    assert (output.num_cached_tokens, output.cache.tier, own_counts) == (cached, tier, counts)
    assert_answers(output, answer)


def check_tier(name, tier, **options):
    expected = conversation(name)
    llm = engine(name, **options)
    served(llm, expected[0])
    evict(llm)
    assert_comes_back(llm, expected, tier)
    return expected


@for_models("qwen3_5", "qwen3_5+mtp2", "llama", "qwen3_5_moe+mtp1@4x2ep")
def test_an_evicted_conversation_comes_back_from_the_host_and_from_a_folder(name, tmp_path):
    _, _, _, cached, (drafted, accepted) = check_tier(name, "host", hicache_size=0.1)
    assert cached == CHUNK + 37 + 11
    assert "mtp" not in name or 0 < accepted < drafted
    check_tier(name, "storage", hicache_size=0, hicache_storage=tmp_path)


@on_worker_of("qwen3_5")
@pytest.mark.parametrize("length", [CHUNK - 12, CHUNK - 11, CHUNK - 10, 2 * CHUNK + 1])
def test_hits_are_exact_around_a_chunks_end(length):
    expected = conversation("qwen3_5+mtp2", length)
    llm = engine("qwen3_5+mtp2", enable_hierarchical_cache=True)
    served(llm, expected[0])
    evict(llm)
    assert_comes_back(llm, expected, "host")
