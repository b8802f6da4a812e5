"""A message's content: its text, and its images in the spellings of OpenAI, vLLM and transformers."""

from collections.abc import Iterator, Mapping, Sequence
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
