"""Translates a conversation's items into chat messages.

A client sends its history again on every turn. So an item of any kind is served, or it would never recover.
"""

import base64
from collections.abc import Sequence
from typing import Any

from hybridserve.server.errors import ApiError
from hybridserve.server.protocol import Json, warn_once
from hybridserve.server.responses_api.tools import definitions_of, function_name
from hybridserve.text.content import as_json, left_out
from hybridserve.utils.cancellation import checkpoint

_PACKED = "hybridserve:"
_ROLES = "user", "assistant", "system", "developer"
_RUN_BY_CLIENT = (
    *("function_call", "custom_tool_call", "local_shell_call", "shell_call", "apply_patch_call"),
    *("computer_call", "tool_search_call", "clock_call", "video_metadata_call", "video_read_call"),
)
"""The calls whose results are items of their own. A hosted tool's call holds its result."""
_RESULT_FIELDS = "output", "outputs", "results", "error"
_BOOKKEEPING = frozenset(("type", "id", "call_id", "status", "caller", "execution", "created_by"))


def packed(reasoning: str) -> str:
    """Returns the reasoning as `encrypted_content`, which some clients send back in place of the text.

    It is only encoded, since the client gets the text too. So any replica can read it, after a restart too.
    """
    return _PACKED + base64.b64encode(reasoning.encode(errors="replace")).decode()


def kind_of(item: Json) -> Any:
    """Returns an item's type, which a message and a reference may leave out."""
    return item.get("type") or ("message" if "role" in item else "item_reference")


def reasoning_of(item: Json) -> str:
    """Returns a reasoning item's text. Of another server's, only the summary may be readable."""
    if text := _text_of(item.get("content"), ""):
        return text
    if isinstance(encoded := item.get("encrypted_content"), str) and encoded.startswith(_PACKED):
        try:
            return base64.b64decode(encoded.removeprefix(_PACKED), validate=True).decode()
        except ValueError:
            warn_once("Requests have a damaged encrypted_content, which is left out of the prompt.")
    return _text_of(item.get("summary"), "\n\n")


class History:
    """The chat that a list of items stands for, and the settings that they change."""

    def __init__(self, items: list[Json], tools: Sequence[Any] = ()) -> None:
        self.messages: list[Json] = []
        self.listed_tools = list(tools)
        """The request's tools, or else an item's first. A template needs some, to teach calls."""
        self.loaded_tools: list[Any] = []
        """The other tools that its items add."""
        self.settings: Json = {}
        """The `reasoning` and `text` that its items set."""
        self._turn: _Turn | None = None
        for item in items:
            checkpoint()
            self._add(item)
        self._end_turn()
        _leave_out_uploaded_images(self.messages)
        if items and kind_of(items[-1]) == "compaction_trigger":
            raise _unsupported("An item of type compaction_trigger")

    def _add(self, item: Json) -> None:
        match kind := kind_of(item):
            case "message" if item.get("role") not in _ROLES:
                raise ApiError(400, f"A message's role must be one of {', '.join(_ROLES)}.", param="input")
            case "message" if item["role"] == "assistant":
                self._add_reply_text(item.get("content"))
            case "message":
                self._say(item["role"], item.get("content"))
            case "reasoning":
                if self._turn and self._turn.text and not self._turn.calls:
                    self._end_turn()
                self._current_turn().reasoning.append(reasoning_of(item))
            case "agent_message":  # from another of Codex's agents
                self._say("user", _text_of(item.get("content"), "\n"))
            case "current_time_reminder":
                self._say("developer", f"The time is {item.get('current_time')}.")
            case "additional_tools" if not self.listed_tools:
                self.listed_tools += _listed(item.get("tools"))
            case "additional_tools":
                self._say("developer", self._load_tools(item))
            case "tool_search_output":
                self._add_result(item, self._load_tools(item))
            case "configuration_update":
                if item.get("tools"):
                    raise _unsupported("The tools of a configuration_update")
                self.settings |= {name: item[name] for name in ("reasoning", "text") if item.get(name)}
            case str() if kind.endswith("_call_output"):
                self._add_result(item, _result(item))
            case str() if kind.endswith("_call"):
                self._current_turn().calls.append(_call(item))
                if kind not in _RUN_BY_CLIENT:
                    self._add_result(item, _result(item))
            case str():
                warn_once(f"Requests have an item of type {kind[:80]!r}, which is left out of the prompt.")
            case _:
                raise ApiError(400, "An item's type must be a string.", param="input")

    def _load_tools(self, item: Json) -> str:
        """Returns the tools' definitions as text. In the template's list they would change the prefix."""
        self.loaded_tools += (tools := _listed(item.get("tools")))
        return f"These tools can be called from now on: {as_json(definitions_of(tools))}"

    def _add_reply_text(self, content: Any) -> None:
        if self._turn and self._turn.text and not self._turn.calls:  # only a call parts one reply's text
            self._end_turn()
        self._current_turn().text.append(_text_of(content, "\n"))

    def _add_result(self, item: Json, content: Any) -> None:
        self._say("tool", content, tool_call_id=_call_id(item))

    def _say(self, role: str, content: Any, **fields: Any) -> None:
        self._end_turn()
        self.messages.append({"role": role, "content": content, **fields})

    def _current_turn(self) -> "_Turn":
        self._turn = self._turn or _Turn()
        return self._turn

    def _end_turn(self) -> None:
        if self._turn:
            self.messages.append(self._turn.message())
        self._turn = None


class _Turn:
    """The items of one reply, which a template must get as one message to render as it was written."""

    def __init__(self) -> None:
        self.reasoning: list[str] = []
        self.text: list[str] = []
        self.calls: list[Json] = []

    def message(self) -> Json:
        fields = {"reasoning_content": "".join(self.reasoning) or None, "tool_calls": self.calls or None}
        return {"role": "assistant", "content": "".join(self.text), **fields}


def _call(item: Json) -> Json:
    """Returns a chat's call. A built-in tool's is named after its type."""
    kind, name = item["type"], item.get("name")
    if kind in ("function_call", "custom_tool_call") and not isinstance(name, str):
        raise ApiError(400, f"An item of type {kind} needs a name.", param="input")
    if kind == "custom_tool_call":
        arguments: Any = {"input": item.get("input") or ""}
    elif kind == "function_call" or "arguments" in item:
        arguments = item.get("arguments")
    else:  # "result" is a generated image
        unwanted = {*_BOOKKEEPING, *_RESULT_FIELDS, "result"}
        arguments = {field: value for field, value in item.items() if value and field not in unwanted}
    name = function_name(name if isinstance(name, str) else kind.removesuffix("_call"), item.get("namespace"))
    return {"id": _call_id(item), "type": "function", "function": {"name": name, "arguments": arguments}}


def _call_id(item: Json) -> str:
    return str(item.get("call_id") or item.get("id") or "")


def _result(item: Json) -> Any:
    """Returns a tool's result as a message's content. Where there is none, its status stands for it."""
    match result := next((item[field] for field in _RESULT_FIELDS if item.get(field) is not None), None):
        case None if item["type"] not in ("function_call_output", "custom_tool_call_output"):
            return str(item.get("status") or "completed")
        case {"type": "computer_screenshot", "image_url": str(url)}:
            return [{"type": "input_image", "image_url": url}]
    return result


def _leave_out_uploaded_images(messages: list[Json]) -> None:
    """Only OpenAI has the file that a `file_id` names. In a user's newest turn, that is an error."""
    answered = False
    for message in reversed(messages):
        answered |= message["role"] == "assistant"
        for index, part in enumerate(_listed(message["content"])):
            match part:
                case {"type": "input_image", "file_id": str()} if not part.get("image_url"):
                    if message["role"] == "user" and not answered:
                        raise _unsupported("An image's file_id")
                    message["content"][index] = {"type": "text", "text": left_out("An image")}


def _text_of(content: Any, separator: str) -> str:
    if isinstance(content, str):
        return content
    texts = (part.get("text", part.get("refusal")) for part in _listed(content) if isinstance(part, dict))
    return separator.join(text for text in texts if isinstance(text, str))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _unsupported(subject: str) -> ApiError:
    return ApiError(400, f"{subject} cannot be served here.", param="input", code="unsupported_parameter")
