"""What the tests of `/v1/messages` say to the recall model, and how they check a stream."""

import json
import re

import anthropic

from tests.server.talk import LOOKUP_TOOL, NOTES, question
from tests.servers import MODEL

MESSAGES, COUNT = "/v1/messages", "/v1/messages/count_tokens"
_FUNCTION = LOOKUP_TOOL["function"]
LOOKUP = {"name": "lookup", "description": _FUNCTION["description"], "input_schema": _FUNCTION["parameters"]}
ASK = {"model": MODEL, "max_tokens": 64, "system": NOTES["content"], "messages": [question("heron")]}
LOOK_UP = ASK | {"messages": [{"role": "user", "content": "Look up wolf."}], "tools": [LOOKUP]}
GREEDY = {"temperature": 0}
_BLOCK = "content_block_start (content_block_delta )+content_block_stop "
_ORDER = f"message_start ({_BLOCK})*message_delta message_stop"
_DELTAS = {"text": {"text_delta"}, "thinking": {"thinking_delta", "signature_delta"}}


def client_of(url, api_key="unused", **options):
    """The official client. It checks each reply against its own types."""
    transport = anthropic.DefaultHttpxClient(trust_env=False, verify=False)  # loading certificates is slow
    options |= {"http_client": transport, "max_retries": 0, "_strict_response_validation": True}
    return anthropic.Anthropic(base_url=str(url), api_key=api_key, **options)


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def checked_events(stream):
    """Parses a stream, and checks its events' names and order, and that each delta suits its block."""
    pairs = [re.fullmatch(r"event: (\w+)\ndata: (.*)", each) for each in stream.split("\n\n")[:-1]]
    events = [json.loads(pair[2]) for pair in pairs]
    assert [pair[1] for pair in pairs] == [event["type"] for event in events]
    assert re.fullmatch(_ORDER, " ".join(event["type"] for event in events if event["type"] != "ping"))
    kinds = []
    for event in events:
        if event["type"] == "content_block_start":
            kinds.append(event["content_block"]["type"])
        if event["type"] == "content_block_delta":
            assert event["delta"]["type"] in _DELTAS.get(kinds[-1], {"input_json_delta"})
        assert event.get("index", len(kinds) - 1) == len(kinds) - 1
    return events


def streamed_blocks(events):
    """The blocks that the events add up to. A call has its `partial_json`, and no `input`."""
    blocks = []
    for event in events:
        if event["type"] == "content_block_start":
            blocks.append({key: value for key, value in event["content_block"].items() if key != "input"})
        elif event["type"] == "content_block_delta":
            (field,) = event["delta"].keys() - {"type"}
            blocks[-1][field] = blocks[-1].get(field, "") + event["delta"][field]
    return blocks


def assert_error(response, status, kind, *words):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert response.json() == {"type": "error", "error": {"type": kind, "message": error["message"]}}
    assert all(word in error["message"] for word in words), error
