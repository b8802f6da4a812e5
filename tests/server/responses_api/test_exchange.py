"""`/v1/responses` on a real server: its fields, its replies and its stored responses."""

import json

import openai
import pytest

from tests.engines import on_worker_of
from tests.server.responses_api.talk import (
    ASK,
    LOOK_UP,
    LOOKUP,
    RESPONSES,
    respond,
    result_of,
    said,
    stream,
    text_of,
)
from tests.server.talk import ASK as CHAT_ASK
from tests.server.talk import CHAT, NOTES, answer, assert_error, comparable
from tests.servers import MODEL, serving

pytestmark = on_worker_of("recall")
SCORED = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}


@pytest.fixture
def url():
    with serving("recall+mtp1") as url:
        yield url


def post(url, body, key="unused"):
    return url.http.post(RESPONSES, json=body, headers={"Authorization": f"Bearer {key}"})


def test_wherever_a_reply_is_cut_the_stream_agrees_and_no_cut_call_looks_runnable(url):
    def outcome(response):
        output = [{k: v for k, v in item.items() if k != "call_id"} for item in response["output"]]
        return comparable([output, *(response[name] for name in ("status", "incomplete_details", "usage"))])

    length = respond(url, LOOK_UP)["usage"]["output_tokens"]
    for tokens in range(1, length + 1):
        body = LOOK_UP | {"max_output_tokens": tokens}
        whole = respond(url, body)
        assert outcome(stream(url, body)[-1]["response"]) == outcome(whole)
        assert whole["incomplete_details"] == (None if tokens == length else {"reason": "max_output_tokens"})
        for item in whole["output"]:
            if item["type"] == "function_call" and item["status"] == "completed":
                assert json.loads(item["arguments"]) == {"name": "wolf"}


def test_usage_and_logprobs_are_the_chat_routes(url):
    chat = answer(url, CHAT, CHAT_ASK | {"logprobs": True, "top_logprobs": 2})
    whole, events = respond(url, ASK | SCORED), stream(url, ASK | SCORED)
    usage = whole["usage"]
    assert usage["input_tokens"] == chat["usage"]["prompt_tokens"]
    assert usage["output_tokens"] == chat["usage"]["completion_tokens"]
    assert usage["output_tokens_details"] == chat["usage"]["completion_tokens_details"]
    counted = url.client.responses.input_tokens.count(instructions=ASK["instructions"], input=ASK["input"])
    assert counted.input_tokens == usage["input_tokens"]

    logprobs = whole["output"][1]["content"][0]["logprobs"]
    assert "".join(entry["token"] for entry in logprobs) == "It is heron 907."
    assert comparable(logprobs) == chat["choices"][0]["logprobs"]["content"][-len(logprobs) - 1 : -1]
    assert comparable(events[-1]["response"]["output"][1]["content"][0]["logprobs"]) == logprobs
    streamed = [entry["token"] for event in events for entry in event.get("logprobs", ())]
    assert streamed == [entry["token"] for entry in logprobs]
    stopped = stream(url, ASK | SCORED | {"stop": " 907"})[-1]["response"]["output"][1]["content"][0]
    assert "".join(entry["token"] for entry in stopped["logprobs"]) == stopped["text"] == "It is heron"


def test_a_forced_call_comes_back_as_the_kind_of_tool_that_was_offered(url):
    def call(tools, choice):
        body = LOOK_UP | {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False}
        response = stream(url, body | {"max_output_tokens": 80, "thinking_token_budget": 8})[-1]["response"]
        assert response["tools"] == [tool for tool in tools if tool["type"] != "web_search"]
        item = response["output"][-1]
        assert "call_id" in item, said(response)
        return item["type"], item.get("namespace"), item["name"]

    space = {"type": "namespace", "name": "zoo", "description": "Animals.", "tools": [LOOKUP]}
    tools = [{"type": "web_search"}, {"type": "custom", "name": "note"}, space]
    assert call(tools, {"type": "custom", "name": "note"}) == ("custom_tool_call", None, "note")
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "namespace", "name": "zoo"}]}
    for choice in {"type": "function", "name": "lookup"}, allowed:
        assert call(tools, choice) == ("function_call", "zoo", "lookup")
    assert [kind for kind, _ in said(respond(url, LOOK_UP | {"tool_choice": "none"}))] == [
        "reasoning",
        "message",
    ]


def test_reasoning_is_read_back_from_whatever_a_client_keeps_of_it(url):
    first = respond(url, LOOK_UP | {"include": ["reasoning.encrypted_content"]})
    reasoning, call = first["output"]
    bare = {"type": "reasoning", "summary": []}
    for kept in (
        bare | {"content": reasoning["content"]},
        bare | {"encrypted_content": reasoning["encrypted_content"]},
        bare | {"id": reasoning["id"]},
        {"type": "item_reference", "id": reasoning["id"]},
    ):
        items = [
            {"role": "user", "content": LOOK_UP["input"]},
            kept,
            call,
            result_of(call, "Found wolf 615."),
        ]
        salted = LOOK_UP | {"cache_salt": json.dumps(kept)}
        respond(url, salted)
        usage = respond(url, salted | {"input": items})["usage"]
        assert usage["input_tokens_details"]["cached_tokens"] >= first["usage"]["total_tokens"] - 1


def test_a_stored_response_is_read_continued_and_deleted(url):
    responses = url.client.responses
    first = respond(url, ASK)
    assert url.http.get(f"{RESPONSES}/{first['id']}").json() == first
    more = {"model": MODEL, "input": "What is the code for yak?", "temperature": 0}
    second = responses.create(**more, instructions=NOTES["content"], previous_response_id=first["id"])
    assert (second.output_text, second.previous_response_id) == ("It is yak 236.", first["id"])
    # Instructions are not carried over.
    uninstructed = responses.create(**more, previous_response_id=first["id"], max_output_tokens=1)
    assert first["usage"]["input_tokens"] < second.usage.input_tokens > uninstructed.usage.input_tokens

    responses.delete(first["id"])
    assert responses.create(**more, previous_response_id=second.id, max_output_tokens=1).usage
    unstored = respond(url, ASK | {"store": False})
    for gone in first, unstored:
        with pytest.raises(openai.NotFoundError, match="was not found"):
            responses.retrieve(gone["id"])
        with pytest.raises(openai.BadRequestError) as refused:
            responses.create(**more, previous_response_id=gone["id"])
        assert refused.value.code == "previous_response_not_found"
        assert_error(post(url, {"input": [{"id": gone["output"][1]["id"]}]}), 404, "was not found")


def test_a_key_reaches_nothing_of_anothers():
    with serving("recall+mtp1", api_key=["alice", "bob"]) as url:
        first, bob = respond(url, ASK, "alice"), {"Authorization": "Bearer bob"}
        path, reference = f"{RESPONSES}/{first['id']}", {"input": [{"id": first["output"][1]["id"]}]}
        assert_error(url.http.get(path), 401)
        assert_error(url.http.get(path, headers=bob), 404)
        assert_error(url.http.delete(path, headers=bob), 404)
        assert_error(post(url, ASK | {"previous_response_id": first["id"]}, "bob"), 400, "was not found")
        assert_error(post(url, reference, "bob"), 404)
        assert respond(url, ASK, "bob")["usage"]["input_tokens_details"]["cached_tokens"] == 0
        assert respond(url, reference | {"max_output_tokens": 1}, "alice")


def test_stored_items_count_towards_the_limits_as_if_they_were_sent():
    with serving("recall+mtp1", max_body_bytes=200_000, max_schema_bytes=500) as url:
        padded = {"role": "user", "content": "otter", "padding": "x" * 70_000}
        body = {"input": [padded], "max_output_tokens": 1}
        second = respond(url, body | {"previous_response_id": respond(url, body)["id"]})
        assert_error(post(url, body | {"previous_response_id": second["id"]}), 413, "--max-body-bytes")
        assert respond(url, body | {"input": "otter", "previous_response_id": second["id"]})
        references = [{"id": second["output"][0]["id"]}] * 2000
        assert_error(post(url, {"input": references}), 413, "--max-body-bytes")
        url.wait_for(upload_bytes=0)

        schema = {"format": {"type": "json_schema", "name": "n", "schema": {"description": "x" * 500}}}
        large = [LOOKUP | {"description": "x" * 500}]
        for fields in {"text": schema}, {"tools": large}, {"metadata": {"note": "x" * 500}}:
            assert_error(post(url, ASK | fields), 400, "--max-schema-bytes")
        for item in (
            {"type": "configuration_update", "text": schema},
            {"type": "additional_tools", "tools": large},
        ):
            assert_error(post(url, {"input": [item]}), 400, "--max-schema-bytes")


def test_a_server_that_stores_nothing_says_so():
    with serving("recall+mtp1", max_stored_response_bytes=0) as url:
        response = respond(url, ASK | {"max_output_tokens": 1})
        assert response["store"] is False
        assert_error(url.http.get(f"{RESPONSES}/{response['id']}"), 404, "--max-stored-response-bytes")


def test_what_cannot_be_honoured_is_refused_by_name(url):
    neutral = {"background": False, "truncation": "disabled", "context_management": [], "n": 1, "user": "u"}
    assert (
        text_of(respond(url, ASK | neutral | {"text": {"verbosity": "low"}})["output"][1])
        == "It is heron 907."
    )
    image = {"role": "user", "content": [{"type": "input_image", "file_id": "file-1"}]}
    for fields, word in (
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt"),
        ({"truncation": "auto"}, "truncation"),
        ({"context_management": [{"type": "compaction"}]}, "context_management"),
        ({"n": 2}, "n is not"),
        ({"max_tokens": 5}, "max_output_tokens"),
        ({"response_format": {"type": "json_object"}}, "text.format"),
        ({"enable_thinking": False}, "reasoning.effort"),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"tools": [LOOKUP | {"strict": "true"}]}, "strict"),
        ({"temprature": 0}, "temperature"),
        ({"priority": 1}, "priority"),
        ({"reasoning": {"effort": "some"}}, "reasoning.effort"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format"),
        ({"tool_choice": {"type": "web_search"}}, "web_search"),
        ({"tool_choice": {"type": "function", "name": "absent"}}, "absent"),
        ({"tool_choice": 1}, "tool_choice"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "needs a name"),
        ({"tools": [LOOKUP, LOOKUP]}, "Two tools"),
        ({"tools": ["lookup"]}, "Each tool"),
        ({"input": None, "instructions": None}, "input is required"),
        ({"input": ["text"]}, "input must be"),
        ({"input": [{}]}, "needs a type"),
        ({"input": [{"role": "robot", "content": "otter"}]}, "role"),
        ({"input": [image]}, "file_id"),
        ({"input": [{"type": "compaction_trigger"}]}, "compaction_trigger"),
        ({"input": [{"type": "other"}] * 40_000}, "items"),
    ):
        assert_error(post(url, ASK | fields | {"stream": True}), 400, word)
