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
    """Starts a tool call, as soon as its name is known. Calls never interleave."""

    index: int
    id: str
    name: str


@dataclasses.dataclass(slots=True)
class CallArguments:
    """More of a call's arguments. They start with `{`, and only a whole call gets the last `}`."""

    index: int
    text: str


@dataclasses.dataclass(slots=True)
class CallEnd:
    """Ends a whole call, whose pieces join to a JSON object.

    A call without one was cut off or is beyond repair. It keeps its partial arguments, ends at the next
    event of another kind, and makes the reply finish with "length".
    """

    index: int


@dataclasses.dataclass(slots=True)
class Finish:
    """The last event of every reply."""

    reason: FinishReason
    stop_reason: int | str | None
    num_reasoning_tokens: int


type ReplyEvent = ReasoningDelta | TextDelta | CallStart | CallArguments | CallEnd | Finish
