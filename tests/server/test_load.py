"""A small run of `scripts.load_server`, and proof that each of its checks can fail."""

import asyncio
import copy
import functools
import itertools
import random
import re

import aiohttp
import pytest

from hybridserve.server import app
from hybridserve.server.errors import ApiError
from hybridserve.server.limits import RequestQueue
from scripts.load import clients, trial
from scripts.load.cases import cold_answers, make_cases
from scripts.load.fuzzing import SEEDS, fuzzed
from scripts.load.malformed import malformed_requests
from scripts.load.protocols import PROTOCOLS
from tests.engines import close_all, engine, on_worker_of
from tests.servers import MODEL, serving

pytestmark = on_worker_of("recall")


@functools.cache
def cold_cases():
    llm, rng = engine("recall", enable_prefix_caching=False), random.Random(0)
    answers = cold_answers(llm, make_cases(17, rng), rng)
    close_all()
    return answers


def load(url, cold, requests, memory=lambda: 0):
    """The names of the checks that failed, and the faults."""
    crowd = clients.Clients(url, MODEL, cold, random.Random(0))
    checks = asyncio.run(trial.run_trial(crowd, requests, 0, 16, memory))
    return [check.name for check in checks if not check.passed], crowd.tally.faults


def sent_in_turn(url, jobs):
    async def send_all():
        async with aiohttp.ClientSession(url) as session:
            return [await job(session) for job in jobs]

    return asyncio.run(send_all())


def test_answers_equal_cold_among_malformed_and_abandoned_requests():
    cold = cold_cases()
    with serving("recall+mtp1", max_stored_response_bytes=100_000) as url:
        assert load(url, cold, 10 * len(clients.MOMENTS)) == ([], [])


def test_every_protocol_gives_each_cold_answer_and_counts_its_prompt():
    jobs = [
        functools.partial(
            clients.be_answered, protocol, protocol.body(case, stream=stream), cold, counts=True
        )
        for (case, cold), protocol, stream in itertools.product(cold_cases(), PROTOCOLS, (False, True))
        if protocol.takes(case)
    ]
    with serving("recall+mtp1") as url:
        assert all(sent_in_turn(url, jobs))


def test_each_malformed_request_is_refused_in_its_protocols_shape():
    jobs = [functools.partial(clients.be_refused, request) for request in malformed_requests(MODEL).values()]
    with serving("recall+mtp1") as url:
        sent_in_turn(url, jobs)


@pytest.mark.parametrize("each", [10, pytest.param(200, marks=pytest.mark.slow)])
def test_each_seed_is_served_and_no_damage_to_it_gets_a_5xx(each):
    def jobs(changes):
        return [
            functools.partial(clients.be_served_or_refused, route, fuzzed(route, seed, rng, changes))
            for route, seed in SEEDS
        ]

    rng = random.Random(0)
    with serving("recall+mtp1") as url:
        assert sent_in_turn(url, jobs(0)) == [200] * len(SEEDS)
        statuses = sent_in_turn(url, [job for count in range(each) for job in jobs(1 + count % 3)])
    assert {200, 400} <= set(statuses)


def test_a_wrong_answer_fails_the_run():
    cold = copy.deepcopy([*cold_cases()[:4], cold_cases()[-1]])
    chat, _, sampled, tool_call, next_turn = (answer.choices[0] for _, answer in cold)
    chat.content += "!"
    sampled.finish_reason = "error"
    tool_call.calls[0][1] = "{}"
    next_turn.reasoning += "!"
    with serving("recall+mtp1") as url:
        failed, faults = load(url, cold, 10)
    assert failed == ["Answers", "Chains", "Store"]
    wrong = {re.match(r"\w+, ([\w ]+)", fault)[1] for fault in faults}
    assert wrong == {"chat", "sampled chat", "tool call", "next turn"}


def test_a_wrong_logprob_is_a_wrong_answer():
    _, later_turn = cold_cases()[1]
    wrong = copy.deepcopy(later_turn)
    wrong.choices[0].logprobs[-1] += 0.01
    assert not wrong.equals(later_turn, logprobs=True)


def test_a_5xx_a_stuck_gauge_and_growing_memory_each_fail_the_run(monkeypatch):
    cold, respond = [cold_cases()[0], cold_cases()[-1]], app._error_response
    monkeypatch.setattr(trial, "IDLE_SECONDS", 0)
    monkeypatch.setattr(app, "_error_response", lambda scope, _: respond(scope, ApiError(500, "It broke.")))
    monkeypatch.setattr(
        RequestQueue, "require_room", lambda queue, _: setattr(queue, "length", queue.length + 1)
    )
    with serving("recall+mtp1", max_stored_response_bytes=30_000) as url:
        failed, _ = load(url, cold, 10, memory=itertools.count(0, 4 << 20).__next__)
    assert set(failed) - {"Fuzzed"} == {"Statuses", "Malformed", "Gauges", "Memory"}


@pytest.mark.parametrize(("compiling", "passes"), [(5, True), (40, False)])
def test_compiling_excuses_growth_only_if_it_ends(compiling, passes):
    counts = [min(max(reading - 15, 0), compiling) for reading in range(41)]
    programs = [trial.MemorySample(count * trial.MEMORY_ALLOWANCE, count) for count in counts]
    assert trial._level(programs).passed == passes
