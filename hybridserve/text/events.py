"""The events of a reply. Every protocol, whole or streamed, and every parsed output is a rendering of them.

They come in the order of the reply's text, and none takes back an earlier one. A raw prompt's reply has only
`TextDelta` and `Finish`.
"""

import dataclasses

from hybridserve.outputs import FinishReason


@dataclasses.dataclass(slots=True)
class ReasoningDelta:
    """More reasoning. The first is empty, and says that the reasoning has opened."""

    text: str


@dataclasses.dataclass(slots=True)
class TextDelta:
    """More of the text that is neither reasoning nor a tool call. It is never empty."""

    text: str


@dataclasses.dataclass(slots=True)
class CallStart:
    """Starts a tool call. It waits until the call is whole, since a malformed one is text instead."""

    index: int
    id: str
    name: str


@dataclasses.dataclass(slots=True)
class CallArguments:
    """A piece of a call's arguments. Joined, the pieces are a JSON object."""

    index: int
    text: str


@dataclasses.dataclass(slots=True)
class CallEnd:
    index: int


@dataclasses.dataclass(slots=True)
class Finish:
    """The last event of every reply."""

    reason: FinishReason
    stop_reason: int | str | None
    num_reasoning_tokens: int


type ReplyEvent = ReasoningDelta | TextDelta | CallStart | CallArguments | CallEnd | Finish
