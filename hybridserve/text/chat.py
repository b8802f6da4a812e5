"""Checks a chat's messages and renders them to tokens with the chat template.

It also finds the snapshot hints: the positions from which the conversation's next turn will probably resume.
A template may rewrite earlier turns, so they are found by rendering likely next turns and comparing.
"""

import bisect
import inspect
import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from hybridserve.cache.allocation import MOST_EXTRAS, SnapshotHints
from hybridserve.cache.tree import common_length
from hybridserve.text.escaping import escaper_for, unmarked
from hybridserve.text.lengths import LengthGuard
from hybridserve.text.parsers.reply import functions_of
from hybridserve.utils import checks
from hybridserve.utils.cancellation import checkpoint

type ChatMessage = dict[str, Any]
type Content = str | list[dict[str, str]]
"""A message's content. It is a list only if it has images, since text-only templates expect a string."""

_TEXT_PARTS = "text", "input_text", "output_text"
_IMAGE_FIELDS = {
    "image_url": ("image_url",),
    "input_image": ("image_url",),
    "image_pil": ("image_pil",),
    "image": ("image", "url"),
}
"""The fields that may hold the image, for each type of part."""
_ROLES = "system", "developer", "user", "assistant", "tool"
_ENDINGS = "add_generation_prompt", "continue_final_message"
"""The arguments of `apply_chat_template` that a request may set. They only choose where the prompt ends."""
_TOKEN_VARIABLES = "bos_token", "eos_token"
"""Template variables that name special tokens, and so are not escaped."""
_NEARBY_TOKENS, _NEARBY_CHARACTERS = 8, 32
"""How far around a difference in the text its tokens can change."""


class RenderedChat(NamedTuple):
    text: str
    tokens: list[int]
    hints: SnapshotHints


class Chat:
    """One chat, rendered and tokenised. Raises ValueError if its messages or tools are invalid."""

    def __init__(
        self,
        tokenizer: Any,
        messages: Any,
        tools: Any,
        template_kwargs: Mapping[str, Any] | None,
        guard: LengthGuard | None = None,
    ) -> None:
        require_template(tokenizer)
        functions_of(tools)  # or the template would trip over a bad one, and blame the messages
        self._tokenizer, self._tools = tokenizer, tools or None
        self._variables = _template_variables(tokenizer, template_kwargs)
        self._escaper, self._escapes = escaper_for(tokenizer), False
        self._messages = _normalised(messages, self._takes_late_system)
        self.images = [source_of(part) for part in image_parts(messages)]
        """The images, not yet decoded. Each has one placeholder token in the prompt."""
        if self.images:
            self._require_image_parts()
        self._text = require_unicode(self._render(self._messages))
        if guard:
            guard.check(self._text)
        marked = self._render_marked(self._messages)
        if self._escaper.has_typed_tokens(self._text, marked):
            self._text, self._escapes = self._escaper.escaped(marked), True
            if guard:  # as text, a special token is several
                guard.check(self._text, self._escaper.backend)
        self._encoding = self._encode(self._text)

    @property
    def length(self) -> int:
        return len(self._encoding)

    def rendered(self, *, with_hints: bool) -> RenderedChat:
        hints = self._snapshot_hints() if with_hints else SnapshotHints()
        return RenderedChat(unmarked(self._text), self._encoding.ids, hints)

    def _require_image_parts(self) -> None:
        """Refuses a text-only template clearly. Its own error on a list of parts would not mention images."""
        try:
            self._render([{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "U"}]}])
        except ValueError as error:
            if isinstance(error.__cause__, TypeError):
                raise ValueError("This model's chat template takes only text, and no images.") from error

    def _takes_late_system(self) -> bool:
        """Whether the template keeps a later system message in place. Some refuse, drop or move it."""
        roles = "system", "user", "assistant", "system", "user"
        messages = [{"role": role, "content": f"(probe {index})"} for index, role in enumerate(roles)]
        try:
            text = self._render(messages)
        except ValueError:
            return False
        places = [text.find(message["content"]) for message in messages]
        return -1 not in places and places == sorted(places)

    def _snapshot_hints(self) -> SnapshotHints:
        """Finds the system prompt's end, and how much a next user turn or tool result would share."""
        messages = self._messages
        reply = {"role": "assistant", "content": "A", "reasoning_content": "R"}
        next_user = self._common_prefix_with([*messages, reply, {"role": "user", "content": "U"}])

        preamble_end = None
        preamble = messages[: next((i for i, m in enumerate(messages) if m["role"] != "system"), 0)]
        if preamble or self._tools:
            chats = ([*preamble, {"role": "user", "content": opening}] for opening in "AB")
            preamble_end = min(self._common_prefix_with(chat) or 0 for chat in chats) or None
        next_tool = self._next_tool() if self._tools else None
        return SnapshotHints(preamble_end, next_user, next_tool, self._message_starts(len(preamble) + 1))

    def _message_starts(self, first: int) -> tuple[int, ...]:
        """Where the latest messages' texts start, from the `first` on. An edit of one would resume there.

        They are looked for in the rendered text, in order. One that the template has changed is left out.
        """
        starts, at, misses = [], 0, 0
        for index, message in enumerate(self._messages):
            if not isinstance(text := message.get("content"), str) or not (text := text.strip()):
                continue
            if (found := self._text.find(text, at)) >= 0:
                starts += [found] * (index >= first)
                at = found + len(text)
            elif (misses := misses + 1) == MOST_EXTRAS:  # each miss reads all the rest
                break
        return tuple(map(self._tokens_within, starts[-MOST_EXTRAS:]))

    def _next_tool(self) -> int | None:
        call = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {}}}
        result = {"role": "tool", "tool_call_id": call["id"], "content": "T"}
        # A client that left the reasoning out of its last call will leave it out of the next one too.
        last_call = next((m for m in reversed(self._messages) if m.get("tool_calls")), None)
        reasonings = ("",) if last_call and not last_call.get("reasoning_content") else ("", "R")
        reply = {"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": [call]}
        chats = ([*self._messages, reply | {"reasoning_content": text}, result] for text in reasonings)
        return max(self._common_prefix_with(chat) or 0 for chat in chats) or None

    def _common_prefix_with(self, messages: list[ChatMessage]) -> int | None:
        """Counts the prompt's tokens that also start that chat. Returns None if the template refuses it."""
        try:
            if self._escapes:
                other = self._escaper.escaped(self._render_marked(messages))
            else:
                other = self._render(messages)
        except ValueError:
            return None
        diverges_at = common_length(self._text, other)
        token = self._tokens_within(diverges_at)
        start = self._encoding.token_to_chars(max(token - _NEARBY_TOKENS, 0))[0]
        nearby = slice(start, diverges_at + _NEARBY_CHARACTERS)
        ours, theirs = self._encode(self._text[nearby]), self._encode(other[nearby])
        shared = common_length(ours.ids, theirs.ids)
        return self._tokens_within(min(start + (ours.offsets[shared - 1][1] if shared else 0), diverges_at))

    def _tokens_within(self, characters: int) -> int:
        tokens, span_of = range(self.length), self._encoding.token_to_chars
        return bisect.bisect_right(tokens, characters, key=lambda token: span_of(token)[1])

    def _render(self, messages: list[ChatMessage]) -> str:
        return self._apply_template(messages, self._tools, self._variables)

    def _render_marked(self, messages: list[ChatMessage]) -> str:
        """Renders the chat with marks in the user's strings. See `escaping`."""
        escaper = self._escaper
        try:
            variables = {
                name: value if name in _TOKEN_VARIABLES else escaper.marked(value)
                for name, value in self._variables.items()
            }
            marked, tools = list(map(escaper.marked_message, messages)), escaper.marked(self._tools)
        except RecursionError:
            raise ValueError("The chat's messages or tools are nested too deeply.") from None
        return self._apply_template(marked, tools, variables)

    def _apply_template(self, messages: list[ChatMessage], tools: Any, variables: Mapping[str, Any]) -> str:
        checkpoint()
        try:
            # transformers renders in Jinja's immutable sandbox.
            return self._tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **variables)
        except Exception as error:  # a template is the checkpoint's own program, and can raise anything
            cause = " ".join(unmarked(str(error)).split()).rstrip(".")
            raise ValueError(f"The chat template refused these messages ({cause}).") from error

    def _encode(self, text: str) -> Any:
        """Tokenises with `encode_batch`, which releases the GIL, so a huge prompt stalls no other thread."""
        checkpoint()
        backend = self._escaper.backend if self._escapes else self._tokenizer.backend_tokenizer
        return backend.encode_batch([text], add_special_tokens=False)[0]


def require_template(tokenizer: Any | None) -> None:
    if tokenizer is None or not tokenizer.chat_template:
        raise ValueError("This checkpoint has no chat template, so it takes only raw prompts.")


def require_unicode(text: str) -> str:
    try:
        if not text.isascii():  # which is known without reading a huge text
            text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"The prompt has an invalid character at position {error.start}.") from error
    return text


def _template_variables(tokenizer: Any, given: Any) -> dict[str, Any]:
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


def _normalised(messages: Any, takes_late_system: Callable[[], bool]) -> list[ChatMessage]:
    """Checks the messages, and puts them in the form that templates expect.

    Leading system messages are joined. A later one becomes a user message, unless the template takes it:
    moving it to the front would change the prompt from its start, and the prefix cache would miss.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError("A chat must be a non-empty list of messages.")
    given = [_message(message, index) for index, message in enumerate(messages)]
    leading = next((i for i, message in enumerate(given) if message["role"] != "system"), len(given))
    runs = [given[:leading]] if leading else []
    if all(message["role"] != "system" for message in given[leading:]) or takes_late_system():
        return [*map(_merged, runs), *given[leading:]]
    for index in range(leading, len(given)):
        # It joins the user's message beside it, since some templates insist that roles alternate.
        pair = {message["role"] for message in given[index - 1 : index + 1]}
        if index > leading and pair in ({"system"}, {"system", "user"}):
            runs[-1].append(given[index])
        else:
            runs.append([given[index]])
    merged = [_merged(run) for run in runs]
    return [{**m, "role": "user"} if i and m["role"] == "system" else m for i, m in enumerate(merged)]


def _merged(run: list[ChatMessage]) -> ChatMessage:
    return {**run[0], "content": _joined([message["content"] for message in run], "\n\n")}


def _message(message: Any, index: int) -> ChatMessage:
    if not isinstance(message, Mapping) or message.get("role") not in _ROLES:
        raise ValueError(f"Message {index} must be a dict whose role is one of {', '.join(_ROLES)}.")
    # Templates ask whether a key is there, and clients send null for what is not.
    result = {key: value for key, value in message.items() if value is not None}
    result["content"] = _content_of(message, index)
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


def _call(call: Any, subject: str) -> ChatMessage:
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


def _content_of(message: Mapping[str, Any], index: int) -> Content:
    """Returns a message's content for the template, with an empty part in place of each image."""
    content = message.get("content")
    if isinstance(content, str) or (content is None and message["role"] == "assistant"):
        return content or ""
    if not isinstance(content, list | tuple) or not all(isinstance(part, Mapping) for part in content):
        raise ValueError(f"The content of message {index} must be a string or a list of parts.")
    return _joined([_part_content(part, index) for part in content], "")


def _joined(contents: Sequence[Content], separator: str) -> Content:
    """Joins contents into one, merging adjacent text."""
    pieces: list[Any] = []  # strings, and the parts that stand for images
    for index, content in enumerate(contents):
        pieces.append(separator if index else "")
        pieces += [content] if isinstance(content, str) else [part.get("text", part) for part in content]
    if all(isinstance(piece, str) for piece in pieces):
        return "".join(pieces)
    parts: list[dict[str, str]] = []
    for is_text, run in itertools.groupby(pieces, lambda piece: isinstance(piece, str)):
        if not is_text:
            parts += run
        elif text := "".join(run):
            parts.append({"type": "text", "text": text})
    return parts


def image_parts(messages: Sequence[Any]) -> Iterator[Any]:
    """Yields the parts that hold an image, in order. It skips malformed ones, which `_content_of` refuses."""
    for message in messages:
        content = message.get("content") if isinstance(message, Mapping) else None
        for part in content if isinstance(content, list | tuple) else ():
            if isinstance(part, Mapping) and source_of(part) is not None:
                yield part


def source_of(part: Mapping[str, Any]) -> Any | None:
    """Returns the part's image as the user gave it, or None."""
    for field in _IMAGE_FIELDS.get(str(part.get("type")), ()):
        if (source := part.get(field)) is not None:
            return source.get("url") if isinstance(source, Mapping) else source
    return None


def _part_content(part: Mapping[str, Any], index: int) -> Content:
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
