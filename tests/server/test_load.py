"""A small run of `scripts.load_server`, and proof that each of its checks can fail."""

import asyncio
import copy
import functools
import itertools
import random
import re

import aiohttp

from hybridserve.server import app
from hybridserve.server.errors import ApiError
from hybridserve.server.limits import RequestQueue
from scripts.load import clients, trial
from scripts.load.cases import cold_answer, make_cases
from scripts.load.malformed import malformed_requests
from tests.engines import close_all, engine, on_worker_of
from tests.servers import MODEL, serving

pytestmark = on_worker_of("recall")


@functools.cache
def cold_answers():
    llm = engine("recall", enable_prefix_caching=False)
    answers = [(case, cold_answer(llm, case)) for case in make_cases(12, random.Random(0))]
    close_all()
    return answers


def load(url, cold, requests, memory=lambda: 0):
    """The names of the checks that failed, and the faults."""
    crowd = clients.Clients(url, MODEL, cold, random.Random(0))
    checks = asyncio.run(trial.run_trial(crowd, requests, 0, 16, memory))
    return [check.name for check in checks if not check.passed], crowd.tally.faults


def test_answers_equal_cold_among_malformed_and_abandoned_requests():
    cold = cold_answers()
    with serving("recall+mtp1") as url:
        assert load(url, cold, 10 * len(clients.MOMENTS)) == ([], [])


def test_each_malformed_request_is_refused_in_openais_shape():
    async def send_all(url):
        async with aiohttp.ClientSession(url) as session:
            for request in malformed_requests(MODEL).values():
                await clients.be_refused(request, session)

    with serving("recall+mtp1") as url:
        asyncio.run(send_all(url))


def test_a_wrong_answer_fails_the_run():
    cold = copy.deepcopy(cold_answers()[:4])
    chat, later_turn, _, tool_call = (answer.choices[0] for _, answer in cold)
    chat.content += "!"
    later_turn.logprobs[-1] += 0.01
    tool_call.calls[0][1] = "{}"
    with serving("recall+mtp1") as url:
        failed, faults = load(url, cold, 10)
    assert failed == ["Answers"]
    assert sorted(re.match(r"good, ([\w ]+)", fault)[1] for fault in faults) == sorted(
        ["chat", "later turn", "tool call"] * 2
    )


def test_a_5xx_a_stuck_gauge_and_growing_memory_each_fail_the_run(monkeypatch):
    cold, respond = cold_answers()[:1], app._error_response
    monkeypatch.setattr(trial, "IDLE_SECONDS", 0)
    monkeypatch.setattr(app, "_error_response", lambda scope, _: respond(scope, ApiError(500, "It broke.")))
    monkeypatch.setattr(
        RequestQueue, "require_room", lambda queue, _: setattr(queue, "length", queue.length + 1)
    )
    with serving("recall+mtp1") as url:
        failed, _ = load(url, cold, 10, memory=itertools.count(0, 4 << 20).__next__)
    assert failed == ["Statuses", "Malformed", "Gauges", "Memory"]
