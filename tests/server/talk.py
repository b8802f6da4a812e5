"""What the server's tests say to the recall model, and how they read its answers."""

import json

from scripts.fixtures.corpus import LOOKUP_TOOL, question, system_message

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
NOTES = system_message({"otter": "482", "heron": "907", "lynx": "311", "yak": "236"})
ASK = {"messages": [NOTES, question("heron")], "temperature": 0}
LOOK_UP = {
    "messages": [NOTES, {"role": "user", "content": "Look up wolf."}],
    "tools": [LOOKUP_TOOL],
    "temperature": 0,
}
PROMPT = {"prompt": "Notes: otter 482. heron 907. otter", "temperature": 0}
NULL_ONLY_IF_WHOLE = (
    *("service_tier", "system_fingerprint", "kv_transfer_params", "ec_transfer_params", "metrics"),
    *("routed_experts", "weight_versions", "prompt_logprobs", "refusal", "audio", "function_call"),
)


def answer(url, route, body):
    response = url.http.post(route, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def cached(url, key, route=COMPLETIONS, **fields):
    body = (ASK if route == CHAT else PROMPT) | {"max_tokens": 1} | fields
    response = url.http.post(route, json=body, headers={"Authorization": f"Bearer {key}"})
    assert response.status_code == 200, response.text
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def events(text):
    *lines, last, nothing = text.split("\n\n")
    assert (last, nothing) == ("data: [DONE]", "")
    return [json.loads(line.removeprefix("data: ")) for line in lines if not line.startswith(":")]


def joined_stream(url, route, body):
    """A stream, put together in the form of a whole reply."""
    response = url.http.post(route, json=body | {"stream": True, "stream_options": {"include_usage": True}})
    assert response.status_code == 200, response.text
    *chunks, closing = events(response.text)
    choices = {}
    for chunk in chunks:
        (news,) = chunk["choices"]
        choice = choices.setdefault(news.pop("index"), {})
        assert not choice.get("finish_reason")
        _extend(choice, news)
    for choice in choices.values():
        if "delta" in choice:
            choice["message"] = dict.fromkeys(("content", "reasoning", "reasoning_content")) | choice.pop(
                "delta"
            )
            if pieces := choice["message"].get("tool_calls"):
                calls = {}
                for piece in pieces:
                    _extend(calls.setdefault(piece.pop("index"), {}), piece)
                assert list(calls) == list(range(len(calls)))
                choice["message"]["tool_calls"] = list(calls.values())
    return chunks[0] | closing | {"choices": [choices[index] | {"index": index} for index in sorted(choices)]}


def _extend(whole, part):
    for key, value in part.items():
        if isinstance(value, dict):
            _extend(whole.setdefault(key, {}), value)
        elif value is not None or key not in whole:
            whole[key] = value if whole.get(key) is None else whole[key] + value


def comparable(value):
    """Without what rightly differs between two runs of one request."""
    if isinstance(value, dict):
        varying = "id", "object", "created", "cached_tokens"
        kept = {key: each for key, each in value.items() if each is not None or key not in NULL_ONLY_IF_WHOLE}
        return {key: comparable(each) for key, each in kept.items() if key not in varying}
    if isinstance(value, list):
        return list(map(comparable, value))
    return _Near(value) if isinstance(value, float) else value


class _Near(float):
    def __eq__(self, other):
        return abs(self - other) < 1e-3


def assert_error(response, status, *words):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert all(word in error["message"] for word in words), error


def assert_completes_a_tool_loop(client, model, *, stream):
    def reply():
        request = {"model": model, "messages": messages, "tools": [LOOKUP_TOOL], "temperature": 0}
        request["extra_body"] = {"cache_salt": f"streamed: {stream}"}
        if stream:
            with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as chunks:
                completion = chunks.get_final_completion()
        else:
            completion = client.chat.completions.create(**request)
        (choice,), usage = completion.choices, completion.usage
        assert choice.message.reasoning_content == choice.message.reasoning
        assert 0 < usage.completion_tokens_details.reasoning_tokens < usage.completion_tokens
        cached.append(usage.prompt_tokens_details.cached_tokens)
        messages.append(choice.message.model_dump(exclude_none=True))
        return choice

    messages, cached = [NOTES], []
    for name, code in ("heron", "907"), ("yak", "236"):
        messages.append(question(name))
        assert reply().message.content == f"It is {name} {code}."

    messages.append({"role": "user", "content": "Look up wolf."})
    choice = reply()
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert choice.message.reasoning == "I need the tool."
    assert (call.function.name, json.loads(call.function.arguments)) == ("lookup", {"name": "wolf"})

    messages.append({"role": "tool", "tool_call_id": call.id, "content": "Found wolf 615."})
    choice = reply()
    assert (choice.finish_reason, choice.message.content) == ("stop", "It is wolf 615.")
    assert cached[0] == 0 and cached == sorted(set(cached)), cached
