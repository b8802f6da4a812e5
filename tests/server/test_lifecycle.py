"""Queues, disconnects, draining and the engine's death."""

import asyncio
import contextlib
import http.client
import json
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from hybridserve import AsyncLLM
from hybridserve.server import address, lifecycle
from hybridserve.server.options import ServerOptions
from tests.engines import MAX_REQUESTS, engine, on_worker_of
from tests.recorded import greedy
from tests.server.talk import ASK, CHAT, COMPLETIONS, PROMPT, assert_error, events, joined_stream
from tests.servers import MODEL, braked, connected, serving, wait_until

pytestmark = on_worker_of("recall")
LONG = PROMPT | {"max_tokens": 900, "ignore_eos": True}


def sent(url, route, body):
    """A connection whose response has not been read."""
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=120)
    connection.request("POST", route, json.dumps(body))
    return connection


def outcome(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        return response.status, response.read().decode()


def assert_both_fail(plain, streamed, cause):
    status, text = outcome(plain)
    assert status == 503 and cause in json.loads(text)["error"]["message"]
    assert cause in events(outcome(streamed)[1])[-1]["error"]["message"]


def forget_the_dead(llm):
    """Lets the leak check run on an engine whose failure was made up."""
    llm._thread.failure = None
    for request_id in list(llm._engine._requests):
        llm._thread.call(lambda request_id=request_id: llm._engine.abort(request_id)).result()


def test_a_client_that_leaves_frees_its_request_wherever_that_is():
    with serving("recall") as url:
        with braked(url.llm, steps=0) as brake:
            connections = [
                sent(url, COMPLETIONS, LONG | {"stream": i % 2 == 0, "n": 2}) for i in range(MAX_REQUESTS)
            ]
            url.wait_for(num_requests_waiting=2 * MAX_REQUESTS)
            brake.steps = 4
            url.wait_for(num_requests_running=MAX_REQUESTS, num_requests_waiting=MAX_REQUESTS)
            assert url.metrics()["pool_used{attention}"] > 0
            for connection in connections:
                connection.close()
            url.wait_for(num_requests_in_flight=0, **{"request_success_total{abort}": 2 * MAX_REQUESTS})
        url.wait_until_idle()


def test_a_full_queue_refuses_at_once_but_a_large_call_leaves_room_for_small_ones():
    short, capacity = PROMPT | {"max_tokens": 1}, MAX_REQUESTS + 2
    with serving("recall", max_queued_requests=2) as url, braked(url.llm, steps=0) as brake:
        assert_error(
            url.http.post(COMPLETIONS, json=short | {"n": capacity + 1}), 400, "--max-queued-requests"
        )
        held = [sent(url, COMPLETIONS, short | {"n": capacity})]
        url.wait_for(num_requests_waiting=capacity)
        for large in {"n": 4}, {"prompt": ["a", "b"], "n": 2}, {"n": 4, "stream": True}:
            response = url.http.post(COMPLETIONS, json=short | large)
            assert_error(response, 429)
            assert response.headers["retry-after"]
        for plain in range(1, capacity):
            held.append(sent(url, COMPLETIONS, short))
            url.wait_for(num_requests_in_flight=capacity + plain, num_requests_waiting=capacity + plain)
        assert_error(url.http.post(COMPLETIONS, json=short), 429)
        assert url.metrics()["admission_rejections_total{max_num_queued_reqs}"] == 4
        brake.steps = math.inf
        assert {outcome(connection)[0] for connection in held} == {200}


def test_a_lower_priority_value_starts_first_and_needs_the_policy():
    with serving("recall") as url:
        for route, body in (CHAT, ASK), (COMPLETIONS, PROMPT):
            refused = url.http.post(route, json=body | {"priority": -1})
            assert_error(refused, 400, "--scheduling-policy")
            assert refused.json()["error"]["param"] == "priority"
    with serving("recall", scheduling_policy="priority") as url, braked(url.llm, steps=0) as brake:
        assert_error(url.http.post(CHAT, json=ASK | {"priority": "high"}), 400, "priority")
        usual = [sent(url, COMPLETIONS, LONG) for _ in range(MAX_REQUESTS)]
        url.wait_for(num_requests_waiting=MAX_REQUESTS)
        urgent = sent(url, COMPLETIONS, PROMPT | {"max_tokens": 1, "priority": -1})
        url.wait_for(num_requests_waiting=MAX_REQUESTS + 1)
        brake.steps = 4
        assert outcome(urgent)[0] == 200
        for connection in usual:
            connection.close()


def test_large_prompts_being_tokenised_hold_up_nobody_else(monkeypatch):
    release = threading.Event()
    with serving("recall") as url:
        monkeypatch.setattr(url.llm._input_processor, "_prompt_tokens", lambda *_: release.wait() and [5])
        large = [sent(url, COMPLETIONS, {"prompt": "a" * 300_000, "max_tokens": 1}) for _ in range(6)]
        try:
            url.wait_for(num_requests_in_flight=len(large))
            assert joined_stream(url, CHAT, ASK)["choices"][0]["message"]["content"] == "It is heron 907."
            large.pop().close()
            url.wait_for(num_requests_in_flight=len(large))
        finally:
            release.set()
        assert {outcome(connection)[0] for connection in large} == {200}


@pytest.mark.parametrize("error", [ZeroDivisionError("boom"), SystemExit("boom")])
def test_when_the_engine_dies_everyone_is_told(error):
    with serving("recall") as url, braked(url.llm, steps=0) as brake:
        plain, streamed = (sent(url, COMPLETIONS, LONG | {"stream": stream}) for stream in (False, True))
        url.wait_for(num_requests_waiting=2)
        brake.error = error
        assert_both_fail(plain, streamed, "boom")
        assert_error(url.http.get("/health"), 503)
        assert_error(url.http.post(CHAT, json=ASK | {"stream": True}), 503, "boom")
        forget_the_dead(url.llm)


def test_the_server_ends_when_the_engine_dies_with_nobody_waiting():
    llm = engine("recall", front=AsyncLLM)
    options = ServerOptions(served_model_name=[MODEL], access_log=False)
    with address.bind("127.0.0.1", 0) as sock, ThreadPoolExecutor(1) as pool:
        lived = pool.submit(lifecycle.serve, llm, sock, options)
        llm._thread.call(lambda: llm._thread._fail(RuntimeError("boom")))
        assert lived.result(timeout=120) is False


@pytest.mark.parametrize("patience", [0, 300])
def test_stopping_lets_requests_finish_until_the_deadline(patience):
    llm = engine("recall", front=AsyncLLM)
    with contextlib.ExitStack() as server, ThreadPoolExecutor(1) as pool, braked(llm, steps=0) as brake:
        root = server.enter_context(
            lifecycle.running(llm, served_model_name=MODEL, shutdown_timeout=patience)
        )
        with connected(root) as url:
            plain, streamed = (sent(url, CHAT, ASK | {"stream": stream}) for stream in (False, True))
            url.wait_for(num_requests_waiting=2)
        pool.submit(server.pop_all().close)
        wait_until(lambda: refuses_connections(root))
        if patience:
            brake.steps = math.inf
            assert "It is heron 907." in outcome(plain)[1]
            assert events(outcome(streamed)[1])[-1]["choices"][0]["finish_reason"] == "stop"
        else:
            assert_both_fail(plain, streamed, "shutting down")


def refuses_connections(root):
    try:
        sent(root, "/health", {}).close()
    except ConnectionError:
        return True
    return False


def test_async_llm_parses_chats_and_can_abort_one_that_is_still_being_tokenised():
    llm = engine("recall", front=AsyncLLM)

    async def last(stream):
        return [output async for output in stream][-1].outputs[0]

    async def scenario():
        doomed = asyncio.create_task(last(llm.generate("Notes:", greedy(900), "doomed")))
        await asyncio.sleep(0)
        await llm.abort("doomed")
        return await doomed, await last(llm.chat(ASK["messages"], greedy(48, ignore_eos=False)))

    doomed, reply = asyncio.run(scenario())
    assert (doomed.finish_reason, reply.content) == ("abort", "It is heron 907.")
