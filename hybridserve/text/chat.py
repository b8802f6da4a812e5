"""Renders a chat to tokens.

It also finds the snapshot hints: the positions from which the conversation's next turn will probably resume.
A template may rewrite earlier turns, so they are found by rendering likely next turns and comparing.
"""

import bisect
from collections.abc import Mapping
from typing import Any, NamedTuple

from hybridserve.cache.allocation import MOST_EXTRAS, SnapshotHints
from hybridserve.cache.tree import common_length
from hybridserve.text.escaping import escaper_for, unmarked
from hybridserve.text.lengths import LengthGuard
from hybridserve.text.messages import ChatMessage, normalised
from hybridserve.text.parsers.shape import functions_of
from hybridserve.text.template import ChatTemplate, ImageReader
from hybridserve.text.truncation import Truncation
from hybridserve.utils.cancellation import checkpoint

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

    images: list[Any]
    """The images that the model is shown. Each has one placeholder token in the prompt."""

    def __init__(
        self,
        tokenizer: Any,
        messages: Any,
        tools: Any,
        template_kwargs: Mapping[str, Any] | None,
        guard: LengthGuard | None = None,
        read_image: ImageReader = lambda source: source,
        truncation: Truncation | None = None,
    ) -> None:
        """`read_image` gets the images that are not a user's, which are left out if it returns None.

        With a `truncation`, a long chat is not refused, and may lose some of the tokens that will be cut.
        """
        require_template(tokenizer)
        functions_of(tools)  # or the template would trip over a bad one, and blame the messages
        self._tokenizer, self._template = tokenizer, ChatTemplate(tokenizer, tools, template_kwargs)
        self._tools, self._variables = self._template.tools, self._template.variables
        self._escaper, self._escapes = escaper_for(tokenizer), False
        self._messages, self.images = self._template.fitted(normalised(messages), read_image)
        self._text = self._render(self._messages)
        if guard and not truncation:
            guard.check(self._text)
        marked = self._render_marked(self._messages)
        if self._escaper.has_typed_tokens(self._text, marked):
            self._text, self._escapes = self._escaper.escaped(marked), True
            if guard and not truncation:  # as text, a special token is several
                guard.check(self._text, self._escaper.backend)
        backend = self._escaper.backend if self._escapes else None
        text = guard.shortened(self._text, truncation, backend) if guard and truncation else self._text
        self._encoding = self._encode(text)

    @property
    def length(self) -> int:
        return len(self._encoding)

    @property
    def continued(self) -> str | None:
        """The content of the assistant's message that the reply continues, which is empty for a new one.

        It is None if the prompt ends in someone else's message.
        """
        last = self._messages[-1]
        if last["role"] != "assistant":
            return "" if self._variables["add_generation_prompt"] else None
        continues = self._variables.get("continue_final_message") and isinstance(last["content"], str)
        return last["content"] if continues else ""

    def rendered(self, *, with_hints: bool) -> RenderedChat:
        hints = self._snapshot_hints() if with_hints else SnapshotHints()
        return RenderedChat(unmarked(self._text), self._encoding.ids, hints)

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
        return self._template.render(messages, self._tools, self._variables)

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
        return self._template.render(marked, tools, variables)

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
