"""What the tests of `/v1/responses` say, and checks of its answers against the `openai` client's types."""

import copy
import json

import pydantic
from openai.types.responses import Response, ResponseStreamEvent

from scripts.fixtures.corpus import LOOKUP_TOOL, question
from tests.server.talk import NOTES

RESPONSES = "/v1/responses"
LOOKUP = {"type": "function", **LOOKUP_TOOL["function"]}
ASK = {"instructions": NOTES["content"], "input": question("heron")["content"], "temperature": 0}
LOOK_UP = ASK | {"input": "Look up wolf.", "tools": [LOOKUP]}

_EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
_UNTYPED = {"Response": {"store"}, "ResponseCustomToolCall": {"status"}}
"""Fields that OpenAI sends, and its types lack."""


def _assert_no_stray_field(value):
    if isinstance(value, pydantic.BaseModel):
        assert value.model_extra.keys() <= _UNTYPED.get(type(value).__name__, set()), value
        value = list(vars(value).values())
    for each in value if isinstance(value, list) else ():
        _assert_no_stray_field(each)


def assert_typed(event):
    if event["type"] == "response.failed" and event["response"]["error"]["code"] == "context_length_exceeded":
        event = copy.deepcopy(event)  # Codex needs this code, which the types do not list
        event["response"]["error"]["code"] = "invalid_prompt"
    _assert_no_stray_field(_EVENT.validate_python(event, strict=True))


def respond(url, body, key="unused"):
    reply = url.http.post(RESPONSES, json=body, headers={"Authorization": f"Bearer {key}"})
    assert reply.status_code == 200, reply.text
    _assert_no_stray_field(Response.model_validate(reply.json(), strict=True))
    return reply.json()


def stream(url, body, **headers):
    """A stream's events, which must be typed, numbered, and add up to the last one's response."""
    reply = url.http.post(RESPONSES, json=body | {"stream": True}, headers=headers)
    assert reply.status_code == 200, reply.text
    events = []
    for block in reply.text.removesuffix("\n\n").split("\n\n"):
        name, data = block.split("\n")
        events.append(event := json.loads(data.removeprefix("data: ")))
        assert name == f"event: {event['type']}"
        assert_typed(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    response = events[-1]["response"]
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", f"response.{response['status']}")
    assert_add_up(events, response["output"])
    return events


def assert_add_up(events, output):
    for index, item in enumerate(output):
        added, *others = [event for event in events if event.get("output_index") == index]
        assert (added["type"], added["item"]["id"]) == ("response.output_item.added", item["id"])
        assert "".join(event.get("delta", "") for event in others) == text_of(item)
        done = [event for event in others if event["type"].endswith(".done")]
        if "call_id" in item and item["status"] != "completed":
            assert not done  # a client runs the call on any of them
        else:
            assert done[-1] is others[-1] and text_of(done[-1]["item"]) == text_of(item)
            assert done[-1]["item"]["status"] == item["status"]


def text_of(item):
    return item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))


def said(response):
    return [(item["type"], text_of(item)) for item in response["output"]]


def result_of(call, output):
    return {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": output}
