"""`/v1/chat/completions`."""

import json
import shutil

import jsonschema
import pytest

from hybridserve.models.checkpoint.files import DEMO_FOLDER
from tests.engines import close_all, on_worker_of
from tests.server.talk import (
    ASK,
    CHAT,
    LOOK_UP,
    NOTES,
    answer,
    assert_completes_a_tool_loop,
    comparable,
    joined_stream,
)
from tests.servers import MODEL, serving

pytestmark = on_worker_of("recall")
DETAILED = {"logprobs": True, "top_logprobs": 1, "return_token_ids": True}


@pytest.fixture
def url():
    with serving("recall+mtp1") as url:
        yield url


def message(url, body):
    return answer(url, CHAT, body)["choices"][0]["message"]


def prompt_of(url, **fields):
    reply = answer(url, CHAT, ASK | fields | {"max_tokens": 1, "return_token_ids": True})
    return answer(url, "/detokenize", {"tokens": reply["prompt_token_ids"]})["prompt"]


def test_the_openai_client_completes_tool_loops(url):
    for stream in False, True:
        assert_completes_a_tool_loop(url.client, MODEL, stream=stream)


def test_however_a_reply_ends_streaming_and_drafting_change_nothing():
    with serving("recall") as url:
        (whole,) = answer(url, CHAT, LOOK_UP | DETAILED)["choices"]
        assert whole["finish_reason"] == "tool_calls"
        bodies = [LOOK_UP | {"max_tokens": length} for length in range(1, len(whole["token_ids"]) + 1)]
        bodies += [LOOK_UP | {"stop": stop} for stop in ("need", "d t", "</thi", "\n\n", "=look", "wolf")]
        bodies += [ASK | {"stop": stop} for stop in ("It", "is h", "n 9", "07", "07.", "907!")]
        bodies = [body | DETAILED if index % 2 else body for index, body in enumerate(bodies)]
        plain = [comparable(answer(url, CHAT, body)) for body in bodies]
    close_all()
    with serving("recall+mtp1") as url:
        assert [comparable(joined_stream(url, CHAT, body)) for body in bodies] == plain
        assert url.metrics()["spec_decode_num_accepted_tokens_total"] > 0

    choices = [reply["choices"][0] for reply in plain]
    made = {
        (call["function"]["arguments"], choice["finish_reason"])
        for choice in choices
        for call in choice["message"].get("tool_calls", ())
    }
    assert {('{"name": "wolf', "length"), ('{"name": "wolf"}', "tool_calls")} <= made

    thinking = [reply["usage"] for reply in plain[:4]]
    assert [usage["completion_tokens_details"]["reasoning_tokens"] for usage in thinking] == [1, 2, 3, 4]
    for usage in (reply["usage"] for reply in plain):
        assert usage["completion_tokens_details"]["reasoning_tokens"] <= usage["completion_tokens"]
    assert plain[-2]["choices"][0]["message"]["content"] == "It is heron 9"
    assert plain[-2]["choices"][0]["stop_reason"] == "07."


def test_samples_stream_as_they_would_come_whole(url):
    body = ASK | DETAILED | {"n": 3, "temperature": 3, "seed": 5, "max_completion_tokens": 9}
    whole = answer(url, CHAT, body)
    assert comparable(joined_stream(url, CHAT, body)) == comparable(whole)
    assert len({tuple(choice["token_ids"]) for choice in whole["choices"]}) > 1
    assert whole["usage"]["prompt_tokens"] == len(whole["prompt_token_ids"])
    assert whole["usage"]["completion_tokens"] == sum(len(choice["token_ids"]) for choice in whole["choices"])


def test_logprobs_spell_the_reply_and_rank_its_rivals(url):
    completion = url.client.chat.completions.create(model=MODEL, **ASK, logprobs=True, top_logprobs=3)
    (choice,) = completion.choices
    entries = choice.logprobs.content
    spelt = bytes(byte for entry in entries for byte in entry.bytes).decode()
    assert spelt == f"{choice.message.reasoning}\n</think>\n\nIt is heron 907.<|im_end|>"
    for entry in entries:
        best, second, third = entry.top_logprobs
        assert best.token == entry.token and entry.logprob == best.logprob > second.logprob >= third.logprob


def test_usage_is_streamed_only_when_asked_for(url):
    def usages(**options):
        chunks = url.client.chat.completions.create(model=MODEL, **ASK, stream=True, stream_options=options)
        return [chunk.usage for chunk in chunks]

    assert not any(usages())
    assert all(usages(include_usage=True, continuous_usage_stats=True))


def test_a_max_tokens_beyond_the_context_and_the_pool_is_clamped():
    with serving("recall", pages=6) as url:
        reply = answer(url, CHAT, ASK | {"max_tokens": 10**9, "ignore_eos": True})
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["total_tokens"]) == ("length", 5 * 16)


def test_a_budget_ends_the_reasoning(url):
    reply = answer(url, CHAT, ASK | {"thinking_token_budget": 2, "max_tokens": 24})
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == 2
    assert reply["choices"][0]["message"]["content"]


def test_formats_and_tool_choices_reach_the_engine(url):
    schema = {
        "type": "object",
        "properties": {"found": {"enum": ["yes", "no"]}},
        "required": ["found"],
        "additionalProperties": False,
    }
    response_format = {"type": "json_schema", "json_schema": {"name": "result", "schema": schema}}
    formatted = message(url, ASK | {"response_format": response_format, "max_tokens": 99})
    jsonschema.validate(json.loads(formatted["content"]), schema)
    assert formatted["reasoning"]
    assert message(url, ASK | {"structured_outputs": {"choice": ["lynx", "yak"]}})["content"] in (
        "lynx",
        "yak",
    )

    named = {"type": "function", "function": {"name": "lookup"}}
    assert (
        len(message(url, LOOK_UP | {"tool_choice": named, "parallel_tool_calls": False})["tool_calls"]) == 1
    )
    assert "tool_calls" not in message(url, LOOK_UP | {"tool_choice": "none", "max_tokens": 32})


def test_every_spelling_of_a_message_reaches_the_prompt(url):
    def parts(*texts):
        return [{"type": "text", "text": text} for text in texts]

    asked = ASK["messages"][1]
    assert prompt_of(url, messages=[NOTES | {"role": "developer"}, asked]) == prompt_of(url)

    late = [NOTES, {"role": "system", "content": "yak"}, asked, {"role": "system", "content": "owl"}, asked]
    assert all(each["content"] in prompt_of(url, messages=late) for each in late)

    for role in "system", "user", "assistant", "tool":
        plain, listed, double = (
            prompt_of(url, messages=[asked, {"role": role, "content": content}])
            for content in ("owl", parts("owl"), parts("owl", "fox"))
        )
        assert plain == listed and "owl" in double and "fox" in double

    for field in "reasoning", "reasoning_content":
        assert "fox" in prompt_of(url, messages=[asked, {"role": "assistant", "content": "", field: "fox"}])


def test_template_variables_come_from_the_request_and_then_from_the_flag():
    template = "{{ enable_thinking }} {{ reasoning_effort }} {{ animal }}"
    with serving("recall", chat_template=template, default_chat_template_kwargs='{"animal": "owl"}') as url:
        assert prompt_of(url, reasoning_effort="none") == "False none owl"
        assert (
            prompt_of(url, reasoning_effort="low", chat_template_kwargs={"animal": "fox"}) == "True low fox"
        )


def test_harmless_and_null_fields_are_accepted(url):
    harmless = {"user": "u", "metadata": {"a": "b"}, "store": False, "best_of": 1, "cache_prompt": True}
    null = dict.fromkeys(
        ("max_tokens", "stop", "tools", "n", "stream", "logprobs", "stream_options", "audio")
    )
    assert message(url, ASK | harmless | null)["content"] == "It is heron 907."
    assert message(url, ASK | {"include_reasoning": False})["reasoning"] is None


def test_a_request_takes_the_checkpoints_sampling_values_for_those_that_it_leaves_out(tmp_path):
    def reply(**fields):
        body = ASK | {"temperature": 50, "seed": 0, "max_tokens": 12} | fields
        return answer(url, CHAT, body)["choices"][0]["message"]

    shutil.copytree(DEMO_FOLDER, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text('{"top_k": 1}')
    with serving("recall", model=tmp_path) as url:
        assert reply() == reply(temperature=0) != reply(top_k=0)


def test_a_template_for_text_serves_a_history_with_a_screenshot_but_not_a_users_image():
    call = {"id": "a", "function": {"name": "lookup", "arguments": '{"name": "wo'}}
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    history = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": [image]}]
    with serving("recall") as url:
        body = ASK | {"messages": [*history, *ASK["messages"]], "max_tokens": 1}
        assert url.http.post(CHAT, json=body).status_code == 200
        refused = url.http.post(CHAT, json={"messages": [{"role": "user", "content": [image]}]})
        assert refused.status_code == 400 and "no images" in refused.text


def test_other_servers_switches_for_reasoning_reach_the_template():
    template = "{{ enable_thinking }} {{ reasoning_effort }}."
    with serving("recall", chat_template=template) as url:
        for fields, variables in [
            ({}, " ."),
            ({"enable_thinking": False}, "False ."),
            ({"enable_thinking": False, "reasoning_effort": "low"}, "False low."),
            ({"enable_thinking": False, "chat_template_kwargs": {"enable_thinking": True}}, "True ."),
            ({"thinking": {"type": "disabled"}, "reasoning_effort": "low"}, "False low."),
            ({"thinking": {"type": "adaptive", "effort": "low"}}, "True low."),
            ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "True ."),
            ({"thinking": False}, "False ."),
            ({"reasoning": {"effort": "low", "summary": "auto"}}, "True low."),
            ({"reasoning": {"effort": "none"}}, "False none."),
            ({"reasoning": {"enabled": False}}, "False ."),
            ({"reasoning": True}, "True ."),
        ]:
            assert prompt_of(url, **fields) == variables, fields
            tokens = answer(url, "/tokenize", {"messages": ASK["messages"]} | fields)["tokens"]
            assert answer(url, "/detokenize", {"tokens": tokens})["prompt"] == variables


def test_other_servers_budgets_end_the_reasoning(url):
    for fields in {"thinking": {"budget_tokens": 2.0}}, {"reasoning": {"max_tokens": 2, "exclude": True}}:
        reply = answer(url, CHAT, ASK | fields | {"max_tokens": 6})
        assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == 2
        assert (reply["choices"][0]["message"]["reasoning"] is None) == ("reasoning" in fields)


def test_echo_repeats_the_last_message_only_if_the_reply_has_its_role(url):
    parts = [{"type": "text", "text": text} for text in ("It", "is")]
    begun = {"messages": [*ASK["messages"], {"role": "assistant", "content": parts}]}
    for fields, echoed in (begun | {"continue_final_message": True}, "It\nis"), (begun, "It\nis"), ({}, ""):
        body = ASK | fields | {"echo": True, "n": 2, "max_tokens": 20}
        whole = answer(url, CHAT, body)
        assert comparable(joined_stream(url, CHAT, body)) == comparable(whole)
        plain = message(url, body | {"echo": False})["content"] or ""
        assert [choice["message"]["content"] for choice in whole["choices"]] == [echoed + plain] * 2


def test_listed_tokens_take_the_place_of_the_likeliest(url):
    body = (
        ASK | DETAILED | {"logprob_token_ids": [7, 8, 9], "return_tokens_as_token_ids": True, "max_tokens": 4}
    )
    whole = answer(url, CHAT, body)
    assert comparable(joined_stream(url, CHAT, body)) == comparable(whole)
    for entry in whole["choices"][0]["logprobs"]["content"]:
        names = {top["token"] for top in entry["top_logprobs"]}
        assert names == {entry["token"], "token_id:7", "token_id:8", "token_id:9"}


def test_a_reply_has_the_fields_that_vllm_sends_as_null(url):
    reply = url.client.chat.completions.create(model=MODEL, **ASK, max_tokens=1)
    assert (
        reply.prompt_logprobs
        is reply.prompt_token_ids
        is reply.prompt_text
        is reply.kv_transfer_params
        is None
    )
    assert reply.choices[0].token_ids is reply.choices[0].stop_reason is None
    assert {"service_tier", "system_fingerprint"} <= reply.model_fields_set
    assert {"refusal", "audio", "function_call"} <= reply.choices[0].message.model_fields_set
    for chunk in url.client.chat.completions.create(model=MODEL, **ASK, max_tokens=2, stream=True):
        assert chunk.choices[0].token_ids is chunk.choices[0].stop_reason is None
    assert answer(url, CHAT, ASK | {"return_prompt_text": True, "max_tokens": 1})["prompt_text"] == prompt_of(
        url
    )
