"""Real clients, and Codex's requests, against `/v1/responses`."""

import asyncio
import json
import uuid

import agents
import openai
import pydantic
import pytest
from transformers import AutoTokenizer

from hybridserve.models.checkpoint.files import DEMO_FOLDER
from hybridserve.server import streaming
from scripts.fixtures.corpus import LOOKUP_TOOL, question
from tests.engines import on_worker_of
from tests.server.responses_api.talk import (
    ASK,
    LOOK_UP,
    LOOKUP,
    RESPONSES,
    respond,
    result_of,
    stream,
    text_of,
)
from tests.server.talk import NOTES, assert_error
from tests.servers import MODEL, serving

pytestmark = on_worker_of("recall")


@pytest.fixture
def url():
    with serving("recall+mtp1") as url:
        yield url


def test_the_openai_client_completes_tool_loops(url, monkeypatch):
    def reply(streams, stores, **fields):
        request = LOOK_UP | {"model": MODEL, "extra_body": {"cache_salt": f"{streams} {stores}"}} | fields
        if not streams:
            return url.client.responses.create(**request, store=stores)
        with url.client.responses.stream(**request, store=stores) as events:
            kinds.extend(event.type for event in events)
            return events.get_final_response()

    monkeypatch.setattr(streaming, "KEEP_ALIVE_SECONDS", 0.001)
    monkeypatch.setattr(streaming, "_TICKS_FOR_STATUS", 1)
    kinds = []
    for streams, stores in (False, False), (False, True), (True, False), (True, True):
        first = reply(streams, stores)
        reasoning, call = first.output
        assert (first.status, reasoning.content[0].text) == ("completed", "I need the tool.")
        assert (call.name, json.loads(call.arguments)) == ("lookup", {"name": "wolf"})

        result = {"type": "function_call_output", "call_id": call.call_id, "output": "Found wolf 615."}
        if stores:
            second = reply(streams, stores, input=[result], previous_response_id=first.id)
        else:
            second = reply(
                streams, stores, input=[{"role": "user", "content": LOOK_UP["input"]}, *first.output, result]
            )
        assert second.output_text == "It is wolf 615."
        assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1
    assert kinds.count("response.in_progress") > kinds.count("response.created")


def test_openai_agents_completes_tool_loops_and_sends_the_reasoning_back(url):
    @agents.function_tool
    def lookup(name: str) -> str:
        """Finds a name's code."""
        return f"Found {name} 615."

    async def run(streams):
        transport = openai.DefaultAsyncHttpxClient(trust_env=False, verify=False)
        async with openai.AsyncOpenAI(
            base_url=f"{url}/v1", api_key="unused", http_client=transport
        ) as client:
            agent = agents.Agent(
                name="clerk",
                instructions=NOTES["content"],
                tools=[lookup, agents.WebSearchTool()],
                model=agents.OpenAIResponsesModel(MODEL, client),
                model_settings=agents.ModelSettings(temperature=0, extra_body={"cache_salt": str(streams)}),
            )
            if not streams:
                return await agents.Runner.run(agent, "Look up wolf.")
            result = agents.Runner.run_streamed(agent, "Look up wolf.")
            names = [getattr(event, "name", None) async for event in result.stream_events()]
            assert names.count("tool_called") == names.count("tool_output") == 1
            return result

    agents.set_tracing_disabled(True)
    for streams in False, True:
        result = asyncio.run(run(streams))
        first, second = (response.usage for response in result.raw_responses)
        assert result.final_output == "It is wolf 615."
        assert second.input_tokens_details.cached_tokens >= first.total_tokens - 1


def test_the_openai_client_parses_structured_output(url):
    class Verdict(pydantic.BaseModel):
        known: bool

    response = url.client.responses.parse(model=MODEL, **ASK, text_format=Verdict)
    assert isinstance(response.output_parsed, Verdict) and response.output[0].type == "reasoning"


def shared_length(first, second):
    return [*(a == b for a, b in zip(first, second, strict=False)), False].index(False)


def test_ten_turns_in_codexs_shape_reuse_all_that_the_template_leaves_unchanged(url):
    def say(role, text):
        part = {"type": "input_text", "text": text}
        items.append({"type": "message", "id": f"msg_{uuid.uuid4()}", "role": role, "content": [part]})
        chat.append({"role": role.replace("developer", "system"), "content": text})

    def tokens(**options):
        text = tokenizer.apply_chat_template(chat, tools=[LOOKUP_TOOL], tokenize=False, **options)
        return tokenizer.encode(text, add_special_tokens=False)

    def reply():
        """Checks the hit against transformers' rendering of a chat that is kept beside the items."""
        turn = str(uuid.uuid4())
        body = {
            "input": items,
            "tools": [LOOKUP | {"strict": False}, {"type": "web_search", "external_web_access": False}],
            "tool_choice": "auto",
            "reasoning": {"summary": "auto"},
            "store": False,
            "include": ["reasoning.encrypted_content"],
            "prompt_cache_key": "thread",
            "client_metadata": {"turn_id": turn},
            "temperature": 0,
        }
        events = stream(url, body, **{"x-codex-turn-metadata": json.dumps({"turn_id": turn})})
        usage, prompt = events[-1]["response"]["usage"], tokens(add_generation_prompt=True)
        unchanged = max(shared_length(prompt, earlier) for earlier in computed)
        assert (usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]) == (
            len(prompt),
            unchanged,
        )

        reasoning, answer = (
            event["item"] for event in events if event["type"] == "response.output_item.done"
        )
        items.extend({k: v for k, v in item.items() if k != "status"} for item in (reasoning, answer))
        chat.append({"role": "assistant", "reasoning_content": text_of(reasoning), "content": ""})
        if answer["type"] == "message":
            chat[-1]["content"] = text_of(answer)
        else:
            function = {"name": answer["name"], "arguments": json.loads(answer["arguments"])}
            chat[-1]["tool_calls"] = [{"function": function}]
        computed.append(tokens()[: usage["total_tokens"] - 1])  # the last token is only sampled
        return answer

    tokenizer = AutoTokenizer.from_pretrained(DEMO_FOLDER)
    items, chat, computed, calls = [], [], [[]], 0
    say("developer", NOTES["content"])
    for turn, name in enumerate(
        ["heron", "wolf", "yak", "lynx", "badger", "otter", "heron", "fox", "yak", "lynx"]
    ):
        if turn % 4 == 3:
            say("developer", "Notes: lynx 311.")
        say("user", question(name)["content"] if name in NOTES["content"] else f"Look up {name}.")
        if (answer := reply())["type"] == "function_call":
            items.append(result_of(answer, f"Found {name} 615."))
            chat.append({"role": "tool", "content": f"Found {name} 615."})
            calls += 1
            reply()
    assert calls >= 2


def test_an_overflow_is_the_event_on_which_codex_compacts(url):
    limit = url.http.get("/v1/models").json()["data"][0]["max_model_len"]
    long = ASK | {"input": "otter 482. " * limit}
    *_, failed = stream(url, long)
    assert (failed["type"], failed["response"]["error"]["code"]) == (
        "response.failed",
        "context_length_exceeded",
    )
    whole = url.http.post(RESPONSES, json=long)
    assert_error(whole, 400, f"maximum context length is {limit} tokens")
    assert whole.json()["error"]["code"] == "context_length_exceeded"


def test_a_reply_that_fills_the_context_is_an_overflow_unless_it_was_to_end_there():
    with serving("recall+mtp1", max_model_len=64) as url:
        endless = ASK | {"ignore_eos": True}
        filled = stream(url, endless)[-1]["response"]
        assert (filled["error"]["code"], filled["usage"]["total_tokens"]) == ("context_length_exceeded", 64)
        asked = stream(url, endless | {"max_output_tokens": filled["usage"]["output_tokens"]})[-1]["response"]
        assert asked["status"] == respond(url, endless)["status"] == "incomplete"
