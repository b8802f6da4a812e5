"""Turns OpenAI's spellings of a chat's messages into the one form that chat templates expect."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from hybridserve.text.content import content_of, joined

type Message = dict[str, Any]

_ROLES = "system", "developer", "user", "assistant", "tool"


def normalised(messages: Any, takes_late_system: Callable[[], bool]) -> list[Message]:
    """Leading system messages become one. Later ones are the user's, unless the template takes them.

    Moving those to the front would change the prompt from its start, and nothing would be reused.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError("A chat must be a non-empty list of messages.")
    given = [_message(message, index) for index, message in enumerate(messages)]
    leading = next((i for i, message in enumerate(given) if message["role"] != "system"), len(given))
    runs = [given[:leading]] if leading else []
    if all(message["role"] != "system" for message in given[leading:]) or takes_late_system():
        return [*map(_joined, runs), *given[leading:]]
    for index in range(leading, len(given)):
        # It joins the user's message beside it, since some templates insist that roles alternate.
        pair = {message["role"] for message in given[index - 1 : index + 1]}
        if index > leading and pair in ({"system"}, {"system", "user"}):
            runs[-1].append(given[index])
        else:
            runs.append([given[index]])
    merged = [_joined(run) for run in runs]
    return [{**m, "role": "user"} if i and m["role"] == "system" else m for i, m in enumerate(merged)]


def _joined(run: list[Message]) -> Message:
    return {**run[0], "content": joined([message["content"] for message in run], "\n\n")}


def _message(message: Any, index: int) -> Message:
    if not isinstance(message, Mapping) or message.get("role") not in _ROLES:
        raise ValueError(f"Message {index} must be a dict whose role is one of {', '.join(_ROLES)}.")
    # Templates ask whether a key is there, and clients send null for what is not.
    result = {key: value for key, value in message.items() if value is not None}
    result["content"] = content_of(message, index)
    if result["role"] == "developer":
        result["role"] = "system"
    if spellings := [result[key] for key in ("reasoning_content", "reasoning") if key in result]:
        if not all(isinstance(reasoning, str) for reasoning in spellings):
            raise ValueError(f"The reasoning of message {index} must be a string.")
        result["reasoning_content"] = result["reasoning"] = spellings[0] or spellings[-1]
    if calls := result.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise ValueError(f"The tool_calls of message {index} must be a list.")
        result["tool_calls"] = [_call(c, f"Tool call {i} of message {index}") for i, c in enumerate(calls)]
    return result


def _call(call: Any, subject: str) -> Message:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError(f"{subject} needs a function with a name.")
    arguments = function.get("arguments") or {}
    try:
        parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{subject} needs valid JSON arguments ({error}).") from error
    if not isinstance(parsed, Mapping):
        raise ValueError(f"{subject} needs JSON arguments that are an object.")
    return {**call, "function": {**function, "arguments": parsed}}
