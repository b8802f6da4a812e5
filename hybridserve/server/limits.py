"""The limits on what a request may hold, and on how many may wait."""

import contextlib
import itertools
import json
import re
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Iterator
from typing import Any

import pydantic_core

from hybridserve.server.errors import ApiError
from hybridserve.server.options import ServerOptions

MAX_STOP_STRINGS = 256
"""Limited because each is searched for after every token, on the engine's thread."""
MAX_FIELDS = 200
"""Limited because each unknown field costs a search for the nearest name, and a line of the log."""
_MIN_VALUES, _BYTES_PER_VALUE = 1 << 18, 32
"""A body may have so many values, or one for each so many bytes of the largest body. To make a prompt takes
microseconds and hundreds of bytes for each value, and other large bodies wait meanwhile."""
_TOKEN_ID_FIELDS = "prompt", "tokens"
_SCHEMA_FIELDS = (
    *("tools", "tool_choice", "response_format", "structured_outputs"),
    *("text", "output_config", "output_format"),
)
_ESCAPES = re.compile(rb"\\(?:\\|u(?i:d[89ab]..)\\u(?i:d[c-f]..)|(u(?i:d[89a-f][0-9a-f]{2})))")
"""A backslash, a pair of surrogates, or in its group a lone one."""


def read_json(body: bytes | bytearray, options: ServerOptions) -> dict[str, Any]:
    """Parses a request's body, and checks it against the limits on depth, size and counts."""
    too_deep = f"The body nests more than {options.max_json_depth} levels deep (--max-json-depth)."
    try:  # this parser refuses invalid UTF-8, which the standard one lets through
        values = pydantic_core.from_json(_well_formed(body.removeprefix(BOM_UTF8)), allow_inf_nan=False)
    except ValueError as error:
        deep = _too_deep_to_parse(body, options.max_json_depth)
        raise ApiError(400, too_deep if deep else f"The body is not valid JSON ({error}).") from None
    if not isinstance(values, dict):
        raise ApiError(400, "The body must be a JSON object.")
    if len(values) > MAX_FIELDS:
        raise ApiError(400, f"The body must have at most {MAX_FIELDS} fields.")
    max_values = max(_MIN_VALUES, options.max_body_bytes // _BYTES_PER_VALUE)
    if _holds_more({name: each for name, each in values.items() if name not in _TOKEN_ID_FIELDS}, max_values):
        raise ApiError(400, f"The body holds more than {max_values:,} values; --max-body-bytes raises that.")
    if _depth(values) > options.max_json_depth:
        raise ApiError(400, too_deep)
    for name in _SCHEMA_FIELDS:
        if name in values:
            check_schema_size(name, values[name], options)
    if isinstance(stop := values.get("stop"), list) and len(stop) > MAX_STOP_STRINGS:
        raise ApiError(400, f"stop must hold at most {MAX_STOP_STRINGS} strings.", param="stop")
    return values


def check_schema_size(name: str, value: Any, options: ServerOptions) -> None:
    if (size := len(pydantic_core.to_json(value))) > options.max_schema_bytes:
        limit = f"the limit is {options.max_schema_bytes:,} (--max-schema-bytes)"
        raise ApiError(400, f"{name} takes {size:,} bytes, and {limit}.", param=name)


def _well_formed(body: bytes | bytearray) -> bytes | bytearray:
    """Writes U+FFFD for each lone surrogate, which JavaScript leaves where it cuts a string in an emoji."""
    if b"\\ud" not in body and b"\\uD" not in body:
        return body
    return _ESCAPES.sub(lambda escape: rb"\ufffd" if escape[1] else escape[0], body)


def _too_deep_to_parse(body: bytes | bytearray, max_depth: int) -> bool:
    """Asks the standard parser, since pydantic's raises one type for depth and for bad syntax."""
    try:
        return _depth(json.loads(body)) > max_depth
    except RecursionError:
        return True
    except ValueError:
        return False


def _holds_more(root: Any, max_values: int) -> bool:
    counts = itertools.accumulate(sum(map(len, level)) for level in _levels(root))
    return any(count > max_values for count in counts)


def _depth(root: Any) -> int:
    return sum(1 for _ in _levels(root))


def _levels(root: Any) -> Iterator[list[Any]]:
    """Yields the objects and lists at each depth."""
    level = [root] if isinstance(root, (dict, list)) else []
    while level:
        yield level
        children = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for each in children for child in each if isinstance(child, (dict, list))]


class RequestQueue:
    """Counts the replies that were asked for and are not yet sent. Only the event loop uses it.

    To a new call, a larger one counts only as large as itself. So it cannot shut smaller ones out.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity, self.length = capacity, 0
        self.refusals = 0  # of calls that found it full
        self._calls: Counter[int] = Counter()  # by their number of replies

    @property
    def calls(self) -> int:
        return self._calls.total()

    def require_room(self, replies: int) -> None:
        if replies > self.capacity:  # trying again would never help
            limit = f"the server holds at most {self.capacity:,} (--max-queued-requests)"
            raise ApiError(400, f"The request asks for {replies:,} replies, and {limit}.", param="n")
        if sum(min(size, replies) * calls for size, calls in self._calls.items()) + replies > self.capacity:
            self.refusals += 1
            message = f"The queue is full, with {self.length:,} replies under way; try again shortly."
            raise ApiError(429, message, code="queue_full", headers={"Retry-After": "1"})

    @contextlib.contextmanager
    def holding(self, replies: int) -> Iterator[None]:
        self.require_room(replies)
        self.length += replies
        self._calls[replies] += 1
        try:
            yield
        finally:
            self.length -= replies
            self._calls -= Counter([replies])
