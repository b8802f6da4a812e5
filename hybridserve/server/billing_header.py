"""Drops the line that starts Claude Code's system prompt. Gateways pass it on to OpenAI's routes too.

It differs between conversations, so no prefix after it could be shared.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

_HEADER = re.compile(r"x-anthropic-billing-header:.*\n*")


def without_billing_header(messages: Sequence[Any]) -> list[Any]:
    """Returns the chat without that line, or a message that held nothing else. It need not be valid."""
    return [kept for message in messages for kept in _cleaned(message)]


def _cleaned(message: Any) -> Iterator[Any]:
    match message:
        case {"role": "system" | "developer", "content": str() | [_, *_] as content} if content:
            if kept := _text(content) if isinstance(content, str) else list(_parts(content)):
                yield message | {"content": kept}
        case _:
            yield message


def _parts(parts: Sequence[Any]) -> Iterator[Any]:
    for part in parts:
        match part:
            case {"text": str(text)} if _HEADER.match(text):
                if rest := _text(text):
                    yield part | {"text": rest}
            case _:
                yield part


def _text(text: str) -> str:
    return text[header.end() :] if (header := _HEADER.match(text)) else text
