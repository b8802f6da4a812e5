"""Turns OpenAI's spellings of a chat's messages into the one form that chat templates expect."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

type Content = str | list[dict[str, str]]
"""A list only where there are images, since a template for text alone expects a string."""

_TEXT_PARTS = "text", "input_text", "output_text"
_IMAGE_FIELDS = {
    "image_url": ("image_url",),
    "input_image": ("image_url",),
    "image_pil": ("image_pil",),
    "image": ("image", "url"),
}
"""By a part's type, where its image may be."""


def content_of(message: Mapping[str, Any], index: int) -> Content:
    """The template is told where the images are, and never sees them."""
    content = message.get("content")
    if isinstance(content, str) or (content is None and message["role"] == "assistant"):
        return content or ""
    if not isinstance(content, list | tuple) or not all(isinstance(part, Mapping) for part in content):
        raise ValueError(f"The content of message {index} must be a string or a list of parts.")
    return joined([_piece(part, index) for part in content], "")


def joined(contents: Sequence[Content], separator: str) -> Content:
    parts: list[dict[str, str]] = []
    texts: list[str] = []

    def end_text() -> None:
        if text := "".join(texts):
            parts.append({"type": "text", "text": text})
        texts.clear()

    for index, content in enumerate(contents):
        texts.append(separator if index else "")
        for part in [{"text": content}] if isinstance(content, str) else content:
            if "text" in part:
                texts.append(part["text"])
            else:
                end_text()
                parts.append(part)
    if not parts:
        return "".join(texts)
    end_text()
    return parts


def image_parts(messages: Sequence[Any]) -> Iterator[Any]:
    """In the order of the prompt. What is malformed is passed over, and left for `content_of` to refuse."""
    for message in messages:
        content = message.get("content") if isinstance(message, Mapping) else None
        for part in content if isinstance(content, list | tuple) else ():
            if isinstance(part, Mapping) and source_of(part) is not None:
                yield part


def source_of(part: Mapping[str, Any]) -> Any | None:
    """The part's image as it was given, if it has one."""
    for field in _IMAGE_FIELDS.get(str(part.get("type")), ()):
        if (source := part.get(field)) is not None:
            return source.get("url") if isinstance(source, Mapping) else source
    return None


def _piece(part: Mapping[str, Any], index: int) -> Content:
    kind = str(part.get("type", "text"))
    if kind in _TEXT_PARTS:
        if not isinstance(text := part.get("text"), str):
            raise ValueError(f"The content of message {index} has a text part whose text is not a string.")
        return text
    problem = f"Message {index} has a part of type {kind!r}"
    if kind in _IMAGE_FIELDS:
        if source_of(part) is None:
            raise ValueError(f"{problem} with no image in its field {_IMAGE_FIELDS[kind][0]!r}.")
        return [{"type": "image"}]
    for medium in "video", "audio":
        if medium in kind:
            raise ValueError(f"{problem}, and {medium} is not supported.")
    raise ValueError(f"{problem}; only text and image parts are supported.")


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
