"""Translates Anthropic's system prompt and messages into chat form.

A message is translated without a look at later ones, so a longer conversation starts with the same chat.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from hybridserve.server.anthropic_api.content import arguments_of, reasoning_of
from hybridserve.server.anthropic_api.fields import Message
from hybridserve.server.anthropic_api.tools import Toolbox
from hybridserve.server.protocol import Json, warn_once
from hybridserve.text.content import left_out
from hybridserve.utils.cancellation import checkpoint

type _Blocks = Iterable[tuple[Json, str]]
"""Content blocks, each with its place in the body, such as `messages.2.content.0`."""

_NEEDS = {
    "text": "a text",
    "image": "a source of type base64 or url",
    "document": "a source",
    "thinking": "its thinking, in an assistant's message",
    "tool_use": "an id, a name and an input, in an assistant's message",
    "tool_result": "a tool_use_id, in a user's message",
    "tool_reference": "a tool_name",
    "tool_addition": "a tool",
    "tool_removal": "a tool",
}
_UNREADABLE = "type", "cache_control", "citations", "encrypted_content", "encrypted_stdout"


def chat_of(system: Any, messages: list[Message], toolbox: Toolbox) -> list[Json]:
    """Returns the chat, and loads and removes the tools that its messages say to."""
    chat = list(_system(_blocks(system, "system"), toolbox))
    # Anthropic takes consecutive messages of one role as one.
    for role, run in itertools.groupby(enumerate(messages), lambda each: each[1].role):
        checkpoint()
        blocks = (block for i, each in run for block in _blocks(each.content, f"messages.{i}.content"))
        chat += {"system": _system, "user": _user, "assistant": _assistant}[role](blocks, toolbox)
    return chat


def is_prefill(message: Json) -> bool:
    """Whether this message, as the chat's last, is the start of the reply."""
    return message["role"] == "assistant" and bool(message["content"]) and "tool_calls" not in message


def _system(blocks: _Blocks, toolbox: Toolbox) -> Iterator[Json]:
    if parts := list(_parts(blocks, toolbox)):
        yield {"role": "system", "content": parts}


def _user(blocks: _Blocks, toolbox: Toolbox) -> Iterator[Json]:
    results: list[Json] = []
    parts: list[Json] = []
    for block, place in blocks:
        match block:
            case {"type": "tool_result", "tool_use_id": str()}:
                results.append(_result(block, place, toolbox))
            case _:
                parts += _parts([(block, place)], toolbox)
    if results and all(part.get("text", "").startswith("<system-reminder>") for part in parts):
        # As a user's turn, they would end the tool loop, and many templates then drop its reasoning.
        results[-1]["content"] += parts
    else:
        results.append({"role": "user", "content": parts})
    yield from results


def _assistant(blocks: _Blocks, toolbox: Toolbox) -> Iterator[Json]:
    """A hosted tool's result lies within the assistant's message, and so divides it."""
    text: list[str] = []
    reasoning: list[str] = []
    calls: list[Json] = []

    def message_so_far() -> Iterator[Json]:
        fields = {"reasoning_content": "".join(reasoning), "tool_calls": list(calls)}
        if any(text) or any(fields.values()):
            yield {"role": "assistant", "content": "".join(text)} | {k: v for k, v in fields.items() if v}
        for each in text, reasoning, calls:
            each.clear()

    for block, place in blocks:
        match block:
            case {"type": "text", "text": str(piece)} | {"type": "compaction", "content": str(piece)}:
                text.append(piece)
            case {"type": "thinking", "thinking": str()}:
                reasoning.append(reasoning_of(block))
            case {"type": "redacted_thinking"}:
                pass  # only Anthropic can read it
            case {"type": kind, "id": str(call_id), "name": str(name)} if kind.endswith("tool_use"):
                function = {"name": name, "arguments": arguments_of(block)}
                calls.append({"id": call_id, "type": "function", "function": function})
            case {"type": kind, "tool_use_id": str()} if kind.endswith("_tool_result"):
                yield from message_so_far()
                yield _result(block, place, toolbox)
            case _:
                _refuse_or_leave_out(block, place)
    yield from message_so_far()


def _result(block: Json, place: str, toolbox: Toolbox) -> Json:
    parts = _text("Error:") if block.get("is_error") or block.get("status") == "failed" else []
    parts += _result_parts(block.get("content"), f"{place}.content", toolbox)
    return {"role": "tool", "tool_call_id": block["tool_use_id"], "content": parts}


def _result_parts(value: Any, place: str, toolbox: Toolbox, label: str = "") -> Iterator[Json]:
    """Each hosted tool has results of its own shape. Their fields are shown one to a line."""
    match value:
        case {"type": "text" | "image" | "document" | "tool_reference" as kind}:
            try:
                yield from _parts([(value, place)], toolbox)
            except ValueError:  # the client would send the tool's result again with every turn
                yield from _text(left_out(f"A malformed {kind} block"))
        case dict():
            for name, each in value.items():
                if name not in _UNREADABLE:
                    yield from _result_parts(each, f"{place}.{name[:40]}", toolbox, f"{name}: ")
        case list():
            for index, each in enumerate(value):
                yield from _result_parts(each, f"{place}.{index}", toolbox)
        case _ if value not in (None, ""):
            yield from _text(f"{label}{value}")


def _parts(blocks: _Blocks, toolbox: Toolbox) -> Iterator[Json]:
    for block, place in blocks:
        match block:
            case {"type": "text", "text": str(text)}:
                yield from _text(text)
            case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
                # The decoder goes by the file's own bytes, since clients do get media_type wrong.
                yield {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
            case {"type": "image", "source": {"type": "url", "url": str(url)}}:
                yield {"type": "image_url", "image_url": {"url": url}}
            case {"type": "image", "source": {"type": "file"}}:
                yield from _text(left_out("An image"))  # only Anthropic has the file
            case {"type": "document", "source": dict(source)}:
                yield from _result_parts(
                    {key: block.get(key) for key in ("title", "context")}, place, toolbox
                )
                if source.get("type") == "content":
                    yield from _parts(_blocks(source.get("content"), f"{place}.source.content"), toolbox)
                else:
                    yield {"type": "document", "source": source}
            case {"type": "search_result"}:
                yield from _result_parts(block, place, toolbox)
            case {"type": "tool_reference", "tool_name": str(name)}:
                yield from _text(toolbox.load(name))
            case {"type": "tool_addition", "tool": {"type": "tool_reference", "name": str(name)}}:
                yield from _text(toolbox.load(name))
            case {"type": "tool_addition", "tool": {"definition": definition}}:
                yield from _text(toolbox.define(definition, f"{place}.tool.definition"))
            case {"type": "tool_removal", "tool": {"type": "tool_reference", "name": str(name)}}:
                yield from _text(toolbox.remove(name))
            case {"type": "tool_addition" | "tool_removal", "tool": {"server_name": _}}:
                pass  # a hosted MCP server's
            case _:
                _refuse_or_leave_out(block, place)


def _blocks(content: Any, place: str) -> _Blocks:
    if isinstance(content, str):
        content = _text(content)
    if not isinstance(content, list | None):
        raise ValueError(f"{place} should be a string or a list of blocks.")
    for index, block in enumerate(content or ()):
        if not (isinstance(block, dict) and isinstance(block.get("type"), str)):
            raise ValueError(f"{place}.{index} should be an object with a type.")
        yield block, f"{place}.{index}"


def _text(text: str) -> list[Json]:
    return [{"type": "text", "text": text}] if text else []


def _refuse_or_leave_out(block: Json, place: str) -> None:
    """Refuses a malformed block. The list of types is open, so an unknown one is served."""
    if (kind := block["type"]) in _NEEDS:
        raise ValueError(f"{place} is a block of type {kind!r}, which needs {_NEEDS[kind]}.")
    warn_once(f"Requests have a block of type {kind[:80]!r}, which is left out of the prompt.")
