"""Requests that the server must refuse, each with a 4xx in OpenAI's shape."""

import dataclasses
import json
from typing import Any

from scripts.fixtures.corpus import LOOKUP_TOOL

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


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
    }


def has_openai_shape(text: str) -> bool:
    try:
        error = json.loads(text)["error"]
        named = all(isinstance(error[field], str) and error[field] for field in ("message", "type"))
        return named and {"param", "code"} <= error.keys()
    except (ValueError, TypeError, KeyError):
        return False
