"""Requests that the server must refuse, each with a 4xx in its protocol's shape."""

import dataclasses
import json
from typing import Any

from scripts.fixtures.corpus import LOOKUP_TOOL
from scripts.load.protocols import CHAT, COMPLETIONS, MESSAGES, RESPONSES


@dataclasses.dataclass(frozen=True)
class Malformed:
    body: bytes
    route: str = CHAT
    method: str = "POST"
    headers: dict[str, str] = dataclasses.field(default_factory=dict)


def malformed_requests(model: str) -> dict[str, Malformed]:
    def chat(**fields: Any) -> Malformed:
        good = {"model": model, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}
        return Malformed(json.dumps(good | fields).encode())

    def completion(**fields: Any) -> Malformed:
        return Malformed(json.dumps({"model": model, "prompt": "Hello"} | fields).encode(), COMPLETIONS)

    def message(route: str = MESSAGES, **fields: Any) -> Malformed:
        return dataclasses.replace(chat(**fields), route=route)

    def response(**fields: Any) -> Malformed:
        return Malformed(json.dumps({"model": model, "input": "Hello"} | fields).encode(), RESPONSES)

    def schema(value: Any) -> dict[str, Any]:
        return {"type": "json_schema", "json_schema": {"name": "it", "schema": value}}

    good, other_tool = chat().body, {"type": "function", "function": {"name": "other"}}
    return {
        "no body": Malformed(b""),
        "half a body": Malformed(good[: len(good) // 2]),
        "not UTF-8": Malformed(good.replace(b"Hello", b"H\xe9llo")),
        "an array": Malformed(b"[%s]" % good),
        "null": Malformed(b"null", COMPLETIONS),
        "deep nesting": Malformed(b'{"messages": %s}' % (b"[" * 20_000 + b"]" * 20_000)),
        "too long a body": Malformed(good, headers={"Content-Length": str(2**34), "Connection": "close"}),
        "an unknown route": Malformed(good, "/v1/chat"),
        "the wrong method": Malformed(b"", method="GET"),
        "an unknown model": chat(model="another"),
        "no messages": chat(messages=[]),
        "messages as text": chat(messages="Hello", stream=True),
        "no role": chat(messages=[{"content": "Hello"}]),
        "a number as content": chat(messages=[{"role": "user", "content": 7}]),
        "an image": chat(messages=[{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]),
        "a negative temperature": chat(temperature=-1, stream=True),
        "NaN": chat(top_p=float("nan")),
        "max_tokens as a word": chat(max_tokens="many"),
        "no samples": chat(n=0),
        "an empty stop string": chat(stop=[""]),
        "a bias outside the vocabulary": chat(logit_bias={"999999": 1}),
        "too many logprobs": chat(logprobs=True, top_logprobs=10**6),
        "a tool with no name": chat(tools=[{"type": "function", "function": {}}]),
        "a choice of an absent tool": chat(tools=[LOOKUP_TOOL], tool_choice=other_tool, stream=True),
        "an unknown format": chat(response_format={"type": "yaml"}),
        "an unknown schema type": chat(response_format=schema({"type": "word"}), stream=True),
        "a dangling $ref": chat(response_format=schema({"$ref": "#/$defs/absent"})),
        "an empty prompt": completion(prompt=""),
        "a prompt beyond the context": completion(prompt="1" * 40_000, stream=True),
        "a token outside the vocabulary": completion(prompt=[5, 2**70]),
        "a negative token": completion(prompt=[-1], stream=True),
        "tokens as text": Malformed(json.dumps({"model": model, "tokens": "5"}).encode(), "/detokenize"),
        "no allowed tokens": completion(allowed_token_ids=[]),
        "an allowed token outside the vocabulary": chat(allowed_token_ids=[999_999], stream=True),
        "a logprob outside the vocabulary": completion(logprobs=1, logprob_token_ids=[999_999]),
        "an empty bad word": chat(bad_words=[""]),
        "truncating to nothing": chat(truncate_prompt_tokens=0),
        "half a message": Malformed(good[: len(good) // 2], MESSAGES),
        "a message with no max_tokens": message(max_tokens=None),
        "a message for an unknown model": message(model="another"),
        "a block with no type": message(messages=[{"role": "user", "content": [{}]}], stream=True),
        "a message beyond the context": message(system="1" * 40_000, stream=True),
        "a choice of an absent tool in a message": message(tool_choice={"type": "tool", "name": "other"}),
        "counting no messages": message(f"{MESSAGES}/count_tokens", messages=[]),
        "getting a message": Malformed(b"", MESSAGES, "GET"),
        "half a response": Malformed(good[: len(good) // 2], RESPONSES),
        "a number as input": response(input=7, stream=True),
        "a response beyond the context": response(input="1" * 40_000),
        "an unknown previous response": response(previous_response_id="resp_0", stream=True),
        "an unknown item": response(input=[{"type": "item_reference", "id": "msg_0_0"}]),
        "a chat's tool in a response": response(tools=[LOOKUP_TOOL]),
        "getting an unknown response": Malformed(b"", f"{RESPONSES}/resp_0", "GET"),
        "deleting an unknown response": Malformed(b"", f"{RESPONSES}/resp_0", "DELETE"),
    }
