"""Two turns with a real engine, and what the second must give wherever the first was kept."""

import functools
from typing import NamedTuple

from hybridserve.cache.transfers import CHUNK
from tests.engines import close_all, engine, fill_pools_with_nan, random_tokens
from tests.recorded import answer_of, assert_answers, ids, seeded

REPLY = 12
PARAMS = seeded(REPLY)
LENGTH = CHUNK + 9


class Drafts(NamedTuple):
    made: int
    accepted: int


class Conversation(NamedTuple):
    first: list[int]
    second: list[int]
    answer: dict
    """To the second prompt, cold."""
    cached: int
    """As a device hit."""
    drafts: Drafts
    """The same cold and as a device hit."""


def served(llm, prompt, **fields):
    before = llm.stats()
    (output,) = llm.generate(ids(prompt, **fields), PARAMS)
    after = llm.stats()
    return output, Drafts(
        after.draft_tokens - before.draft_tokens, after.accepted_tokens - before.accepted_tokens
    )


def evict(llm):
    """Whatever is not restored is then NaN, and not what happened to be there before."""
    llm.reset_prefix_cache()
    llm._thread.call(lambda: fill_pools_with_nan(llm)).result()


@functools.cache
def conversation(name, length=LENGTH):
    """The first call ends the engines made so far."""
    close_all()
    llm, first = engine(name), random_tokens(length, seed=length)
    second = [*first, *served(llm, first)[0].outputs[0].token_ids, *random_tokens(5, seed=1)]
    warm, drafts = served(llm, second)
    llm.reset_prefix_cache()
    cold, cold_drafts = served(llm, second)
    assert (warm.num_cached_tokens, cold.num_cached_tokens, cold_drafts) == (length + REPLY - 1, 0, drafts)
    close_all()
    return Conversation(first, second, answer_of(cold), warm.num_cached_tokens, drafts)


def on_storage(name, location, **options):
    """An engine with no host tier, and pools of NaN."""
    llm = engine(name, hicache_size=0, hicache_storage=location, **options)
    evict(llm)
    return llm


def store_first_turn(name, location, **fields):
    """Leaves no engine open."""
    expected = conversation(name)
    served(on_storage(name, location), expected.first, **fields)
    close_all()
    return expected


def assert_comes_back(llm, expected, tier, **fields):
    output, drafts = served(llm, expected.second, **fields)
    assert (output.num_cached_tokens, output.cache.tier, drafts) == (expected.cached, tier, expected.drafts)
    assert_answers(output, expected.answer)


def cached_with_the_cold_answer(llm, expected):
    output, _ = served(llm, expected.second)
    assert_answers(output, expected.answer)
    return output.num_cached_tokens
