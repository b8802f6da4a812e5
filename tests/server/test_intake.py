"""Uploads and slow preparation are bounded, end with their clients, and hold up no plain request."""

import asyncio
import contextlib
import http.client
import json
import socket
import sys
import threading
import tracemalloc

import pytest

from hybridserve import SamplingParams
from hybridserve.errors import ContextLengthError
from hybridserve.server import lifecycle
from hybridserve.text.chat import Chat
from hybridserve.text.grammars.vocabulary import Vocabulary
from hybridserve.text.input_processor import InputProcessor
from tests.engines import on_worker_of, used_engine
from tests.server.talk import ASK, CHAT, COMPLETIONS, LOOK_UP, PROMPT, answer, assert_error
from tests.server.test_lifecycle import outcome, sent
from tests.servers import braked, serving, wait_until

pytestmark = on_worker_of("recall")
SHORT = PROMPT | {"max_tokens": 1}
HUGE = "Notes: otter 482. " * 440_000
MAX_BODY = 200_000


class Gate:
    """Counts the calls of a method, and holds those that `applies` picks until it is opened."""

    def __init__(self, monkeypatch, owner, name, applies=lambda *_: True):
        self.calls, self.open, method = [], threading.Event(), getattr(owner, name)

        def held(*arguments, **options):
            if applies(*arguments):
                self.calls.append(arguments)
                assert self.open.wait(120)
            return method(*arguments, **options)

        monkeypatch.setattr(owner, name, held)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.open.set()


def test_a_grammar_is_compiled_once_for_all_prompts_and_requests(monkeypatch):
    body = SHORT | {"prompt": ["a", "b", "c"], "structured_outputs": {"regex": "[0-9]+"}}
    with serving("recall") as url, Gate(monkeypatch, Vocabulary, "compile") as gate:
        together = [sent(url, COMPLETIONS, body) for _ in range(4)]
        url.wait_for(num_requests_in_flight=12)
        gate.open.set()
        assert {outcome(each)[0] for each in together} == {200}
        assert all(choice["text"].isdigit() for choice in answer(url, COMPLETIONS, body)["choices"])
    assert len(gate.calls) == 1


STRICT_TOOL = LOOK_UP["tools"][0] | {"function": LOOK_UP["tools"][0]["function"] | {"strict": True}}
SLOW = {
    "format": (InputProcessor, "_with_constraints", CHAT, ASK | {"response_format": {"type": "json_object"}}),
    "forced call": (InputProcessor, "_with_constraints", CHAT, LOOK_UP | {"tool_choice": "required"}),
    "strict tool": (InputProcessor, "_with_constraints", CHAT, ASK | {"tools": [STRICT_TOOL]}),
    "budget": (InputProcessor, "_with_constraints", CHAT, ASK | {"thinking_token_budget": 1}),
    "many prompts": (InputProcessor, "_with_constraints", COMPLETIONS, {"prompt": ["a"] * 70}),
    "long chat": (InputProcessor, "chat", CHAT, {"messages": ASK["messages"][1:] * 400}),
}


@pytest.mark.parametrize("kind", SLOW)
def test_slow_preparation_holds_up_no_plain_request(monkeypatch, kind):
    owner, name, route, body = SLOW[kind]
    usual = sys.getswitchinterval()

    def is_slow(_, request, *rest):
        return getattr(request, "prompt", None) != SHORT["prompt"]

    with serving("recall") as url:
        with Gate(monkeypatch, owner, name, is_slow) as gate:
            slow = [sent(url, route, body | {"max_tokens": 1}) for _ in range(8)]
            wait_until(lambda: len(gate.calls) >= 2)
            url.wait_for(num_requests_in_flight=8 * len(body.get("prompt", "a")))
            assert url.http.post(COMPLETIONS, json=SHORT, timeout=60).status_code == 200
            assert sys.getswitchinterval() < usual
        assert {outcome(each)[0] for each in slow} == {400 if kind == "long chat" else 200}
    assert sys.getswitchinterval() == pytest.approx(usual, abs=2e-6)


@pytest.mark.parametrize(
    ("owner", "name", "route", "body"),
    [
        (InputProcessor, "encode", COMPLETIONS, {"prompt": ["a"] * 500}),
        (Chat, "_render", CHAT, ASK | {"response_format": {"type": "json_object"}}),
    ],
    ids=["prompts", "renderings"],
)
def test_preparation_stops_when_its_client_leaves(monkeypatch, owner, name, route, body):
    usual = sys.getswitchinterval()
    with serving("recall") as url:
        with Gate(monkeypatch, owner, name) as gate:
            connection = sent(url, route, body)
            wait_until(lambda: gate.calls)
            connection.close()
            url.wait_for(num_requests_in_flight=0)
        wait_until(lambda: sys.getswitchinterval() > usual / 2)  # its thread has ended
        assert len(gate.calls) == 1 and url.metrics()["prompt_tokens_total"] == 0


@pytest.fixture
def only_short_texts(monkeypatch):
    """Fails if a huge text reaches the tokenizer whole."""

    def short(method):
        def checked(self, text, **options):
            assert len(text) < 100_000
            return method(self, text, **options)

        return checked

    class Backend:
        def __init__(self, backend):
            self._backend = backend

        def __getattr__(self, name):
            return getattr(self._backend, name)

        def encode_batch_fast(self, texts, **options):
            assert len(texts[0]) < 100_000
            return self._backend.encode_batch_fast(texts, **options)

    monkeypatch.setattr(Chat, "_encode", short(Chat._encode))
    monkeypatch.setattr(
        InputProcessor, "require_backend", lambda self: Backend(self.tokenizer.backend_tokenizer)
    )


def test_8_mb_of_text_gets_the_context_error_on_every_route(only_short_texts):
    chat = {"messages": [{"role": "user", "content": HUGE}]}
    typed_tokens = {"messages": [{"role": "user", "content": "<|im_end|>" * 60_000}]}
    with serving("recall") as url:
        for route, body in [
            (COMPLETIONS, {"prompt": HUGE}),
            (COMPLETIONS, {"prompt": ["a", HUGE], "add_special_tokens": False, "stream": True}),
            (CHAT, chat),
            (CHAT, typed_tokens),
            (CHAT, ASK | {"messages": [*ASK["messages"], {"role": "tool", "content": HUGE}]}),
            ("/tokenize", {"prompt": HUGE}),
            ("/tokenize", chat),
        ]:
            response = url.http.post(route, json=body)
            assert_error(response, 400, "no room for a reply in a context of 1,024")
            assert response.json()["error"]["code"] == "context_length_exceeded"
        assert answer(url, "/tokenize", {"prompt": "1" * 65_536})["count"] == 65_536
        with pytest.raises(ContextLengthError):
            asyncio.run(anext(url.llm.chat(chat["messages"])))


def test_8_mb_of_text_gets_the_context_error_in_python(only_short_texts):
    llm = used_engine("recall")
    with pytest.raises(ContextLengthError, match="index 1"):
        llm.generate(["a", HUGE], SamplingParams())
    with pytest.raises(ContextLengthError):
        llm.chat([{"role": "user", "content": HUGE}])


def padded(size, body=SHORT):
    return json.dumps(body).encode().ljust(size)


def uploading(url, size=MAX_BODY, *, chunked=False, body=SHORT):
    """A connection that has sent all of its body but the last byte."""
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=120)
    connection.putrequest("POST", COMPLETIONS)
    connection.putheader(*(("Transfer-Encoding", "chunked") if chunked else ("Content-Length", size)))
    connection.endheaders((b"%x\r\n" % size) * chunked + padded(size - 1, body))
    return connection


@pytest.mark.parametrize("chunked", [False, True])
def test_unfinished_uploads_take_bounded_room_and_leave_some_for_smaller_requests(chunked):
    with serving("recall", max_body_bytes=MAX_BODY) as url, contextlib.ExitStack() as stack:
        stalled = [
            stack.enter_context(contextlib.closing(uploading(url, chunked=chunked))) for _ in range(60)
        ]
        url.wait_for(upload_bytes=13 * MAX_BODY)
        for size in 100, MAX_BODY // 2:
            assert url.http.post(COMPLETIONS, content=padded(size)).status_code == 200
        assert url.metrics()["upload_bytes"] == 13 * MAX_BODY
        for connection in stalled[:30]:
            connection.close()
        for connection in stalled[30:]:  # those that waited for room have lost nothing
            connection.send(b" \r\n0\r\n\r\n" if chunked else b" ")
        assert {outcome(connection)[0] for connection in stalled[30:]} == {200}
        url.wait_for(upload_bytes=0)


def test_an_upload_that_never_finishes_is_timed_out():
    with serving("recall", max_body_bytes=MAX_BODY, upload_timeout=0.2) as url:
        for connection in [uploading(url, 100), uploading(url), uploading(url, chunked=True)]:
            response = connection.getresponse()
            assert (response.status, response.will_close) == (408, True)
            assert "--upload-timeout" in json.load(response)["error"]["message"]
        url.wait_for(upload_bytes=0)


def test_a_body_holds_its_room_until_it_is_prepared_and_no_longer(monkeypatch):
    with (
        serving("recall", max_body_bytes=MAX_BODY, upload_timeout=2) as url,
        braked(url.llm, steps=0) as brake,
    ):
        with Gate(monkeypatch, InputProcessor, "encode"):
            held = []
            for _ in range(13):
                held.append(uploading(url))
                held[-1].send(b" ")
            url.wait_for(num_requests_in_flight=13, upload_bytes=13 * MAX_BODY)
            refused = url.http.post(COMPLETIONS, content=padded(MAX_BODY))
            assert_error(refused, 429, "no room")
            assert refused.headers["retry-after"]
        url.wait_for(num_requests_waiting=13, upload_bytes=0)
        brake.steps = 1000
        assert {outcome(connection)[0] for connection in held} == {200}


def test_headers_that_never_end_and_the_rest_of_a_refused_body_are_timed_out_but_not_a_reply(monkeypatch):
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: localhost\r\n".encode()
    with serving("recall") as url, braked(url.llm, steps=0) as brake:
        waiting = sent(url, COMPLETIONS, SHORT)
        url.wait_for(num_requests_waiting=1)
        monkeypatch.setattr(lifecycle, "_KEEP_ALIVE_SECONDS", 0)
        address = url.removeprefix("http://").split(":")
        with socket.create_connection(address, 60) as headers, socket.create_connection(address, 60) as body:
            headers.sendall(head)
            body.sendall(head + b"Content-Length: 99999999\r\n\r\n")
            assert headers.recv(1) == b"" and b" 413 " in body.makefile("rb").read()
        brake.steps = 1000
        assert outcome(waiting)[0] == 200


@pytest.mark.parametrize("route", [CHAT, "/v1/messages", "/v1/responses"])
def test_a_request_that_waits_for_the_engine_no_longer_holds_its_messages(route):
    content = [{"type": "text", "text": "otter", "padding": "x" * 4_000_000}]
    messages = [{"role": "user", "content": content}]
    body = {"input": messages} if route == "/v1/responses" else {"messages": messages, "max_tokens": 1}
    with serving("recall") as url, braked(url.llm, 0):
        tracemalloc.start()
        try:
            with contextlib.closing(sent(url, route, body | {"store": False})):
                url.wait_for(num_requests_waiting=1)
                held, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert held < 2_000_000
