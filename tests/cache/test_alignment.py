"""The one rule: a request resumes where every group can, and nowhere else."""

import subprocess
import sys

import pytest

from hybridserve.cache.allocation import NULL_SLOT, PageGrant, Resume, StateGrant
from hybridserve.cache.coordinator import Coordinator, Limit
from hybridserve.cache.pool import InvariantError
from hybridserve.cache.tree import Namespace
from tests.simulation import Simulation, cold_reply

BLOCK = 4
PROMPT = list(range(10, 10 + 3 * BLOCK + 1))


def three_cached_blocks(**options):
    sim = Simulation(page_size=BLOCK, mode="all", **options)
    sim.run(PROMPT, 1)
    path = sim.coordinator.lookup(Namespace("0"), PROMPT, Limit(3 * BLOCK)).path
    assert [node.end for node in path.nodes] == [BLOCK, 2 * BLOCK, 3 * BLOCK]
    return sim, path.nodes[-1]


@pytest.mark.parametrize(("behind", "ahead"), [("attention", "recurrent"), ("recurrent", "attention")])
def test_hit_shrinks_to_the_group_that_has_least(behind, ahead):
    sim, last_block = three_cached_blocks()
    getattr(sim.coordinator, behind).forget(last_block)

    sequence = sim.add(PROMPT, 1)
    step = sim.scheduler.schedule()
    sim.scheduler.complete(step, sim.device.run(step.batch))

    assert sequence.cache.group_hits == {behind: 2 * BLOCK, ahead: 3 * BLOCK}
    assert sequence.cached_tokens == 2 * BLOCK
    assert f"{behind} has no data" in sequence.cache.reason
    assert sequence.tokens[len(PROMPT) :] == cold_reply(PROMPT, 1)
    sim.coordinator.check_invariants()


def test_a_sidecar_that_lacks_a_block_shortens_the_hit():
    sim, last_block = three_cached_blocks(drafts=1, sidecar=True)
    sim.coordinator.paged[1].forget(last_block)
    sequence = sim.add(PROMPT, 1)
    sim.device.run(sim.scheduler.schedule().batch)
    assert sequence.cache.group_hits == {"attention": 12, "draft": 8, "recurrent": 12}
    assert sequence.cached_tokens == 8


@pytest.mark.parametrize("behind", ["attention", "recurrent"])
def test_a_start_that_one_group_lacks_is_refused(behind, monkeypatch):
    sim, last_block = three_cached_blocks()
    getattr(sim.coordinator, behind).forget(last_block)
    monkeypatch.setattr(Coordinator, "find_longest_cache_hit", lambda *_: 3 * BLOCK)
    sim.add(PROMPT)
    with pytest.raises(InvariantError, match="resuming at 12 with"):
        sim.scheduler.schedule()


@pytest.mark.parametrize(
    ("position", "pages", "state"),
    [
        (6, PageGrant(6, (0, 1), None), StateGrant(6, 3)),
        (8, PageGrant(8, (0, 1), None), StateGrant(8, 3)),
        (4, PageGrant(4, (0, 1), None), StateGrant(4, NULL_SLOT)),
        (0, PageGrant(0, (0,), None), StateGrant(0, 3)),
    ],
)
def test_resume_rejects_data_that_does_not_fit_its_position(position, pages, state):
    with pytest.raises(InvariantError):
        Resume(position, (pages,), state, BLOCK)


def test_a_prefix_is_invisible_until_its_step_has_finished():
    sim = Simulation()
    sim.add(PROMPT, 1)
    step = sim.scheduler.schedule()

    def hit():
        return sim.coordinator.lookup(Namespace("0"), PROMPT, Limit(len(PROMPT) - 1)).report.group_hits

    assert hit() == {"attention": 0, "recurrent": 0}
    sim.scheduler.complete(step, sim.device.run(step.batch))
    assert hit() == {"attention": 12, "recurrent": 12}


def test_check_invariants_finds_a_leak():
    sim, _ = three_cached_blocks()
    sim.coordinator.recurrent.pool.take()
    with pytest.raises(InvariantError):
        sim.coordinator.check_invariants()


def test_cache_and_scheduler_import_no_jax():
    code = "import sys, tests.simulation; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
