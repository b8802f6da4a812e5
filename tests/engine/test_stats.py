"""A rank's stats agree with what its requests' streams show, on a clock that ticks once a step."""

import dataclasses
import itertools
import types
from collections import defaultdict

import pytest

from hybridserve import SamplingParams
from hybridserve.engine import output_processor, stats
from tests.engines import MAX_REQUESTS, STEP_TOKENS, engine, on_worker_of, random_tokens

pytestmark = on_worker_of("recall")
TICK = 0.125


def assert_holds(histogram, values):
    at_most = [sum(value <= bound for value in values) for bound in histogram.bounds]
    assert list(itertools.accumulate(histogram.counts)) == [*at_most, len(values)]
    assert histogram.sum == pytest.approx(sum(values))


@pytest.mark.parametrize("name", ["recall", "recall+mtp1"])
def test_times_and_counts_hold_through_queueing_chunks_and_a_preemption(name, monkeypatch):
    clock = types.SimpleNamespace(now=10.0, perf_counter=lambda: clock.now)
    for module in stats, output_processor:
        monkeypatch.setattr(module, "time", clock)
    llm = engine(name)
    core, scheduler, recorded = llm._engine, llm._engine.schedulers[0], llm._engine.schedulers[0].recorded
    prompts, replies = [5, 9, 2 * STEP_TOKENS, 7, 30, 4], [30, 25, 20, 22, 1, 9]
    assert len(prompts) > MAX_REQUESTS
    for index, (prompt, reply) in enumerate(zip(prompts, replies, strict=True)):
        params = SamplingParams(temperature=0, max_tokens=reply, ignore_eos=True)
        tokens = {"prompt_token_ids": random_tokens(prompt, index)}
        request = llm._input_processor.from_prompt(str(index), tokens, params)
        core.add(dataclasses.replace(request, streams=True, arrived_at=9.0))

    starts, arrivals, lengths = {}, defaultdict(list), {}
    while core.has_work:
        clock.now += TICK
        if clock.now == 11:
            scheduler.force_preemption()
        for output in core.step():
            arrivals[output.request_id].append(clock.now)
            lengths[output.request_id] = len(output.outputs[0].token_ids)
        for sequence in scheduler.running:
            starts.setdefault(sequence.request_id, clock.now)
        assert llm.stats().generation_tokens == sum(lengths.values())

    gaps = [after - before for times in arrivals.values() for before, after in itertools.pairwise(times)]
    assert llm.stats().preemptions == 1 and max(gaps) > TICK
    assert_holds(recorded.inter_token_latency, gaps)
    assert_holds(recorded.time_to_first_token, [times[0] - 9 for times in arrivals.values()])
    assert_holds(recorded.e2e_latency, [times[-1] - 9 for times in arrivals.values()])
    assert_holds(recorded.queue_time, [start - 10 for start in starts.values()])
    assert_holds(recorded.prefill_time, [times[0] - starts[each] for each, times in arrivals.items()])
    assert_holds(recorded.inference_time, [times[-1] - starts[each] for each, times in arrivals.items()])
    decoding = {each: times[-1] - times[0] for each, times in arrivals.items()}
    assert_holds(recorded.decode_time, decoding.values())
    means = [seconds / (lengths[each] - 1) if seconds else 0 for each, seconds in decoding.items()]
    assert_holds(recorded.time_per_output_token, means)
    assert_holds(recorded.preemptions, [1, 0, 0, 0, 0, 0])
    assert_holds(recorded.prompt_length, prompts)
    assert_holds(recorded.reply_length, replies)


def test_aborted_samples_are_counted_but_not_timed():
    llm = engine("recall")
    core, recorded = llm._engine, llm._engine.schedulers[0].recorded
    core.add(llm._input_processor.from_prompt("many", "Notes:", SamplingParams(n=2000, ignore_eos=True)))
    for _ in range(4):
        core.step()
    replies = core.abort("many").outputs
    assert recorded.endings == {"stop": 0, "length": 0, "abort": 2000, "error": 0}
    assert llm.stats().generation_tokens == sum(len(reply.token_ids) for reply in replies) > 0
    assert_holds(recorded.e2e_latency, [])
