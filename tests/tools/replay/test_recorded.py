"""What recorded requests share, the order in which they arrive, and what the yardsticks make of them."""

import functools
import itertools

import pytest

from hybridserve.cache.allocation import SnapshotHints
from hybridserve.cache.tree import common_length
from hybridserve.tools.bench.replay.recorded import read_trace
from hybridserve.tools.bench.replay.trace import Arrival, TokenRun, WorkingSet, length_of, tokens_of
from hybridserve.tools.bench.replay.yardsticks import clairvoyant, least_recently_used
from tests.tools.replay.recordings import agents, conversation, mooncake, write


@pytest.fixture
def trace_of(tmp_path):
    return lambda records, users=None: read_trace(write(tmp_path / "trace.jsonl", records), users)


def lengths(trace):
    return [length_of(arrival.prompt) for arrival in trace.arrivals]


def test_prompts_share_tokens_exactly_as_far_as_they_share_hashes(trace_of):
    (record,) = agents(1, seed=5, turns=40, growth=4)
    hashes = [request["hash_ids"] for request in record["requests"]]
    tokens = [tokens_of(arrival.prompt) for arrival in trace_of([record]).arrivals]
    assert len(tokens) > 10
    for a, b in itertools.product(range(len(hashes)), repeat=2):
        assert common_length(tokens[a], tokens[b]) == 64 * common_length(hashes[a], hashes[b])


def test_a_hash_after_another_prefix_is_new(trace_of):
    assert trace_of([conversation([1, 2, 3], [1, 9, 3])]).new_tokens == 64 * 5


@pytest.mark.parametrize(("scope", "blocks"), [("local", 5), ("global", 3)])
def test_conversations_share_hashes_only_if_they_say_so(scope, blocks, trace_of):
    records = [conversation(hashes, hash_id_scope=scope) for hashes in ([1, 2], [1, 2, 3])]
    assert trace_of(records).new_tokens == 64 * blocks


def test_users_keep_their_pauses_up_to_five_minutes_and_then_take_the_next_conversation(trace_of):
    records = [
        conversation([1], [1], pause=9999),  # at 0 and 300
        conversation([1], [1], [1], pause=149),  # at 1, 150 and 299
        conversation([1], [1], pause=-5),  # at 300 and 300.1
        conversation([1]),  # at 301
    ]
    order = [arrival.conversation for arrival in trace_of(records, users=2).arrivals]
    assert order == [0, 1, 1, 1, 0, 2, 2, 3]


def test_more_users_than_conversations_is_reported(trace_of, caplog):
    assert trace_of(agents(3), users=8).users == 3
    assert "only 3 conversations, so --users is lowered to 3." in caplog.text


@pytest.mark.parametrize("start", [0, 5], ids=["its own clock", "the conversation's"])
def test_a_subagents_requests_take_their_turns_among_the_conversations(start, trace_of):
    record = conversation([1], [1, 2])
    inner = [{"t": start, "hash_ids": [7, 8, 9]}, {"t": start + 7, "hash_ids": [7, 8, 9, 10]}]
    record["requests"].insert(1, {"t": 5, "type": "subagent", "requests": inner})
    assert lengths(trace_of([record])) == [64, 192, 128, 256]


def test_a_request_shorter_than_a_block_is_left_out_with_a_warning(trace_of, caplog):
    assert lengths(trace_of([conversation([], [1])])) == [64]
    assert "no hashes: 1 of 2" in caplog.text


def test_mooncake_requests_keep_their_lengths_and_the_order_of_their_times(trace_of, caplog):
    records = [mooncake(7, 1100, [0, 1, 2]), mooncake(3, 600, [0, 5]), mooncake(7, 1024, [0, 1])]
    trace = trace_of(records, users=4)
    assert (lengths(trace), trace.new_tokens, trace.users) == ([600, 1100, 1024], 600 + 588, None)
    assert [arrival.hints for arrival in trace.arrivals] == [
        SnapshotHints(next_user=position) for position in (512, 1024, None)
    ]
    assert "--users has no effect" in caplog.text


def test_each_mooncake_file_has_hashes_of_its_own(tmp_path):
    write(tmp_path / "a.jsonl", [mooncake(0, 512, [0]), mooncake(2, 1024, [0, 1])])
    write(tmp_path / "b.jsonl", [mooncake(1, 1536, [0, 1, 2])])
    trace = read_trace(tmp_path)
    assert (lengths(trace), trace.new_tokens) == ([512, 1536, 1024], 2560)


def test_the_working_set_is_the_least_cache_in_which_nothing_need_be_computed_twice(trace_of):
    records = [conversation([1, 2], [1, 2, 3], [1, 4]), conversation([1], [1, 2, 3, 4, 5, 6])]
    assert trace_of(records).working_set == WorkingSet(tokens=64 * 3, states=2)
    trace = trace_of(agents(12), users=4)
    needed = trace.working_set.tokens
    assert clairvoyant(trace.arrivals, needed) == trace.new_tokens < clairvoyant(trace.arrivals, needed - 1)


def prefixes(trace):
    """Each prompt as the prefixes that its tokens end."""
    prompts = (tuple(tokens_of(arrival.prompt)) for arrival in trace.arrivals)
    return [[prompt[: end + 1] for end in range(len(prompt))] for prompt in prompts]


@pytest.mark.parametrize("seed", range(4))
def test_lru_equals_a_list_that_is_kept_token_by_token(seed, trace_of):
    trace = trace_of([record | {"block_size": 1} for record in agents(8, seed, growth=9)], users=3)
    for capacity in 0, 7, 20, 45, 1000:
        cache, computed = [], 0
        for prompt in prefixes(trace):
            computed += len(set(prompt) - set(cache))
            cache = list(dict.fromkeys(prompt + cache))[:capacity]
        assert least_recently_used(trace.arrivals, capacity) == computed


@pytest.mark.parametrize("seed", range(4))
def test_clairvoyant_equals_the_best_of_all_choices(seed, trace_of):
    trace = trace_of([record | {"block_size": 1} for record in agents(3, seed, turns=4, growth=2)], users=3)
    prompts = list(map(frozenset, prefixes(trace)))

    @functools.cache
    def least(turn, cache, capacity):
        if turn == len(prompts):
            return 0
        known = cache | prompts[turn]
        choices = map(frozenset, itertools.combinations(known, min(capacity, len(known))))
        return len(known - cache) + min(least(turn + 1, kept, capacity) for kept in choices)

    for capacity in range(5):
        assert clairvoyant(trace.arrivals, capacity) == least(0, frozenset(), capacity)


@pytest.mark.parametrize("yardstick", [least_recently_used, clairvoyant])
def test_a_reply_is_cached_without_being_prefilled(yardstick):
    question, answer, thanks = TokenRun(0, 10), TokenRun(1, 20), TokenRun(2, 3)
    arrivals = [Arrival(0, (question,), ((answer,),)), Arrival(0, (question, answer, thanks))]
    assert [yardstick(arrivals, capacity) for capacity in (30, 25, 0)] == [13, 18, 43]
