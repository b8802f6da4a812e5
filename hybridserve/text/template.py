"""Renders a chat with the model's template, and fits the chat to what that template can take.

Templates refuse or drop different things. To learn what this one does, a tiny chat of the same form is
rendered. How a message is fitted depends on the messages before it, so later turns keep the cached prefix.
"""

import collections
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from hybridserve.text.content import Content, joined, left_out
from hybridserve.text.escaping import unmarked
from hybridserve.text.messages import ChatMessage
from hybridserve.text.parsers.loose_json import SURROGATE
from hybridserve.utils import checks
from hybridserve.utils.cancellation import checkpoint

type ImageReader = Callable[[Any], Any | None]
"""Returns an image as the model will take it, or None if the model cannot be shown it."""

_ENDINGS = "add_generation_prompt", "continue_final_message"
"""The arguments of `apply_chat_template` that a request may set. They only choose where the prompt ends."""
_EFFORTS = "none", "minimal", "low", "medium", "high", "xhigh", "max"

_SYSTEM, _USER, _REPLY = (
    {"role": role, "content": f"(probe {role})"} for role in ("system", "user", "assistant")
)
_LATE = {"role": "system", "content": "(probe late)"}
_NEXT_USER = {"role": "user", "content": "(probe next)"}
_FUNCTION = {"name": "probe_function", "arguments": {"probe_argument": "x"}}
_CALL = _REPLY | {
    "reasoning_content": "(probe reasoning)",
    "tool_calls": [{"id": "probe0001", "type": "function", "function": _FUNCTION}],
}
_RESULT = {"role": "tool", "tool_call_id": "probe0001", "content": "(probe result)"}


class ChatTemplate:
    """A tokenizer's chat template, with one request's tools and variables fitted to it."""

    def __init__(self, tokenizer: Any, tools: Any, template_kwargs: Mapping[str, Any] | None) -> None:
        self._tokenizer = tokenizer
        self.variables = _checked_variables(tokenizer, template_kwargs)
        self.tools = [_without_nulls(tool) for tool in tools] if tools else None
        self._probe_tools = [_completed({"function": {"name": "f"}})] if tools else None
        self._takes_images_from = functools.cache(self._probe_images)
        self._takes_two = functools.cache(self._probe_two)
        self._fit_effort()
        self._fit_tools()

    def render(self, messages: list[ChatMessage], tools: Any, variables: Mapping[str, Any]) -> str:
        """Raises ValueError if the template refuses the chat."""
        checkpoint()
        try:
            # transformers renders in Jinja's immutable sandbox.
            text = self._tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **variables)
        except Exception as error:  # a template is the checkpoint's own program, and can raise anything
            cause = _well_formed(" ".join(unmarked(str(error)).split()).rstrip("."))
            raise ValueError(f"The chat template refused these messages ({cause}).") from error
        return _well_formed(text)

    def fitted(self, messages: list[ChatMessage], read: ImageReader) -> tuple[list[ChatMessage], list[Any]]:
        """Returns normalised messages as the template takes them, and their images in order."""
        leading = next((i for i, m in enumerate(messages) if m["role"] != "system"), len(messages))
        system = [_merged(messages[:leading])] if leading else []
        # A bad image is an error only if a user sent it, so this goes by the role that it came with.
        turns = [self._with_readable_images(message, read) for message in messages[leading:]]
        turns = self._with_user_first(self._with_late_system_placed(turns))
        turns = self._with_named_calls(self._with_last_call_answered(self._with_roles_alternating(turns)))
        images: list[Any] = []
        system = [self._with_readable_images(message, read) for message in system]
        return [self._with_placeholders(message, images) for message in system + turns], images

    # The request's variables and tools.

    def _fit_effort(self) -> None:
        """Replaces a `reasoning_effort` that the template refuses by the nearest, or the higher of two."""
        if (asked := self.variables.get("reasoning_effort")) in _EFFORTS:
            level = _EFFORTS.index(asked) + 0.1
            nearest = sorted(_EFFORTS, key=lambda effort: abs(_EFFORTS.index(effort) - level))
            taken = (effort for effort in nearest if self._probe([_USER], reasoning_effort=effort))
            self.variables["reasoning_effort"] = next(taken, asked)

    def _fit_tools(self) -> None:
        """Writes out what the tools' definitions omit, if the template needs that."""
        if not self.tools:
            return
        complete = list(map(_completed, self.tools))
        pairs = zip(self.tools, complete, strict=True)
        brief = [tool for tool, whole in pairs if tool["function"] != whole["function"]]
        if brief and not self._probe([_USER], brief):
            self.tools = complete

    # The messages.

    def _with_late_system_placed(self, turns: list[ChatMessage]) -> list[ChatMessage]:
        """Gives each later system message a role that keeps it in place, and so keeps the cached prefix."""
        runs: list[list[ChatMessage]] = []
        after_system = False
        for message in turns:
            previous = runs[-1][0]["role"] if runs else None
            if is_system := message["role"] == "system":
                role = self._role_after_result if previous == "tool" else self._role_of_late_system
                message = message | {"role": role}
            # It joins the user's message beside it, or the result before it, rather than open another turn.
            joins = is_system or (after_system and previous == "user")
            if joins and message["role"] == previous != "system":
                runs[-1].append(message)
            else:
                runs.append([message])
            after_system = is_system
        return list(map(_merged, runs))

    def _with_user_first(self, turns: list[ChatMessage]) -> list[ChatMessage]:
        """Opens the chat with an empty user message, if the model has had to answer without one."""
        opening = list(itertools.takewhile(lambda message: not _is_query(message), turns))
        # A mere greeting before the user's first message was written by the client, and needs no question.
        answered = len(opening) == len(turns) or any(
            m["role"] != "assistant" or m.get("tool_calls") or m.get("reasoning_content") for m in opening
        )
        # Templates that put results in a user's turn open it only after some other message.
        starts_with_result = bool(turns) and turns[0]["role"] == "tool"
        if starts_with_result or (answered and not self._probe([_SYSTEM]) and self._probe([_SYSTEM, _USER])):
            return [{"role": "user", "content": ""}, *turns]
        return turns

    def _with_roles_alternating(self, turns: list[ChatMessage]) -> list[ChatMessage]:
        """Joins consecutive messages of the user, or of the assistant, if the template refuses them."""
        result: list[ChatMessage] = []
        for role, group in itertools.groupby(turns, lambda message: message["role"]):
            run = list(group)
            joins = len(run) > 1 and role in ("user", "assistant") and not self._takes_two(role)
            result += [_merged(run)] if joins else run
        return result

    def _with_last_call_answered(self, turns: list[ChatMessage]) -> list[ChatMessage]:
        """Gives a final call an empty result, if the template would drop a call that has none."""
        calls = turns[-1].get("tool_calls") if turns and self.variables["add_generation_prompt"] else None
        if not calls or "probe_argument" in self._probe([_USER, _CALL]):
            return turns
        return turns + [{"role": "tool", "tool_call_id": call.get("id"), "content": ""} for call in calls]

    def _with_named_calls(self, turns: list[ChatMessage]) -> list[ChatMessage]:
        """Gives every call and result an id. It names the function, if the template shows only ids."""
        result, numbers = [], itertools.count()
        new_ids: dict[str, str] = {}
        in_order: collections.deque[str] = collections.deque()  # for results that have no id
        for message in turns:
            if message["role"] == "tool":
                following = in_order.popleft() if in_order else ""
                given = str(message.get("tool_call_id") or "")
                message = message | {"tool_call_id": new_ids.get(given, given) if given else following}
            if calls := message.get("tool_calls"):
                ids = [self._call_id(call, next(numbers)) for call in calls]
                pairs, in_order = list(zip(calls, ids, strict=True)), collections.deque(ids)
                new_ids |= {str(call.get("id")): new for call, new in pairs}
                message = message | {"tool_calls": [call | {"id": new} for call, new in pairs]}
            result.append(message)
        return result

    def _call_id(self, call: ChatMessage, number: int) -> str:
        given, start = str(call.get("id") or ""), f"functions.{call['function']['name']}:"
        if not given.startswith(start) and self._shows_only_ids:
            return f"{start}{number}"
        return given or f"call{number:05}"

    def _with_readable_images(self, message: ChatMessage, read: ImageReader) -> ChatMessage:
        if message["role"] == "user" or isinstance(message["content"], str):
            return message

        def content_of(part: dict[str, Any]) -> Content:
            if "text" in part:
                return part["text"]
            return (
                left_out("An image") if (image := read(part["image"])) is None else [part | {"image": image}]
            )

        return message | {"content": joined(map(content_of, message["content"]))}

    def _with_placeholders(self, message: ChatMessage, images: list[Any]) -> ChatMessage:
        """Moves the message's images to the list, or leaves them out if the template takes none there."""
        if isinstance(parts := message["content"], str):
            return message
        if not self._takes_images_from(message["role"]):
            if message["role"] == "user":
                raise ValueError("This model's chat template takes only text, and no images.")
            return self._with_readable_images(message, lambda image: None)
        images += [part["image"] for part in parts if "image" in part]
        return message | {"content": [part if "text" in part else {"type": "image"} for part in parts]}

    # What the template does.

    @functools.cached_property
    def _role_of_late_system(self) -> str:
        """Some templates refuse, drop or move a later system message."""
        messages = [_SYSTEM, _USER, _REPLY, _LATE, _NEXT_USER]
        places = list(map(self._probe(messages).find, (message["content"] for message in messages)))
        return "system" if -1 not in places and places == sorted(places) else "user"

    @functools.cached_property
    def _role_after_result(self) -> str:
        """Many templates end the tool loop at a user's message, and then drop the loop's reasoning."""
        loop, role = [_SYSTEM, _USER, _CALL, _RESULT], self._role_of_late_system
        before, found, _ = self._probe(loop).partition(_RESULT["content"])
        after = self._probe([*loop, _LATE | {"role": role}])
        return (
            role if not found or (after.startswith(before + found) and _LATE["content"] in after) else "tool"
        )

    @functools.cached_property
    def _shows_only_ids(self) -> bool:
        text = self._probe([_USER, _CALL, _RESULT])
        return "probe0001" in text and "probe_function" not in text

    def _probe_two(self, role: str) -> bool:
        turns = [_USER, _USER] if role == "user" else [_USER, _REPLY, _REPLY, _USER]
        return bool(self._probe(turns)) or not self._probe([_USER])

    def _probe_images(self, role: str) -> bool:
        """A template for text alone raises on a list of parts, prints the list, or skips its images."""
        text = {"type": "text", "text": "(probe text)"}
        before: Any = {"assistant": [_USER], "tool": [_USER, _CALL]}.get(role, [])
        after = [_NEXT_USER] if role in ("system", "assistant") else []
        plain, shown = (
            self._probe([*before, _RESULT | {"role": role, "content": parts}, *after])
            for parts in ([text], [{"type": "image"}, text])
        )
        return shown not in ("", plain) and str(text) not in shown

    def _probe(self, messages: list[Any], tools: Any = None, **variables: Any) -> str:
        """Renders a tiny chat. Returns "" if the template refuses it."""
        variables = (
            self.variables | {"add_generation_prompt": True, "continue_final_message": False} | variables
        )
        try:
            return self.render(messages, tools or self._probe_tools, variables)
        except ValueError:
            return ""


def with_ending(template_kwargs: Any, add_generation_prompt: Any, continue_final_message: Any) -> Any:
    """Adds the arguments that say where a prompt ends to `chat_template_kwargs`, which win, as in vLLM."""
    if not isinstance(template_kwargs, Mapping | None):
        return template_kwargs  # to be refused with the chat
    ending = {} if add_generation_prompt is None else {"add_generation_prompt": add_generation_prompt}
    if continue_final_message is not False:
        ending["continue_final_message"] = continue_final_message
    return {**ending, **(template_kwargs or {})}


def _checked_variables(tokenizer: Any, given: Any) -> dict[str, Any]:
    """Checks `chat_template_kwargs`, which must not override arguments of `apply_chat_template`."""
    if not isinstance(given, Mapping | None):
        raise ValueError("chat_template_kwargs must be a dict.")
    reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages", "conversations"}
    for name, value in (given or {}).items():
        if name in _ENDINGS:
            checks.flag(name, value)
        elif name in reserved:
            raise ValueError(
                f"chat_template_kwargs holds the template's own variables, and cannot set {name}."
            )
    return {"add_generation_prompt": not (given or {}).get("continue_final_message"), **(given or {})}


def _well_formed(text: str) -> str:
    """Writes U+FFFD for half a surrogate pair, which JavaScript leaves where it cuts a string in an emoji."""
    if text.isascii() or not SURROGATE.search(text):
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _is_query(message: ChatMessage) -> bool:
    """Whether a user wrote this. To Qwen's templates, a user's message in these tags is a tool's result."""
    text = message["content"].strip() if isinstance(message["content"], str) else ""
    is_result = text.startswith("<tool_response>") and text.endswith("</tool_response>")
    return message["role"] == "user" and not is_result


def _merged(run: list[ChatMessage]) -> ChatMessage:
    """Joins messages of one role into one."""
    if len(run) == 1:
        return run[0]

    def values(name: str) -> Iterator[Any]:
        return (message[name] for message in run if message.get(name))

    merged = run[0] | {"content": joined(values("content"), "\n\n")}
    if reasoning := "\n\n".join(values("reasoning_content")):
        merged |= {"reasoning_content": reasoning, "reasoning": reasoning}
    if calls := [call for each in values("tool_calls") for call in each]:
        merged["tool_calls"] = calls
    return merged


def _without_nulls(tool: Mapping[str, Any]) -> dict[str, Any]:
    """Drops a null description or parameters, which templates would print as None."""
    items = tool["function"].items()
    kept = {
        key: value for key, value in items if value is not None or key not in ("description", "parameters")
    }
    return {**tool, "function": kept}


def _completed(tool: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a tool with a description and properties, and with an object for each property's schema."""
    function = tool["function"]
    parameters = given if isinstance(given := function.get("parameters"), Mapping) else {}
    properties = given if isinstance(given := parameters.get("properties"), Mapping) else {}
    allowed: dict[str, Any] = {
        name: {} if schema is True else schema for name, schema in properties.items() if schema is not False
    }
    whole = {
        "description": function.get("description", ""),
        "parameters": {"type": "object", **parameters, "properties": allowed},
    }
    return {"type": "function", **tool, "function": {**function, **whole}}
