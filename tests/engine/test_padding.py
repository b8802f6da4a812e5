"""Prefills end at a bucket's edge when the rest can wait a step."""

from unittest import mock

import pytest

from hybridserve import LLM
from hybridserve.engine.padding import BucketEdges
from hybridserve.engine.scheduler import Scheduler
from scripts import bench_padding
from tests.engines import SMALL, random_tokens
from tests.recorded import MODELS, answer_of, assert_answers, greedy, ids
from tests.simulation import Simulation, cold_reply

SIZES = [64, 128, 256, 512, 1024, 2048, 4096, 8192]


def simulation(sizes=SIZES):
    edges = BucketEdges(lambda: sizes)
    return Simulation(pages=4000, page_size=16, request_slots=8, step_tokens=8192, edges=edges)


def chunks_of(sim, *lengths, **last):
    """The chunks of each step, for prompts that arrive together. `last` has the last one's fields."""
    for seed, length in enumerate(lengths):
        sim.add(random_tokens(length, seed), 1, **last if seed == len(lengths) - 1 else {})
    steps = iter(sim.scheduler.schedule, None)
    return [[len(row.tokens) for row in step.batch.prefills] for step in steps]


@pytest.mark.parametrize(
    ("lengths", "chunks"),
    [
        ([40], [[40]]),
        ([1024], [[1024]]),
        ([1000], [[1000]]),
        ([1030], [[1024], [6]]),
        ([1400], [[1024], [256], [120]]),
        ([8000], [[8000]]),
        ([700, 400], [[700, 324], [76]]),
        ([1100, 20], [[1023, 1], [77, 19]]),
    ],
)
def test_a_step_is_cut_only_where_that_saves_more_than_another_step_costs(lengths, chunks):
    assert chunks_of(simulation(), *lengths) == chunks


def test_an_urgent_prompt_is_cut_last():
    sim = simulation()
    sim.add(random_tokens(8192 + 700, 9), 1)
    sim.scheduler.schedule()
    assert chunks_of(sim, 400, priority=-1) == [[624, 400], [76]]


def test_decodes_count_towards_the_bucket_and_are_never_cut():
    sim = simulation()
    prompts = [random_tokens(length, length) for length in (5, 6, 7, 260)]
    sequences = [sim.add(prompt, 6) for prompt in prompts[:3]]
    sim.step()
    sequences.append(sim.add(prompts[3], 6))
    with mock.patch.object(sim.device, "run", wraps=sim.device.run) as run:
        sim.drain()
    batches = [call.args[0] for call in run.call_args_list[:2]]
    assert [(len(batch.decodes), len(batch.prefills[0].tokens)) for batch in batches] == [(3, 253), (3, 7)]
    assert [sequence.tokens for sequence in sequences] == [p + cold_reply(p, 6) for p in prompts]


def test_nothing_is_cut_while_only_the_largest_bucket_is_ready():
    assert chunks_of(simulation([8192]), 1030) == [[1030]]


@pytest.mark.parametrize(("others", "size"), [(0, 2048), (200, 1024)])
def test_only_a_busy_mixture_of_experts_is_cut_since_another_step_reads_its_experts_again(others, size):
    buckets = bench_padding.plan_for(bench_padding.EXPERTS).sizes.buckets
    edges = BucketEdges(buckets.token_counts, buckets.expert_ratio)
    assert edges.size_for(0, {simulation().add([1] * 1030): 1030}, others) == size


def test_a_prompt_with_an_image_is_not_cut():
    sequence = simulation().add([1] * 1030, images=("an image",))
    assert BucketEdges(lambda: SIZES).size_for(0, {sequence: 1030}, 0) == 2048


@pytest.mark.parametrize(
    ("other", "chunks"), [(100, [1024, 100]), (2000, [1030, 2000]), (2060, [1030, 2048])]
)
def test_a_rank_fills_the_bucket_that_another_needs(other, chunks):
    ranks = [simulation(), simulation()]
    for sim, length in zip(ranks, (1030, other), strict=True):
        sim.add(random_tokens(length, 0))
    steps = Scheduler.schedule_ranks([sim.scheduler for sim in ranks])
    assert [len(step.batch.prefills[0].tokens) for step in steps] == chunks


def test_an_engine_runs_a_cut_prompt_in_full_buckets_with_the_same_answer():
    options = SMALL | {"max_num_seqs": 1, "max_num_batched_tokens": 128, "enable_prefix_caching": False}
    with LLM(MODELS["llama"], **options, kv_cache_memory_bytes=1 << 20) as llm:
        prompt, runner = ids(random_tokens(70, 0)), llm._engine.executor.runner
        with mock.patch.object(runner, "run", wraps=runner.run) as run:
            (cut,) = llm.generate(prompt, greedy(1))
            llm._engine.schedulers[0]._edges = None
            assert_answers(cut, answer_of(llm.generate(prompt, greedy(1))[0]))
    calls = [call.args[0] for call in run.call_args_list]
    assert [call.variant[0] for call in calls if call.program == "forward"] == [64, 16, 128]


@pytest.mark.parametrize("rate", [1, 25, 60])
def test_under_5_percent_of_varied_arrivals_is_padding_and_first_tokens_come_no_later(rate):
    """Its clock is a cost model's, so the figures are the same on every run."""
    load = bench_padding.Load(bench_padding.DENSE, "512 to 1,536", rate)
    uncut, cut = (bench_padding.replay(load, 200, seed=0, cut=cut) for cut in (False, True))
    assert cut.padding < 0.05 < uncut.padding
    assert cut.mean <= uncut.mean and cut.tail <= uncut.tail
