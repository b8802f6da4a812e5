"""Keep-alives, while a stream waits for its first token or for the engine to take its request."""

import threading

import pytest

from hybridserve.server import streaming
from hybridserve.text.input_processor import InputProcessor
from tests.engines import on_worker_of
from tests.server.anthropic_api import talk as messages_api
from tests.server.responses_api import talk as responses_api
from tests.server.talk import ASK, CHAT, COMPLETIONS, PROMPT, events
from tests.servers import braked, serving

pytestmark = on_worker_of("recall")


@pytest.fixture(autouse=True)
def _short_ticks(monkeypatch):
    monkeypatch.setattr(streaming, "KEEP_ALIVE_SECONDS", 0.02)


@pytest.mark.parametrize(("route", "body"), [(CHAT, ASK), (COMPLETIONS, PROMPT)])
def test_a_stream_is_kept_alive_until_its_first_token(route, body):
    with (
        serving("recall") as url,
        braked(url.llm, 0) as brake,
        url.http.stream("POST", route, json=body | {"stream": True}, timeout=20) as response,
    ):
        lines = response.iter_lines()
        assert [next(lines) for _ in range(6)] == [": keep-alive", ""] * 3
        brake.steps = 1000
        assert events("".join(f"{line}\n" for line in lines))[-1]["choices"][0]["finish_reason"]


@pytest.mark.parametrize(
    ("route", "body", "keep_alive", "last"),
    [
        (messages_api.MESSAGES, messages_api.ASK, "ping", "message_stop"),
        (responses_api.RESPONSES, responses_api.ASK, "response.in_progress", "response.completed"),
    ],
)
def test_an_agents_stream_is_kept_alive_by_events(route, body, keep_alive, last):
    with (
        serving("recall") as url,
        braked(url.llm, 0) as brake,
        url.http.stream("POST", route, json=body | {"stream": True}, timeout=20) as response,
    ):
        names = (line.removeprefix("event: ") for line in response.iter_lines() if line.startswith("event"))
        assert [next(names) for _ in range(5)][1:] == [keep_alive] * 4
        brake.steps = 1000
        assert list(names)[-1] == last


def test_a_stream_starts_while_its_request_is_still_prepared_and_ends_with_the_refusal(monkeypatch):
    def refuse_late(*_, **__):
        alive.wait(20)
        raise ValueError("It is refused.")

    alive = threading.Event()
    monkeypatch.setattr(InputProcessor, "from_chat", refuse_late)
    with serving("recall") as url, url.http.stream("POST", CHAT, json=ASK | {"stream": True}) as response:
        lines = response.iter_lines()
        assert (response.status_code, next(lines), next(lines)) == (200, ": keep-alive", "")
        alive.set()
        (last,) = events("".join(f"{line}\n" for line in lines))
        assert last["error"]["message"] == "It is refused."
