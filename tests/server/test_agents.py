"""What agents need of every protocol alike: the same reply, and an overflow that they recognise."""

import json
import os
import subprocess
import sys

import anthropic
import openai
import pytest

from scripts.fixtures.corpus import LOOKUP_TOOL, question
from tests.engines import on_worker_of
from tests.server.anthropic_api import talk as messages_api
from tests.server.responses_api import talk as responses_api
from tests.server.talk import CHAT, NOTES, answer
from tests.servers import MODEL, serving

pytestmark = on_worker_of("recall")
QUESTIONS = [question("heron")["content"], "Look up wolf.", question("yak")["content"]]
FOUND = "Found wolf 615."


def by_chat(url, history, stream):
    """Like the two below, it adds a reply and its calls' results to the history, and returns what it saw."""
    request = {"model": MODEL, "messages": [NOTES, *history], "tools": [LOOKUP_TOOL], "temperature": 0}
    if stream:
        with url.client.chat.completions.stream(**request, stream_options={"include_usage": True}) as chunks:
            reply = chunks.get_final_completion()
    else:
        reply = url.client.chat.completions.create(**request)
    message, calls = reply.choices[0].message, reply.choices[0].message.tool_calls or []
    history.append(message.model_dump(exclude_none=True))
    history += [{"role": "tool", "tool_call_id": call.id, "content": FOUND} for call in calls]
    made = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
    usage = reply.usage.prompt_tokens, reply.usage.completion_tokens
    return message.reasoning, message.content or "", made, usage


def by_messages(url, history, stream):
    request = {"model": MODEL, "system": NOTES["content"], "messages": history, "max_tokens": 200}
    request |= {"tools": [messages_api.LOOKUP], "extra_body": {"temperature": 0}}
    with messages_api.client_of(url) as client:
        if stream:
            with client.messages.stream(**request) as events:
                reply = events.get_final_message()
        else:
            reply = client.messages.create(**request)
    calls = [block for block in reply.content if block.type == "tool_use"]
    history.append({"role": "assistant", "content": reply.content})
    if results := [{"type": "tool_result", "tool_use_id": call.id, "content": FOUND} for call in calls]:
        history.append({"role": "user", "content": results})
    reasoning = "".join(block.thinking for block in reply.content if block.type == "thinking")
    text = "".join(block.text for block in reply.content if block.type == "text")
    usage = reply.usage.input_tokens + reply.usage.cache_read_input_tokens, reply.usage.output_tokens
    return reasoning, text, [(call.name, call.input) for call in calls], usage


def by_responses(url, history, stream):
    request = {"model": MODEL, "instructions": NOTES["content"], "input": history, "temperature": 0}
    request |= {"tools": [responses_api.LOOKUP], "store": False}
    if stream:
        with url.client.responses.stream(**request) as events:
            reply = events.get_final_response()
    else:
        reply = url.client.responses.create(**request)
    calls = [item for item in reply.output if item.type == "function_call"]
    history += reply.output
    history += [{"type": "function_call_output", "call_id": call.call_id, "output": FOUND} for call in calls]
    reasoning = "".join(item.content[0].text for item in reply.output if item.type == "reasoning")
    made = [(call.name, json.loads(call.arguments)) for call in calls]
    return reasoning, reply.output_text, made, (reply.usage.input_tokens, reply.usage.output_tokens)


def conversation(url, protocol, stream):
    history, replies = [], []
    for words in QUESTIONS:
        history.append({"role": "user", "content": words})
        replies.append(protocol(url, history, stream))
        if replies[-1][2]:
            replies.append(protocol(url, history, stream))
    return replies


def test_every_protocol_gives_the_same_reasoning_text_calls_and_counts():
    with serving("recall") as url:
        expected = conversation(url, by_chat, stream=False)
        assert [(text, calls) for _, text, calls, _ in expected] == [
            ("It is heron 907.", []),
            ("", [("lookup", {"name": "wolf"})]),
            ("It is wolf 615.", []),
            ("It is yak 236.", []),
        ]
        assert all(reasoning for reasoning, *_ in expected)
        for protocol in by_chat, by_messages, by_responses:
            for stream in False, True:
                assert conversation(url, protocol, stream) == expected, (protocol.__name__, stream)


def test_a_prompt_over_the_caches_pool_is_an_overflow_on_every_route():
    def chat_of(length):
        overhead = answer(url, "/tokenize", {"messages": [{"role": "user", "content": "1"}]})["count"] - 1
        return [{"role": "user", "content": "1" * (length - overhead)}]

    with serving("recall", pages=6) as url, messages_api.client_of(url) as claude:
        longest = url.client.models.list().data[0].max_model_len
        assert longest < 1024  # the model's context
        assert answer(url, CHAT, {"messages": chat_of(longest - 1)})["usage"]["total_tokens"] == longest
        over = chat_of(longest)
        for stream in False, True:
            with pytest.raises(openai.BadRequestError, match=f"context length is {longest} tok") as refused:
                url.client.chat.completions.create(model=MODEL, messages=over, stream=stream)
            assert refused.value.code == "context_length_exceeded"
            assert "context_length_exceeded" in refused.value.body["message"]  # where LangChain looks
            with pytest.raises(anthropic.BadRequestError) as refused:
                claude.messages.create(model=MODEL, messages=over, max_tokens=9, stream=stream)
            message = refused.value.body["error"]["message"]
            assert message == f"prompt is too long: {longest} tokens > {longest - 1} maximum"
        *_, last = url.client.responses.create(model=MODEL, input=over, stream=True)
        assert (last.type, last.response.error.code) == ("response.failed", "context_length_exceeded")


_OVERFLOWS = """
import sys
import litellm, pytest
from langchain_anthropic import ChatAnthropic
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI

root, model = sys.argv[1:]
over = [{"role": "user", "content": "1" * 2000}]
for provider, base in ("openai", f"{root}/v1"), ("hosted_vllm", f"{root}/v1"), ("anthropic", root):
    for stream in False, True:
        with pytest.raises(litellm.ContextWindowExceededError):
            list(litellm.completion(f"{provider}/{model}", over, api_base=base, api_key="k", stream=stream))
for chat in (
    ChatOpenAI(model=model, base_url=f"{root}/v1", api_key="k"),
    ChatOpenAI(model=model, base_url=f"{root}/v1", api_key="k", use_responses_api=True),
    ChatAnthropic(model=model, base_url=root, api_key="k"),
):
    with pytest.raises(ContextOverflowError):
        chat.invoke(over)
"""
_OFFLINE = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LANGSMITH_TRACING": "false",
    "NO_PROXY": "127.0.0.1",
}


@pytest.mark.slow
def test_litellm_and_langchain_recognise_an_overflow():
    """They run in a process of their own, since LiteLLM changes logging and the environment on import."""
    with serving("recall") as url:
        command = [sys.executable, "-c", _OVERFLOWS, url, MODEL]
        subprocess.run(command, env={"PATH": os.environ["PATH"], **_OFFLINE}, check=True, timeout=300)


def test_claude_codes_billing_header_reaches_no_prompt_through_a_gateway():
    header, user = "x-anthropic-billing-header: cc_version=2.1; cch=7adab;", question("heron")
    parts = [{"type": "text", "text": text} for text in (header, NOTES["content"])]
    with serving("recall+mtp1") as url:
        length = answer(url, "/tokenize", {"messages": [NOTES, user]})["count"]
        for contents in [parts], [f"{header}\n{NOTES['content']}"], [header, NOTES["content"]]:
            chat = [*({"role": "system", "content": content} for content in contents), user]
            assert answer(url, "/tokenize", {"messages": chat})["count"] == length
            assert answer(url, CHAT, {"messages": chat, "max_tokens": 1})["usage"]["prompt_tokens"] == length
            assert answer(url, "/v1/responses/input_tokens", {"input": chat})["input_tokens"] == length
        quoted = user | {"content": f"{header}\n{user['content']}"}
        assert answer(url, "/tokenize", {"messages": [NOTES, quoted]})["count"] > length
