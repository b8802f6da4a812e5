"""Agent traffic on the real scheduler and coordinator, at Qwen3.5-4B's sizes."""

import itertools
import operator

import pytest

from hybridserve.cache.coordinator import CacheLayout, Coordinator
from hybridserve.options import EngineOptions
from hybridserve.setup.memory import UnitBytes
from hybridserve.tools.bench import replay, traces
from hybridserve.tools.bench.replay import GRID, GridCoordinator, Replay
from hybridserve.tools.bench.traces import KINDS
from tests.simulation import Simulation

QWEN_4B = UnitBytes(page=16 * 32768, state=51_511_296)


@pytest.fixture
def few_users(monkeypatch):
    monkeypatch.setattr(traces, "OPEN_CONVERSATIONS", 6)


@pytest.mark.parametrize("kind", KINDS)
def test_new_tokens_are_those_past_the_longest_prefix_seen_before(kind, few_users):
    made, seen, new = traces.make_trace(kind, 40, seed=1), [[]], 0
    for _, call, _ in made.arrivals:
        prompt = replay.tokens_of(call.prompt)
        new += len(prompt) - max(
            sum(itertools.takewhile(bool, map(operator.eq, prompt, other))) for other in seen
        )
        seen += [prompt + replay.tokens_of(reply) for reply in call.replies]
    assert made.new_tokens == new < made.prompt_tokens
    assert made == traces.make_trace(kind, 40, seed=1) != traces.make_trace(kind, 40, seed=2)


@pytest.mark.parametrize("policy", [Coordinator, GridCoordinator])
def test_replies_in_wide_windows_leave_the_same_snapshots_as_token_by_token(policy, few_users):
    made = traces.make_trace("tool-loops", 40, seed=0)
    wide, narrow = (
        replay.prefilled_tokens(made, policy(CacheLayout(50_000, 16, 500, drafts))) for drafts in (255, 0)
    )
    assert wide == narrow


def test_the_grid_resumes_at_its_last_line_and_nowhere_else():
    sim = Simulation(pages=100, page_size=16, step_tokens=1024)
    sim.coordinator = sim.scheduler.coordinator = GridCoordinator(sim.layout)
    first = sim.run([1] * (GRID + 9))
    assert sim.run([*first.tokens, 2]).cached_tokens == GRID


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_we_prefill_only_what_is_new_and_less_than_the_grid_when_memory_is_short(kind):
    result = Replay(kind, 1200, QWEN_4B, EngineOptions()).compare()
    assert result.new_tokens <= result.ours["ample"] <= 1.01 * result.new_tokens
    for budget in "a half", "a tenth":
        assert result.ours["ample"] < result.ours[budget] < result.grid[budget]
