"""`/v1/messages` on a real server, mostly through Anthropic's own client."""

import json

import anthropic
import pydantic
import pytest

from hybridserve.server.anthropic_api.exchange import MessagesExchange
from hybridserve.server.anthropic_api.fields import MessagesBody
from hybridserve.server.errors import ApiError
from hybridserve.server.limits import RequestQueue
from hybridserve.server.protocol import Caller
from tests.engines import on_worker_of
from tests.server.anthropic_api.talk import (
    ASK,
    COUNT,
    GREEDY,
    LOOK_UP,
    LOOKUP,
    MESSAGES,
    assert_error,
    checked_events,
    client_of,
    streamed_blocks,
    text,
)
from tests.server.talk import LOOKUP_TOOL, NOTES, answer, question
from tests.servers import MODEL, serving

pytestmark = on_worker_of("recall")
INVALID = "invalid_request_error"


@pytest.fixture
def url():
    with serving("recall") as url, client_of(url) as url.anthropic:
        yield url


def reply(url, request, *, stream=False):
    request = request | {"extra_body": GREEDY | request.get("extra_body", {})}
    if not stream:
        return url.anthropic.messages.create(**request)
    with url.anthropic.messages.stream(**request) as events:
        return events.get_final_message()


def prompt_length(usage):
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def test_the_anthropic_client_completes_tool_loops(url):
    for stream in False, True:
        messages = list(LOOK_UP["messages"])
        first = reply(url, LOOK_UP, stream=stream)
        thinking, use = first.content
        assert (first.stop_reason, first.model, thinking.thinking) == ("tool_use", MODEL, "I need the tool.")
        assert (use.name, use.input) == ("lookup", {"name": "wolf"})
        assert 0 < first.usage.output_tokens_details.thinking_tokens < first.usage.output_tokens

        result = {"type": "tool_result", "tool_use_id": use.id, "content": "Found wolf 615."}
        messages += {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}
        request = LOOK_UP | {"messages": messages}
        last = reply(url, request, stream=stream)
        assert (last.stop_reason, last.content[-1].text) == ("end_turn", "It is wolf 615.")
        del request["max_tokens"]
        assert url.anthropic.messages.count_tokens(**request).input_tokens == prompt_length(last.usage)


def test_the_clients_tool_runner_calls_a_python_function(url):
    """It first asks for a thread, and goes on without one only if it knows the refusal's code."""
    asked = []

    @anthropic.beta_tool
    def lookup(name: str) -> str:
        """Finds a code."""
        asked.append(name)
        return f"Found {name} 615."

    runner = url.anthropic.beta.messages.tool_runner(**LOOK_UP | {"tools": [lookup]}, extra_body=GREEDY)
    assert (runner.until_done().content[-1].text, asked) == ("It is wolf 615.", ["wolf"])


def test_however_a_reply_is_cut_its_stream_adds_up_to_it(url):
    body = LOOK_UP | GREEDY
    length = answer(url, MESSAGES, body)["usage"]["output_tokens"]
    cut_calls = set()
    for max_tokens in range(length + 1):
        whole = answer(url, MESSAGES, body | {"max_tokens": max_tokens})
        events = checked_events(
            url.http.post(MESSAGES, json=body | {"max_tokens": max_tokens, "stream": True}).text
        )
        stop_reason = "tool_use" if max_tokens == length else "max_tokens"
        assert events[-2]["delta"] == {"stop_reason": stop_reason, "stop_sequence": None}
        assert (whole["stop_reason"], whole["usage"]) == (stop_reason, events[-2]["usage"])
        assert whole["usage"]["output_tokens"] == max_tokens
        assert (
            events[0]["message"]["usage"]["cache_read_input_tokens"]
            == whole["usage"]["cache_read_input_tokens"]
        )
        for block, streamed in zip(whole["content"], streamed_blocks(events), strict=True):
            if block["type"] == "tool_use":
                partial = streamed["partial_json"]
                if "name" in block["input"]:
                    assert block["input"] == json.loads(partial) == {"name": "wolf"}
                else:
                    assert block["input"] == {"INVALID_JSON": partial}
                    assert (
                        reply(url, LOOK_UP | {"max_tokens": max_tokens}, stream=True).stop_reason
                        == stop_reason
                    )
                    cut_calls.add(partial)
            else:
                assert block == streamed
    assert "{" in cut_calls and any("wolf" in partial for partial in cut_calls)


def test_a_ping_before_the_first_token_follows_message_start():
    exchange = MessagesExchange(MessagesBody.parse(ASK), Caller(MODEL))
    lines = (exchange.keep_alive() + exchange.keep_alive()).splitlines()
    assert lines[::3] == ["event: message_start", "event: ping", "event: ping"]
    anthropic.types.RawMessageStartEvent.model_validate_json(lines[1].removeprefix("data: "))


def test_a_full_context_gives_the_signals_on_which_claude_code_compacts():
    with serving("recall", max_model_len=64) as url, client_of(url) as url.anthropic:

        def padded(length):
            request = {"model": MODEL, "system": NOTES["content"], "messages": ASK["messages"]}
            request["system"] += " yak" * (
                length - url.anthropic.messages.count_tokens(**request).input_tokens
            )
            return request | {"max_tokens": 1000}

        for length, stream in (64, False), (500, True):
            with pytest.raises(anthropic.BadRequestError) as caught:
                reply(url, padded(length), stream=stream)
            error = {"type": INVALID, "message": f"prompt is too long: {length} tokens > 63 maximum"}
            assert caught.value.body == {"type": "error", "error": error}
        assert reply(url, padded(63)).stop_reason == "model_context_window_exceeded"
        assert reply(url, padded(63) | {"max_tokens": 1}).stop_reason == "max_tokens"
        (card,) = url.anthropic.models.list()
        assert (card.id, card.max_input_tokens) == (MODEL, 63)
        assert url.anthropic.models.retrieve(MODEL) == card


def test_stop_sequences_prefill_and_thinking(url):
    for stream in False, True:
        stopped = reply(url, ASK | {"stop_sequences": ["never", " 907"]}, stream=stream)
        assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", " 907")
        assert stopped.content[-1].text == "It is heron"

    prefill = {
        "role": "assistant",
        "content": [{"type": "thinking", "thinking": "Let me check."}, text("It is")],
    }
    (rest,) = reply(url, ASK | {"messages": [*ASK["messages"], prefill]}).content
    assert rest.text == " heron 907."

    limited = reply(url, ASK | {"thinking": {"type": "enabled", "budget_tokens": 3}})
    assert limited.usage.output_tokens_details.thinking_tokens == 3
    (only,) = reply(url, ASK | {"thinking": {"type": "disabled"}}).content  # this model reasons all the same
    assert only.text == "It is heron 907."


def test_a_budget_is_served_by_a_model_that_does_not_reason():
    with serving("recall", reasoning_parser="none") as url, client_of(url) as url.anthropic:
        (only,) = reply(url, ASK | {"thinking": {"type": "enabled", "budget_tokens": 3}}).content
        assert only.text.endswith("It is heron 907.")


def test_structured_output_and_forced_calls(url):
    class Code(pydantic.BaseModel):
        known: bool

    parsed = url.anthropic.messages.parse(**ASK, output_format=Code, extra_body=GREEDY)
    assert isinstance(parsed.parsed_output, Code)

    # Only the parser and the grammar know this tool, which a message defines.
    tool = {"name": "pick", "input_schema": Code.model_json_schema()}
    addition = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool}}
    choice = {"type": "tool", "name": "pick", "disable_parallel_tool_use": True}
    messages = [{"role": "system", "content": [addition]}, *LOOK_UP["messages"]]
    forced = reply(url, LOOK_UP | {"messages": messages, "tool_choice": choice, "max_tokens": 200})
    (use,) = (block for block in forced.content if block.type == "tool_use")
    assert (forced.stop_reason, use.name, type(use.input["known"])) == ("tool_use", "pick", bool)


def test_bad_requests_are_refused_by_name(url):
    def saying(*blocks, role="user"):
        return {"messages": [question("yak"), {"role": role, "content": list(blocks)}]}

    hosted = [{"type": "web_search_20250305", "name": "web_search"}]
    for fields, words in (
        ({"max_tokens": None}, "max_tokens"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"messages": []}, "messages should have at least 1 item, not 0."),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages.0.role"),
        ({"system": 5}, "system should be a string or a list"),
        (saying("words"), "messages.1.content.0"),
        (saying({"type": "text", "text": 5}), "messages.1.content.0"),
        (saying({"type": "image", "source": {"type": "base64"}}), "needs a source"),
        (saying({"type": "tool_result"}), "tool_use_id"),
        (saying({"type": "tool_use", "name": "f"}, role="assistant"), "needs an id"),
        ({"tools": [{"name": "f"}]}, "tools.0 needs a name and an input_schema"),
        ({"tools": [LOOKUP_TOOL]}, "OpenAI's form"),
        ({"tools": [LOOKUP, LOOKUP]}, "Two tools"),
        ({"tools": hosted, "tool_choice": {"type": "tool", "name": "web_search"}}, "hosted"),
        ({"tools": hosted, "tool_choice": {"type": "any"}}, "tool_choice"),
        ({"thinking": {"type": "on"}}, "thinking.type"),
        ({"output_config": {"format": {"type": "json_schema"}}}, "output_config.format.schema"),
        ({"stop_sequences": [""]}, "stop_sequences.0"),
        ({"stop_sequences": ["a"] * 257}, "at most 256"),
        ({"temperature": -1}, "temperature"),
        ({"temprature": 1}, "did you mean"),
        ({"compaction": {"type": "summarize"}}, "compaction"),
        ({"stop": ["x"]}, "the nearest is stop_sequences"),
        ({"logit_bias": {"5": 1}}, "logit_bias is not supported on /v1/messages"),
    ):
        assert_error(url.http.post(MESSAGES, json=ASK | {"stream": True} | fields), 400, INVALID, words)


def test_token_filters_and_truncation_work_as_in_a_chat(url):
    def said(**fields):
        reply = answer(url, MESSAGES, ASK | GREEDY | fields)
        usage = reply["usage"]
        texts = [block.get("text", "") for block in reply["content"]]
        return "".join(texts), usage["input_tokens"] + usage["cache_read_input_tokens"]

    plain = said(n=1, logprobs=False)
    assert plain[0] == "It is heron 907."
    assert "heron" not in said(bad_words=["heron"])[0]
    assert said(allowed_token_ids=[7, 8])[0] != plain[0]
    assert said(truncate_prompt_tokens=10)[1] == 10 < plain[1]


def test_every_refusal_has_anthropics_shape_and_type(monkeypatch):
    limits = {"api_key": ["alice", "bob"], "max_body_bytes": 4000, "max_schema_bytes": 300}
    with serving("recall", **limits) as url:

        def post(route=MESSAGES, key="alice", **fields):
            return url.http.post(route, json=ASK | fields, headers={"x-api-key": key})

        hits = [post(key=key).json()["usage"]["cache_read_input_tokens"] for key in ("alice", "bob", "bob")]
        assert hits[:2] == [0, 0] and hits[2]
        large = {"type": "object", "description": "a" * 300}
        addition = {"type": "tool_addition", "tool": {"definition": {"name": "f", "input_schema": large}}}
        for route in MESSAGES, COUNT:
            assert_error(post(route, key="eve"), 401, "authentication_error", "x-api-key")
            assert_error(post(route, system="a" * 4000), 413, "request_too_large")
            assert_error(
                post(route, model="claude-opus-4-6"), 404, "not_found_error", "'model'", "ANTHROPIC_MODEL"
            )
            for fields in (
                {"tools": [{"name": "f", "input_schema": large}]},
                {"output_config": {"format": {"type": "json_schema", "schema": large}}},
                {"messages": [{"role": "system", "content": [addition]}]},
            ):
                assert_error(post(route, **fields), 400, INVALID, "--max-schema-bytes")
        assert_error(post(f"{MESSAGES}/batches"), 404, "not_found_error")
        assert_error(url.http.get(MESSAGES, headers={"x-api-key": "bob"}), 405, INVALID, "POST")
        with client_of(url, "bob") as client, pytest.raises(anthropic.NotFoundError) as caught:
            client.models.retrieve("claude-opus-4-6")
        assert_error(caught.value.response, 404, "not_found_error")

        require_room = RequestQueue.require_room
        with monkeypatch.context() as patch:

            def full(queue, replies):
                patch.setattr(queue, "_calls", {1: queue.capacity})
                require_room(queue, replies)

            patch.setattr(RequestQueue, "require_room", full)
            assert_error(refused := post(), 429, "rate_limit_error")
            assert refused.headers["retry-after"]


def test_a_failure_in_a_stream_is_an_error_event():
    exchange = MessagesExchange(MessagesBody.parse(ASK), Caller(MODEL))
    (chunk,) = exchange.closing_chunks(ApiError(503, "The server is shutting down."))
    name, data = chunk.strip().split("\n")
    error = anthropic.types.ErrorResponse.model_validate_json(data.removeprefix("data: ")).error
    assert (name, error.type, error.message) == ("event: error", "api_error", "The server is shutting down.")
