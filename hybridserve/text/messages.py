"""Puts a chat's messages, as clients send them, in one form that does not depend on the template.

A client sends its whole history with every turn, so a history that is refused once is lost for good. Whatever
the model or a tool can have put there is therefore repaired.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

import pydantic_core

from hybridserve.text.content import content_of, joined, reasoning_of

type ChatMessage = dict[str, Any]

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
_ROLES |= {"developer": "system", "function": "tool"}
_REASONING_FIELDS = "reasoning_content", "reasoning"
_STRAY_BACKSLASH = re.compile(r'(\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})|\\')
_CUT_ESCAPE = re.compile(r"(?<!\\)((?:\\\\)*+)\\(?:u[0-9a-fA-F]{0,3})?\Z")
_LEFT_OF_A_WORD = re.compile(r"[\w.+-]{0,5}\s*")
"""What a cut can leave of true, false, null or a number."""


def normalised(messages: Any) -> list[ChatMessage]:
    """Checks the messages, and returns them with four roles, parsed arguments and no nulls."""
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError("A chat must be a non-empty list of messages.")
    return _with_results_after_calls([_message(message, index) for index, message in enumerate(messages)])


def _message(message: Any, index: int) -> ChatMessage:
    role = _ROLES.get(str(message.get("role"))) if isinstance(message, Mapping) else None
    if role is None:
        raise ValueError(f"Message {index} must be a dict whose role is one of {', '.join(_ROLES)}.")
    message = {**message, "role": role}
    # Templates ask whether a key is there, and clients send null for what is not.
    result = {key: value for key, value in message.items() if value is not None}
    result["content"] = content_of(message, index)
    if isinstance(refusal := result.pop("refusal", None), str) and refusal != result["content"]:
        result["content"] = joined([result["content"], refusal])
    if (reasoning := reasoning_of(message)) or any(name in result for name in _REASONING_FIELDS):
        result |= dict.fromkeys(_REASONING_FIELDS, reasoning)
    legacy = result.pop("function_call", None)
    if calls := result.pop("tool_calls", None) or (legacy and [{"function": legacy}]):
        if not isinstance(calls, list | tuple):
            raise ValueError(f"The tool_calls of message {index} must be a list.")
        result["tool_calls"] = [_call(c, f"Tool call {i} of message {index}") for i, c in enumerate(calls)]
    return result


def _with_results_after_calls(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Moves a system message that stands before a tool's result to just after the results."""
    ordered: list[ChatMessage] = []
    waiting: list[ChatMessage] = []
    for message in messages:
        if message["role"] == "system" and ordered and ordered[-1]["role"] in ("assistant", "tool"):
            waiting.append(message)
        elif message["role"] == "tool":
            ordered.append(message)
        else:
            ordered += [*waiting, message]
            waiting = []
    return ordered + waiting


def _call(call: Any, subject: str) -> ChatMessage:
    match call:
        case {"function": Mapping() as function}:
            pass
        case {"custom": Mapping() as custom}:  # a tool that takes free text
            function = {"name": custom.get("name"), "arguments": {"input": custom.get("input") or ""}}
        case {"name": str(name)}:
            function = {"name": name, "arguments": call.get("arguments") or call.get("args")}
        case _:
            raise ValueError(f"{subject} needs a function with a name.")
    repaired = {"name": str(function.get("name") or ""), "arguments": _arguments(function.get("arguments"))}
    return {"type": "function", **call, "function": {**function, **repaired}}


def _arguments(given: Any) -> Mapping[str, Any]:
    """Returns a call's arguments as an object, which templates need. Other values go under one key."""
    value = given
    for _ in range(2):  # some clients encode them twice
        if isinstance(value, str):
            value = _parsed(value) if value.strip() else None
    if isinstance(value, Mapping):
        return value
    return {} if value in (None, []) else {"arguments": value}


def _parsed(text: str) -> Any:
    """Parses JSON that may be badly escaped or cut off. Returns the text itself if it is beyond repair."""
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        escaped = _STRAY_BACKSLASH.sub(lambda found: found[1] or "\\\\", _CUT_ESCAPE.sub(r"\1", text))
    try:
        return json.loads(escaped, strict=False)
    except json.JSONDecodeError as error:
        # The partial parser ignores what follows a value, so it gets only texts that end too soon.
        near_end = error.msg.startswith("Unterminated") or _LEFT_OF_A_WORD.fullmatch(escaped, error.pos)
        is_cut = near_end and error.msg != "Extra data"
    except (ValueError, RecursionError):
        return text
    try:
        partial = pydantic_core.from_json(escaped, allow_partial="trailing-strings") if is_cut else None
    except (ValueError, TypeError):  # the last, for half a surrogate pair
        return text
    return partial or text
