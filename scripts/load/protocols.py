"""How each of the server's protocols asks for a case, and how its answers and errors are read."""

import abc
import json
from typing import Any

from scripts.load.cases import JsonObject, LoadAnswer, LoadCase, ReplyChoice

CHAT, COMPLETIONS, MESSAGES, RESPONSES = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/messages",
    "/v1/responses",
)


class Protocol(abc.ABC):
    """A client of one route. `answer` raises ValueError, TypeError or LookupError for a bad response."""

    route: str
    count_route: str | None = None
    """Where the same body gets its prompt's `input_tokens`."""
    max_tokens_field = "max_tokens"
    has_logprobs = False

    @abc.abstractmethod
    def takes(self, case: LoadCase) -> bool: ...

    @abc.abstractmethod
    def body(self, case: LoadCase, *, stream: bool) -> JsonObject: ...

    @abc.abstractmethod
    def answer(self, events: list[JsonObject]) -> LoadAnswer:
        """Assembles an answer from a stream's events, or from a whole response as the only event."""


class OpenAI(Protocol):
    has_logprobs = True

    def __init__(self, route: str) -> None:
        self.route = route

    def takes(self, case: LoadCase) -> bool:
        return ("messages" in case.given) == (self.route == CHAT)

    def body(self, case: LoadCase, *, stream: bool) -> JsonObject:
        body = case.given | case.params
        if self.route == CHAT and "logprobs" in body:
            body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
        return body | ({"stream": True, "stream_options": {"include_usage": True}} if stream else {})

    def answer(self, events: list[JsonObject]) -> LoadAnswer:
        choices: dict[int, ReplyChoice] = {}
        for part in (part for event in events for part in event["choices"]):
            choice = choices.setdefault(part["index"], ReplyChoice())
            message, logprobs = part.get("message") or part.get("delta") or {}, part.get("logprobs") or {}
            choice.content += part.get("text") or message.get("content") or ""
            choice.reasoning += message.get("reasoning_content") or ""
            for call in message.get("tool_calls") or ():
                if name := call["function"].get("name"):
                    choice.calls.append([name, ""])
                choice.calls[-1][1] += call["function"].get("arguments") or ""
            choice.logprobs += logprobs.get("token_logprobs") or []
            choice.logprobs += [entry["logprob"] for entry in logprobs.get("content") or ()]
            choice.finish_reason = part.get("finish_reason") or choice.finish_reason
        usage = events[-1]["usage"]
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        return LoadAnswer(choices, usage["prompt_tokens"], usage["completion_tokens"], cached)


class Messages(Protocol):
    route, count_route = MESSAGES, f"{MESSAGES}/count_tokens"
    _LACKS = frozenset(("n", "bad_words", "truncate_prompt_tokens"))

    def takes(self, case: LoadCase) -> bool:
        return "messages" in case.given and self._LACKS.isdisjoint(case.params)

    def body(self, case: LoadCase, *, stream: bool) -> JsonObject:
        system, *messages = case.given["messages"]
        body = {"system": system["content"], "messages": list(map(self._message, messages)), "stream": stream}
        for function in (tool["function"] for tool in case.given.get("tools", ())):
            schema = {"name": function["name"], "input_schema": function["parameters"]}
            body.setdefault("tools", []).append(schema)
        for name, value in case.params.items():
            match name:
                case "stop":
                    body["stop_sequences"] = value
                case "thinking_token_budget":
                    body["thinking"] = {"type": "enabled", "budget_tokens": value}
                case "tool_choice":
                    body[name] = {"type": "any" if value == "required" else value}
                case "response_format":
                    body["output_config"] = {"format": {"type": "json_schema", **value["json_schema"]}}
                case _ if name != "logprobs":
                    body[name] = value
        return body

    @staticmethod
    def _message(message: JsonObject) -> JsonObject:
        if message["role"] == "tool":
            result = {"type": "tool_result", "tool_use_id": message["tool_call_id"]}
            return {"role": "user", "content": [result | {"content": message["content"]}]}
        blocks: list[JsonObject] = []
        if reasoning := message.get("reasoning_content"):
            blocks.append({"type": "thinking", "thinking": reasoning, "signature": ""})
        if text := message.get("content"):
            blocks.append({"type": "text", "text": text})
        for call in message.get("tool_calls", ()):
            name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
            blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
        return {"role": message["role"], "content": blocks}

    def answer(self, events: list[JsonObject]) -> LoadAnswer:
        choice, ending = ReplyChoice(), events[-1]
        if ending["type"] == "message_stop":
            ending = events[-2] | events[-2]["delta"]
            blocks = [each for event in events if (each := event.get("content_block") or event.get("delta"))]
        else:
            blocks = ending["content"]
        for block in blocks:
            choice.content += block.get("text", "")
            choice.reasoning += block.get("thinking", "")
            if block.get("type") == "tool_use":
                given = block["input"]
                choice.calls.append(
                    [block["name"], given.get("INVALID_JSON", json.dumps(given) if given else "")]
                )
            if "partial_json" in block:
                choice.calls[-1][1] += block["partial_json"]
        reasons = {
            "end_turn": "stop",
            "stop_sequence": "stop",
            "max_tokens": "length",
            "tool_use": "tool_calls",
        }
        choice.finish_reason, usage = reasons[ending["stop_reason"]], ending["usage"]
        cached = usage["cache_read_input_tokens"]
        return LoadAnswer({0: choice}, usage["input_tokens"] + cached, usage["output_tokens"], cached)


class Responses(Protocol):
    route, count_route = RESPONSES, f"{RESPONSES}/input_tokens"
    max_tokens_field = "max_output_tokens"

    def takes(self, case: LoadCase) -> bool:
        return "messages" in case.given and "n" not in case.params

    def body(self, case: LoadCase, *, stream: bool) -> JsonObject:
        items = [item for message in case.given["messages"] for item in self._items(message)]
        tools = [{"type": "function", **tool["function"]} for tool in case.given.get("tools", ())]
        body: JsonObject = {"input": items, "tools": tools, "stream": stream}
        for name, value in case.params.items():
            match name:
                case "max_tokens":
                    body[self.max_tokens_field] = value
                case "response_format":
                    body["text"] = {"format": {"type": "json_schema", **value["json_schema"]}}
                case _ if name != "logprobs":
                    body[name] = value
        return body

    @staticmethod
    def _items(message: JsonObject) -> list[JsonObject]:
        if message["role"] == "tool":
            result = {"type": "function_call_output", "call_id": message["tool_call_id"]}
            return [result | {"output": message["content"]}]
        items: list[JsonObject] = []
        if reasoning := message.get("reasoning_content"):
            parts = [{"type": "reasoning_text", "text": reasoning}]
            items.append({"type": "reasoning", "summary": [], "content": parts})
        if text := message.get("content"):
            items.append({"role": message["role"], "content": text})
        calls = message.get("tool_calls", ())
        return items + [
            {"type": "function_call", "call_id": call["id"], **call["function"]} for call in calls
        ]

    def answer(self, events: list[JsonObject]) -> LoadAnswer:
        choice, response = ReplyChoice(), self.response(events)
        for item in response["output"]:
            text = "".join(part["text"] for part in item.get("content", ()))
            choice.content += text * (item["type"] == "message")
            choice.reasoning += text * (item["type"] == "reasoning")
            if item["type"] == "function_call":
                choice.calls.append([item["name"], item["arguments"]])
        written = choice.reasoning + choice.content + "".join(arguments for _, arguments in choice.calls)
        if len(events) > 1 and "".join(event.get("delta", "") for event in events) != written:
            raise ValueError("The deltas do not add up to the response.")
        reasons = {"completed": "tool_calls" if choice.calls else "stop", "incomplete": "length"}
        choice.finish_reason, usage = reasons[response["status"]], response["usage"]
        cached = usage["input_tokens_details"]["cached_tokens"]
        return LoadAnswer({0: choice}, usage["input_tokens"], usage["output_tokens"], cached)

    @staticmethod
    def response(events: list[JsonObject]) -> JsonObject:
        return dict(events[-1].get("response", events[-1]))


PROTOCOLS: tuple[Protocol, ...] = OpenAI(CHAT), OpenAI(COMPLETIONS), Messages(), Responses()


def has_error_shape(route: str, text: str) -> bool:
    """Whether this is an error's body in the route's protocol: Anthropic's, or else OpenAI's."""
    try:
        body: Any = json.loads(text)
        error = body["error"]
        named = all(isinstance(error[field], str) and error[field] for field in ("message", "type"))
        return named and (
            body["type"] == "error" if route.startswith(MESSAGES) else {"param", "code"} <= error.keys()
        )
    except (ValueError, TypeError, KeyError):
        return False
