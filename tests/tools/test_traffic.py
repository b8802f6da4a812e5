"""`hybridserve bench --base-url`, on a scripted server and on ours."""

import asyncio
import collections
import itertools
import json
import random
import socket
import subprocess
import sys
import threading

import pytest
from aiohttp import web

from hybridserve.cli import main
from hybridserve.tools.bench.traffic import client
from hybridserve.tools.bench.traffic.figures import TrafficFigures
from hybridserve.tools.bench.traffic.options import TrafficOptions
from hybridserve.tools.bench.traffic.run import NOT_SENT, conversations
from tests.engines import on_worker_of
from tests.servers import serving

ROLE = {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
THOUGHT = {"choices": [{"delta": {"reasoning": "Hm."}}]}
WORD = {"choices": [{"delta": {"content": "héllo"}}]}
END = {"choices": [{"delta": {}, "finish_reason": "length"}]}
USAGE = {"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 4}}


def wire(*events):
    lines = [": a comment", *(f"data: {json.dumps(event, ensure_ascii=False)}" for event in events)]
    return "".join(f"{line}\r\n\r\n" for line in [*lines, "data: [DONE]"]).encode()


def streamed(*events):
    async def answer(request):
        return web.Response(body=wire(*events), content_type="text/event-stream")

    return answer


class Peer:
    """Another engine's server, whose usage has no details. `answers` replaces answers by their number."""

    def __init__(self):
        self.bodies, self.answers, self.key = [], {}, None
        self.answer = streamed(ROLE, THOUGHT, WORD, END, USAGE)
        self.compiling = []

    async def handle(self, request):
        if request.headers.get("Authorization") != (self.key and f"Bearer {self.key}"):
            return web.json_response({"error": {"message": "Wrong key."}}, status=401)
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": "first"}, {"id": "second"}]})
        if request.path == "/metrics" and self.compiling:
            assert not self.bodies
            return web.Response(text=f"hybridserve:compilations_pending {self.compiling.pop()}.0\n")
        if request.path not in ("/v1/chat/completions", "/v1/completions"):
            return web.Response(status=404, text="No such\npage")
        self.bodies.append(await request.json())
        return await self.answers.get(len(self.bodies), self.answer)(request)


@pytest.fixture
def peer():
    async def start():
        runner = web.ServerRunner(web.Server(peer.handle, handler_cancellation=True))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=256).start()
        return runner

    peer, loop = Peer(), asyncio.new_event_loop()
    runner = loop.run_until_complete(start())
    peer.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    (thread := threading.Thread(target=loop.run_forever)).start()
    yield peer
    asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture
def bench(monkeypatch, capsys):
    """Returns the exit code, standard output (parsed, with --json) and standard error."""

    def run(url, flags=""):
        where = ["--base-url", url] if url else []
        monkeypatch.setattr(sys, "argv", ["hybridserve", "bench", *where, "--input-len=8", *flags.split()])
        with pytest.raises(SystemExit) as exit_:
            main()
        out, errors = capsys.readouterr()
        return exit_.value.code, json.loads(out) if out and "--json" in flags else out, errors

    return run


@on_worker_of("recall")
@pytest.mark.parametrize("endpoint", ["chat", "completions"])
def test_our_server_reuses_what_the_traffic_shares(bench, endpoint, caplog):
    flags = f"--endpoint {endpoint} --num-requests 6 --turns 3 --prefix-len 16 --output-len 4 --json"
    with serving("recall") as url:
        runs = [
            bench(url, f"{flags} --max-concurrency 1 --traffic {kind} --seed {seed}")
            for seed, kind in enumerate(["random", "shared-prefix", "agent"])
        ]
    assert [(code, figures["output_tokens"]) for code, figures, _ in runs] == [(0, 24)] * 3
    unrelated, shared, agent = (figures["hit_rate"] for _, figures, _ in runs)
    assert unrelated < 0.2 and shared > 0.3 and agent > 0.5
    assert [message.split(".")[0] for message in caplog.messages if "no effect" in message] == [
        "--prefix-len has no effect on random traffic",
        "--turns has no effect on random traffic",
        "--turns has no effect on shared-prefix traffic",
    ]


def test_counts_come_from_usage_and_are_never_guessed(bench, peer):
    code, figures, _ = bench(peer.url, "--num-requests 5 --json")
    assert (code, figures["model"], figures["completed"]) == (0, "first", 5)
    assert (figures["prompt_tokens"], figures["output_tokens"], figures["hit_rate"]) == (50, 20, None)
    peer.answer = streamed(ROLE, WORD, END)
    _, figures, _ = bench(peer.url, "--num-requests 5 --json")
    assert figures["output_tokens_per_second"] is figures["per_token_seconds"] is None
    assert figures["first_token_seconds"]["median"] > 0
    assert bench(peer.url, "--num-requests 5")[1].count("not reported by the server") == 4


def test_nothing_is_sent_while_the_server_compiles(bench, peer, monkeypatch):
    monkeypatch.setattr("hybridserve.tools.bench.traffic.run._POLL_SECONDS", 0)
    peer.compiling = [0, 1, 10, 18]
    assert bench(peer.url, "--num-requests 1")[0] == 0
    assert peer.bodies and not peer.compiling


def test_tokens_are_timed_from_the_first_text_wherever_the_stream_is_cut(monkeypatch):
    async def read(*pieces):
        async def body():
            for piece in pieces:
                yield piece

        return await client.read_reply(body(), sent=0)

    whole = wire(ROLE, THOUGHT, WORD, END, USAGE)
    for cut in range(len(whole)):
        monkeypatch.setattr(client, "time", type("Clock", (), {"perf_counter": itertools.count(1).__next__}))
        assert asyncio.run(read(whole[:cut], whole[cut:])) == client.Reply(
            "héllo", "Hm.", 2, 4, 10, 4, None, [1]
        )


def test_figures_follow_their_definitions():
    replies = [client.Reply("", "", n, 2 * n, 10, 5, 8 if n % 2 else None, [1, 1, n]) for n in range(1, 201)]
    figures = TrafficFigures.of("m", TrafficOptions(), replies, collections.Counter(), 4, 1)
    assert (figures.first_token_seconds.median, figures.first_token_seconds.p99) == (100.5, 198)
    assert (figures.per_token_seconds.p99, figures.request_seconds.p99) == (198 / 4, 2 * 198)
    assert (figures.between_tokens_seconds.median, figures.between_tokens_seconds.p99) == (1, 194)
    assert (figures.requests_per_second, figures.output_tokens_per_second) == (50, 250)
    assert (figures.hit_rate, figures.client_cpu_share) == (0.4, 0.25)


def test_prompts_are_fresh_unless_seeded_and_the_warm_up_shares_none(bench, peer):
    flags = "--traffic shared-prefix --num-requests 2 --max-concurrency 1 --json"
    seed = bench(peer.url, flags)[1]["settings"]["seed"]
    bench(peer.url, flags)
    bench(peer.url, f"{flags} --seed {seed}")
    assert peer.bodies[:3] == peer.bodies[6:]
    systems, questions = zip(*([m["content"] for m in b["messages"]] for b in peer.bodies[:6]), strict=True)
    assert (len(set(systems)), len(set(questions))) == (4, 6)
    assert systems[1] == systems[2]


def test_an_agent_sends_back_what_the_server_said(bench, peer):
    peer.key = "secret"
    flags = "second --api-key secret --traffic agent --turns 2 --num-requests 3 --max-concurrency 1"
    code, figures, _ = bench(f"{peer.url}/v1/", f"{flags} --warm-ups 0 --no-ignore-eos --json")
    first, second, other = (body["messages"] for body in peer.bodies)
    assert second[:3] == [*first, {"role": "assistant", "content": "héllo", "reasoning_content": "Hm."}]
    assert other[0] == first[0] and other[1:] != first[1:]
    assert (code, peer.bodies[0]["model"]) == (0, "second")
    assert "ignore_eos" not in peer.bodies[0] and "secret" not in json.dumps(figures)


@pytest.mark.parametrize(("pace", "at_once"), [("--max-concurrency 3", 3), ("--request-rate 1e6", 120)])
def test_as_many_requests_are_in_flight_as_was_asked(bench, peer, pace, at_once):
    all_here, answer, sent_by_then = asyncio.Barrier(at_once), peer.answer, set()

    async def answer_together(request):
        await all_here.wait()
        sent_by_then.add(len(peer.bodies))
        return await answer(request)

    peer.answer = answer_together
    assert bench(peer.url, f"{pace} --num-requests 120 --warm-ups 0 --timeout 30")[0] == 0
    assert min(sent_by_then) == at_once


@pytest.mark.parametrize("traffic", ["random", "agent"])
def test_the_rate_counts_every_turn(traffic):
    options = TrafficOptions(traffic=traffic, request_rate=50, input_len=1)
    assert conversations(options, 4000, random.Random(0))[-1].start == pytest.approx(80, rel=0.1)


async def refuses(request):
    return web.json_response({"error": {"message": "The queue is full."}}, status=429)


async def hangs_up(request):
    await (response := web.StreamResponse()).prepare(request)
    await response.write(wire(WORD))
    request.transport.close()
    return response


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (refuses, "HTTP 429: The queue is full"),
        (hangs_up, "the connection broke (ClientPayloadError)"),
        (streamed(WORD), "the response ended without a streamed finish_reason"),
        (streamed(WORD, {"error": {"message": "It died."}}, END), "the stream reported an error: It died"),
        (streamed(WORD, [1], END), "an event of the stream is not in OpenAI's form"),
        (
            streamed({"choices": [{"finish_reason": "abort"}]}),
            "the reply ended with the finish_reason 'abort'",
        ),
    ],
)
def test_every_request_is_counted_and_a_failure_fails_the_run(bench, peer, answer, cause):
    peer.answers[3] = answer
    code, figures, _ = bench(peer.url, "--traffic agent --num-requests 8 --max-concurrency 1 --json")
    assert (code, figures["completed"], figures["failed"]) == (1, 5, 3)
    assert figures["failures"] == {cause: 1, NOT_SENT: 2}


def test_a_server_that_never_answers_times_out(bench, peer):
    peer.answer = lambda request: asyncio.Event().wait()
    code, out, _ = bench(peer.url, "name --num-requests 2 --warm-ups 0 --timeout 0.05")
    assert code == 1 and "2 x the answer took over 0.05 s" in out


def test_what_stops_a_run_is_one_sentence(bench, peer):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        nobody = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        for url, flags, sentence in [
            (nobody, "", f"Cannot list the models at {nobody}/v1: nothing is listening there."),
            (nobody, "name", f"A warm-up request to {nobody}/v1 failed: nothing is listening there."),
            (peer.url, "--api-key wrong", "HTTP 401: Wrong key."),
            (f"{peer.url}/v2", "", "HTTP 404: No such page."),
            (peer.url.removeprefix("http://"), "", "base_url must look like http://HOST:PORT"),
            (peer.url, "--dtype auto", "--dtype is for an engine of our own"),
            (peer.url, "--request-rate 0", "request_rate must be a number that is above 0"),
            (None, "--traffic agent", "--traffic is for loading a server, and needs --base-url."),
        ]:
            code, out, errors = bench(url, flags)
            assert (code, out, errors.count("\n")) == (2, "", 1) and sentence in errors


def test_loading_a_server_needs_no_jax_and_no_tokenizer(peer):
    without = "import sys; sys.modules.update(jax=None, transformers=None, tokenizers=None)"
    command = [sys.executable, "-c", f"{without}; from hybridserve.cli import main; main()"]
    subprocess.run([*command, "bench", "--base-url", peer.url, "--num-requests", "1"], check=True)
