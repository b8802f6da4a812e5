"""Reads a message's content, in any client's spelling, as text, images and reasoning."""

import base64
import functools
import itertools
import json
import urllib.parse
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from hybridserve.text.images.decoding import is_data_url
from hybridserve.utils.console import log

type Part = dict[str, Any]
type Content = str | list[Part]
"""A message's content. It is a list only if it has images, since text-only templates expect a string."""

_TEXT_FIELDS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_IMAGE_FIELDS = {
    "image_url": ("image_url",),
    "input_image": ("image_url",),
    "image_pil": ("image_pil",),
    "image": ("image", "url"),
}
"""The fields that may hold the image, for each type of part."""
_FILE_PARTS = "file", "input_file", "document"
_FILE_FIELDS = "file", "file_data", "file_id", "file_url", "source"
_MEDIA = {"video": "A video", "audio": "A recording"}
_REASONING_PARTS = "thinking", "redacted_thinking", "reasoning"
_CALL_PARTS = "tool_use", "tool_call", "function_call"
"""Some libraries repeat a message's `tool_calls` in its content, as parts of these types."""


def content_of(message: Mapping[str, Any], index: int) -> Content:
    """Returns a message's text and images.

    A person's message is refused if part of it cannot be shown. The model's and a tool's never are, since
    the client can do nothing but send them again.
    """
    content, role = message.get("content"), message["role"]
    is_record = role in ("assistant", "tool")
    if isinstance(content, str) or (content is None and (is_record or "content" in message)):
        return content or ""
    parts = _parts(content)
    if role == "tool" and parts and not any(map(_is_part, parts)):
        return as_json(content)
    if is_record:
        skipped = _REASONING_PARTS + _CALL_PARTS * bool(message.get("tool_calls"))
        shown = (part for part in parts if role == "tool" or _type_of(part) not in skipped)
        return joined(map(_recorded_part, shown))
    if not isinstance(content, list | tuple) and not _is_part(content):
        raise ValueError(f"The content of message {index} must be a string or a list of parts.")
    return joined(_checked_part(part, index) for part in parts)


def reasoning_of(message: Mapping[str, Any]) -> str:
    """Returns an assistant's reasoning, from the first field that has any, or else from its parts."""
    names = "reasoning_content", "reasoning", "thinking", "thinking_blocks", "reasoning_details"
    parts = [part for part in _parts(message.get("content")) if _type_of(part) in _REASONING_PARTS]
    return _first_text([*map(message.get, names), parts])


def joined(contents: Iterable[Content], separator: str = "\n") -> Content:
    """Joins contents into one. The separator goes between texts, and not beside an image."""
    pieces: list[Any] = []  # strings, and the parts that are images
    for content in filter(None, contents):
        pieces += [content] if isinstance(content, str) else [part.get("text", part) for part in content]
    if all(isinstance(piece, str) for piece in pieces):
        return separator.join(pieces)
    parts: list[Part] = []
    for is_text, group in itertools.groupby(pieces, lambda piece: isinstance(piece, str)):
        run = list(group)
        parts += [{"type": "text", "text": separator.join(run)}] if is_text else run
    return parts


def image_parts(messages: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
    """Yields each part that holds an image, with its message's role. The messages need not be valid."""
    for message in messages:
        for part in _parts(message.get("content")) if isinstance(message, Mapping) else ():
            if isinstance(part, Mapping) and source_of(part) is not None:
                yield message.get("role"), part


def source_of(part: Mapping[str, Any]) -> Any | None:
    """Returns the part's image as the user gave it, or None."""
    for field in _IMAGE_FIELDS.get(_type_of(part), ()):
        if (source := part.get(field)) is not None:
            return source.get("url") if isinstance(source, Mapping) else source
    return None


@functools.cache
def left_out(what: str) -> str:
    """Returns the words that tell the model of something that it is not shown. The log says so once."""
    log.warning(f"{what} in a chat cannot be shown to the model, which is told so. This is logged once.")
    return f"[{what} was left out here, because it cannot be shown to you.]"


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, skipkeys=True, default=str)


def _parts(content: Any) -> Sequence[Any]:
    return content if isinstance(content, list | tuple) else [content]


def _type_of(part: Any) -> str:
    return str(part.get("type", "text")) if isinstance(part, Mapping) else ""


def _is_part(value: Any) -> bool:
    """Whether this is a part of a message, and not data that a tool returned."""
    if not isinstance(value, Mapping):
        return isinstance(value, str)
    kind = _type_of(value)
    if kind in _TEXT_FIELDS:
        return isinstance(value.get(_TEXT_FIELDS[kind]), str) and ("type" in value or len(value) == 1)
    if kind in _FILE_PARTS:
        return any(value.get(field) for field in _FILE_FIELDS)
    is_medium = any(word in kind for word in ("image", *_MEDIA))
    return is_medium and any(value.get(field) for field in (kind, "data", "source", "url", "image_url"))


def _recorded_part(part: Any) -> Content:
    """Reads a part of the model's reply or of a tool's result. What is no known part is shown as JSON."""
    kind = _type_of(part)
    if not _is_part(part):
        return "" if kind in _TEXT_FIELDS and len(part) <= 2 and None in part.values() else as_json(part)
    if (content := _readable_part(part)) is not None:
        return content
    return left_out(next((name for word, name in _MEDIA.items() if word in kind), "An image"))


def _checked_part(part: Any, index: int) -> Content:
    if not isinstance(part, str | Mapping):
        raise ValueError(f"The content of message {index} must be a string or a list of parts.")
    if (content := _readable_part(part)) is not None:
        return content
    kind = _type_of(part)
    problem = f"Message {index} has a part of type {kind!r}"
    if kind in _TEXT_FIELDS:
        raise ValueError(f"The content of message {index} has a text part whose text is not a string.")
    if kind in _IMAGE_FIELDS:
        raise ValueError(f"{problem} with no image in its field {_IMAGE_FIELDS[kind][0]!r}.")
    for medium in _MEDIA:
        if medium in kind:
            raise ValueError(f"{problem}, and {medium} is not supported.")
    raise ValueError(f"{problem}; only text, image and file parts are supported.")


def _readable_part(part: str | Mapping[str, Any]) -> Content | None:
    if isinstance(part, str):
        return part
    kind = _type_of(part)
    if kind in _TEXT_FIELDS and isinstance(text := part.get(_TEXT_FIELDS[kind]), str):
        return text
    if kind in _FILE_PARTS:
        return _file(part)
    if kind in _REASONING_PARTS:
        return _text_in(part)
    return None if (source := source_of(part)) is None else [{"type": "image", "image": source}]


def _file(part: Mapping[str, Any]) -> str:
    """Returns a file's name and its text. Other files, and those that are only named, are left out."""
    fields = part["file"] if isinstance(part.get("file"), Mapping) else part
    match fields:
        case {"source": {"type": "text" | "content"} as source}:
            text = _first_text([source.get("data"), source.get("content")])
        case {"source": {"data": str(data)}} | {"file_data": str(data)}:
            text = _decoded(data)
        case _:
            text = left_out("A file")
    name = _first_text([fields.get("filename"), fields.get("title")])
    return f"{name}:\n{text}" if name else text


def _decoded(data: str) -> str:
    """Decodes a text file from base64 or a data: URL."""
    header, _, letters = data.partition(",") if is_data_url(data) else (";base64", "", data)
    file = urllib.parse.unquote_to_bytes(letters.encode(errors="replace"))
    try:
        text = (base64.b64decode(file + b"==") if header.endswith(";base64") else file).decode("utf-8-sig")
    except ValueError:
        return left_out("A file")
    return left_out("A file") if text.startswith("%PDF-") or "\0" in text else text


def _text_in(value: Any) -> str:
    """Returns the text of a string, a part or a list of parts. Anything else has none."""
    if isinstance(value, Mapping):
        return _first_text(map(value.get, ("thinking", "reasoning", "text", "content", "summary")))
    if isinstance(value, list | tuple):
        return "\n".join(filter(None, map(_text_in, value)))
    return value if isinstance(value, str) else ""


def _first_text(values: Iterable[Any]) -> str:
    return next(filter(None, map(_text_in, values)), "")
