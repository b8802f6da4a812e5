"""Generated agent traffic on the real scheduler and cache."""

import itertools
import operator

import pytest

from hybridserve.options import EngineOptions
from hybridserve.tools.bench.replay import comparison, synthetic
from hybridserve.tools.bench.replay.caches import ModelCaches
from hybridserve.tools.bench.replay.driver import replay
from hybridserve.tools.bench.replay.synthetic import KINDS, make_trace
from hybridserve.tools.bench.replay.trace import tokens_of


@pytest.fixture(scope="module")
def caches():
    return ModelCaches("qwen3.5-4b", EngineOptions())


@pytest.fixture
def few_users(monkeypatch):
    monkeypatch.setattr(synthetic, "OPEN_CONVERSATIONS", 6)


@pytest.mark.parametrize("kind", KINDS)
def test_new_tokens_are_those_past_the_longest_prefix_seen_before(kind, few_users):
    made, seen, new = make_trace(kind, 40, seed=1), [[]], 0
    for arrival in made.arrivals:
        prompt = tokens_of(arrival.prompt)
        new += len(prompt) - max(
            sum(itertools.takewhile(bool, map(operator.eq, prompt, other))) for other in seen
        )
        seen += [prompt + tokens_of(reply) for reply in arrival.replies]
    assert made.new_tokens == new < made.prompt_tokens
    assert made == make_trace(kind, 40, seed=1) != make_trace(kind, 40, seed=2)


def test_replies_in_wide_windows_leave_the_same_snapshots_as_token_by_token(caches, few_users):
    made, cache = make_trace("tool-loops", 40, seed=0), caches.cache(100 << 30)
    assert replay(made, cache, drafts=255) == replay(made, cache, drafts=0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_we_prefill_only_what_is_new_until_memory_is_short(kind, caches):
    made = make_trace(kind, 1200, seed=0)
    result = comparison.compare(made, caches, comparison.budgets_for(made, caches, sweep=False))
    assert result.new_tokens <= result.ours["ample"] <= 1.01 * result.new_tokens
    assert result.ours["ample"] < result.ours["a half"] < result.ours["a tenth"] < result.prompt_tokens
