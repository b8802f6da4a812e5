"""Bad requests, limits and keys."""

import asyncio
import json

import pytest

from hybridserve import SamplingParams
from hybridserve.errors import ContextLengthError
from hybridserve.server.errors import ApiError
from hybridserve.server.limits import read_json
from hybridserve.server.openai_api.bodies import ChatBody, CompletionBody
from hybridserve.server.options import ServerOptions
from hybridserve.server.responses_api.fields import ResponsesBody
from hybridserve.text.input_processor import InputProcessor
from tests.engines import on_worker_of
from tests.server.talk import ASK, CHAT, COMPLETIONS, LOOK_UP, PROMPT, answer, assert_error
from tests.servers import MODEL, serving

pytestmark = on_worker_of("recall")
SHORT = PROMPT | {"max_tokens": 1}

BAD_FIELDS = [
    (CHAT, {}, "messages is required"),
    (CHAT, {"messages": []}, "non-empty"),
    (CHAT, {"messages": [{"role": "owl", "content": ""}]}, "role"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "no image"),
    (CHAT, ASK | {"temperature": "hot"}, "temperature"),
    (CHAT, ASK | {"temperature": 10**400}, "number"),
    (CHAT, ASK | {"temprature": 1}, "did you mean 'temperature'"),
    (CHAT, ASK | {"n": 0}, "n should"),
    (CHAT, ASK | {"max_tokens": 0}, "max_tokens"),
    (CHAT, ASK | {"top_logprobs": 2}, "needs logprobs"),
    (CHAT, ASK | {"logit_bias": {"owl": 1}}, "token ids, not 'owl'"),
    (CHAT, ASK | {"logit_bias": {"99999": 1}}, "vocabulary"),
    (CHAT, ASK | {"stop": ["a"] * 257}, "256"),
    (CHAT, ASK | {str(number): 1 for number in range(200)}, "200 fields"),
    (CHAT, ASK | {"thinking_budget": 2}, "the nearest is thinking_token_budget"),
    (CHAT, ASK | {"tools": [{"type": "function", "name": "lookup"}]}, "Tool 0 must be"),
    (CHAT, ASK | {"top_k": 20.5}, "top_k must be an integer"),
    (CHAT, ASK | {"thinking": {"type": "on"}}, "thinking.type"),
    (CHAT, ASK | {"reasoning": "high"}, "reasoning should"),
    (CHAT, ASK | {"logprob_token_ids": [7]}, "needs logprobs"),
    (CHAT, ASK | {"allowed_token_ids": [99999]}, "vocabulary"),
    (CHAT, ASK | {"truncate_prompt_tokens": 1025}, "context of 1,024"),
    (
        COMPLETIONS,
        PROMPT | {"logprob_token_ids": [7], "logprobs": 1, "echo": True, "max_tokens": 0},
        "not be 0",
    ),
    (CHAT, ASK | {"guided_json": {}}, "the nearest is structured_outputs"),
    (CHAT, ASK | {"chat_template": "x"}, "--chat-template"),
    (CHAT, ASK | {"chat_template_kwargs": {"chat_template": "x"}}, "chat_template"),
    (CHAT, ASK | {"response_format": {"type": "yaml"}}, "response_format"),
    (CHAT, ASK | {"structured_outputs": {"regex": "("}}, "cannot be enforced"),
    (CHAT, ASK | {"tool_choice": "required"}, "tool"),
    (CHAT, LOOK_UP | {"tool_choice": {"type": "function", "function": {"name": "owl"}}}, "owl"),
    (COMPLETIONS, {"prompt": []}, "non-empty"),
    (COMPLETIONS, {"prompt": ["a", ""]}, "index 1"),
    (COMPLETIONS, {"prompt": [1, 10**30]}, "vocabulary"),
    (COMPLETIONS, {"prompt": [5] * 900, "echo": True, "logprobs": 20, "n": 99}, "prompt logprobs"),
    (COMPLETIONS, PROMPT | {"best_of": 2}, "best_of"),
    (COMPLETIONS, PROMPT | {"suffix": "."}, "suffix"),
]


def test_a_bad_field_is_a_400_that_names_it_even_for_a_stream():
    with serving("recall") as url:
        for route, body, cause in BAD_FIELDS:
            for stream in False, True:
                assert_error(url.http.post(route, json=body | {"stream": stream}), 400, cause)
        too_long = url.http.post(COMPLETIONS, json={"prompt": [5] * 1024})
        assert (too_long.status_code, too_long.json()["error"]["code"]) == (400, "context_length_exceeded")
        assert_error(url.http.post("/detokenize", json={"tokens": [-1]}), 400, "vocabulary")
        assert_error(url.http.post("/tokenize", json={}), 400, "prompt or messages")
        assert url.metrics()["prompt_tokens_total"] == 0
        url.wait_until_idle()


def test_an_errors_code_follows_its_type_and_not_its_wording(monkeypatch):
    def refuse(*_):
        raise error

    monkeypatch.setattr(InputProcessor, "_max_length", refuse)
    with serving("recall") as url:
        for error, code in [
            (ContextLengthError("Reworded.", 9, 8), "context_length_exceeded"),
            (ValueError("It leaves no room for a reply."), None),
        ]:
            for route, body in (CHAT, ASK), (COMPLETIONS, PROMPT), (COMPLETIONS, {"prompt": ["a", "b"]}):
                response = url.http.post(route, json=body)
                assert_error(response, 400, str(error))
                assert response.json()["error"]["code"] == code


def test_serving_an_engine_leaves_its_python_callers_refusals_alone():
    with serving("recall", pages=6) as url, pytest.raises(ValueError, match="the cache's pool holds"):
        asyncio.run(anext(url.llm.generate("a", SamplingParams(max_tokens=500))))


@pytest.mark.parametrize(
    ("kind", "name", "value", "neutral"),
    [
        (ChatBody, "prompt_logprob_token_ids", [[7]], None),
        (ChatBody, "watermarking", True, False),
        (ChatBody, "repetition_detection", {"min_count": 3}, None),
        (CompletionBody, "return_prompt_text", True, False),
        (ChatBody, "vllm_xargs", {"a": 1}, {}),
        (ChatBody, "extra_key", "team-a", None),
        (ChatBody, "prompt", "Notes:", None),
        (CompletionBody, "enable_thinking", False, None),
        (CompletionBody, "max_completion_tokens", 100, None),
        (CompletionBody, "top_logprobs", 3, 0),
        (CompletionBody, "tools", LOOK_UP["tools"], []),
        (CompletionBody, "chat_template_kwargs", {"enable_thinking": False}, {}),
    ],
)
def test_a_field_that_would_do_nothing_is_refused_unless_it_asks_for_nothing(kind, name, value, neutral):
    body = (ASK if kind is ChatBody else PROMPT) | {"session_id": "a", "stream_interval": 4}
    with pytest.raises(ApiError, match=f"^{name} is") as refused:
        kind.parse(body | {name: value})
    assert (refused.value.status, refused.value.param) == (400, name)
    assert kind.parse(body | {name: neutral}) == kind.parse(body)


def test_no_value_in_any_field_is_a_server_error():
    values = True, -(2**70), 0.5, "", [[]], {"type": {}}
    with serving("recall") as url:
        for route, kind, body in (CHAT, ChatBody, LOOK_UP), (COMPLETIONS, CompletionBody, PROMPT):
            for field in sorted(kind.model_fields.keys() | kind.passed_on):
                for value in values:
                    response = url.http.post(route, json=body | {"max_tokens": 1} | {field: value})
                    assert response.status_code in (200, 400, 404), (field, value)


def test_a_body_that_is_not_json_is_a_400():
    call = {"id": "a", "function": {"name": "lookup", "arguments": "[" * 100_000}}
    nested_in_text = json.dumps({"messages": [{"role": "assistant", "tool_calls": [call]}]}).encode()
    with serving("recall") as url:
        for content in b"", b"{", b'{"prompt": "\xff"}', b'{"top_p": NaN}':
            assert_error(url.http.post(COMPLETIONS, content=content), 400, "not valid JSON")
        assert_error(url.http.post(COMPLETIONS, content=b"[]"), 400, "object")
        assert_error(url.http.post(CHAT, content=nested_in_text), 400)


def test_routes_methods_and_models_that_do_not_exist_are_errors_of_the_same_shape():
    with serving("recall", served_model_name=["a/b", "c"]) as url:
        assert_error(url.http.get("/v1/embeddings"), 404, "GET /v1/embeddings")
        assert_error(url.http.get(CHAT), 405)
        assert_error(url.http.post(CHAT, json=ASK | {"model": MODEL}), 404, "'a/b', 'c'")
        assert_error(url.http.get("/v1/models/d"), 404)
        assert url.http.get("/v1/models/").json() == url.http.get("/v1/models").json()
        assert_error(url.http.post("/v1/responses/compact", json={}), 404, "does not compact")
        assert [model.id for model in url.client.models.list()] == ["a/b", "c"]
        assert url.client.models.retrieve("a/b").max_model_len == 1024
        assert url.http.get("/server_info").json() == {"served_model_name": "a/b"}
        assert answer(url, COMPLETIONS, SHORT | {"model": "c"})["model"] == "c"


def test_size_and_depth_have_limits():
    def padded(size):
        return json.dumps(SHORT).encode().ljust(size)

    def nested(depth):
        return f'{{"prompt": "a", "max_tokens": 1, "metadata": {"[" * (depth - 1)}{"]" * (depth - 1)}}}'

    with serving("recall", max_body_bytes=4000, max_json_depth=8, max_schema_bytes=300) as url:
        post = url.http.post
        assert post(COMPLETIONS, content=padded(4000)).status_code == 200
        assert_error(post(COMPLETIONS, content=padded(4001)), 413, "--max-body-bytes")
        assert_error(post(COMPLETIONS, content=iter([padded(3000), b" " * 3000])), 413)
        assert_error(post(COMPLETIONS, content=padded(4_000_000)), 413)

        assert post(COMPLETIONS, content=nested(8)).status_code == 200
        for depth in 9, 1500:
            assert_error(post(COMPLETIONS, content=nested(depth)), 400, "--max-json-depth")

        assert post(CHAT, json=LOOK_UP | {"max_tokens": 1}).status_code == 200
        large = {"tools": LOOK_UP["tools"] * 2, "structured_outputs": {"regex": "a" * 300}}
        for name, value in large.items():
            assert_error(post(CHAT, json=ASK | {name: value}), 400, name, "--max-schema-bytes")


def test_a_key_guards_every_route_but_health():
    posts = CHAT, COMPLETIONS, "/tokenize", "/detokenize", "/reset_prefix_cache"
    gets = (
        "/v1/models",
        "/version",
        "/load",
        "/metrics",
        "/tokenizer_info",
        "/server_info",
        "/nowhere",
        "/health/",
    )
    with serving("recall", api_key=["first", "second"]) as url:
        assert url.startswith("http://127.0.0.1:")
        for method, route in ("GET", "/health"), ("GET", "/ping"), ("POST", "/ping"):
            assert url.http.request(method, route).status_code == 200
        for method, route in [("POST", route) for route in posts] + [("GET", route) for route in gets]:
            assert_error(url.http.request(method, route), 401)
        for wrong in b"Bearer firs", b"Bearer firstt", b"Bearer", b"first", b"Basic first", b"Bearer \xe9":
            assert_error(url.http.get("/v1/models", headers={b"Authorization": wrong}), 401)
        for key in "first", "second":
            assert url.client.with_options(api_key=key).models.list().data


def test_half_a_character_in_a_body_becomes_the_replacement_character():
    """The right values are those of JavaScript's `toWellFormed`."""
    for written, text in [
        (r"cut \ud83d", "cut \ufffd"),
        (r"\uDE00\uD83D\uDE00\ud83d\ud83d", "\ufffd\U0001f600\ufffd\ufffd"),
        (r"\\ud83d \\\ud83d \ud7ff", "\\ud83d \\\ufffd \ud7ff"),
    ]:
        assert read_json(f'{{"prompt": "{written}"}}'.encode(), ServerOptions()) == {"prompt": text}


@pytest.mark.parametrize(
    ("kind", "name"),
    [(CompletionBody, "logit_bias"), (ResponsesBody, "logit_bias"), (ResponsesBody, "metadata")],
)
def test_a_large_object_is_refused_before_its_values_are_checked(kind, name):
    with pytest.raises(ApiError, match=rf"^{name} must have at most [\d,]+ entries\.$"):
        kind.parse({name: dict.fromkeys(map(str, range(1025)))})


def test_a_body_of_very_many_values_is_refused_unless_they_are_token_ids():
    many = [0] * 300_000
    result = {"type": "tool_result", "tool_use_id": "a", "content": many}
    body = json.dumps({"messages": [{"role": "user", "content": [result]}]}).encode()
    with pytest.raises(ApiError, match=r"262,144 values.*--max-body-bytes"):
        read_json(body, ServerOptions())
    assert read_json(body, ServerOptions(max_body_bytes=16 << 20))
    for fields in {"prompt": [many]}, {"tokens": many}:
        assert read_json(json.dumps(fields).encode(), ServerOptions()) == fields
