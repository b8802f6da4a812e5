"""The stored responses, which `previous_response_id` and `item_reference` read. They are kept in memory.

A key's conversations form a prefix tree of items. So each item is kept once, whether a client names its last
response or sends the whole history again.
"""

import dataclasses
import threading
import uuid
from collections import OrderedDict, defaultdict
from collections.abc import Sequence

from hybridserve.server.errors import ApiError

_OVERHEAD = 320
"""The bytes that Python needs for a node or an entry, beyond its JSON."""


def new_response_id() -> str:
    return f"resp_{uuid.uuid4().hex}"


def item_id(prefix: str, response_id: str, index: int) -> str:
    """Returns the id of an output item. It says where the item is, so the store needs no table of items."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


@dataclasses.dataclass(slots=True, eq=False)
class _Node:
    parent: "_Node | None"
    item: bytes
    users: int = 0
    """How many nodes and entries point at it."""


@dataclasses.dataclass(slots=True)
class _Entry:
    response: bytes
    output: dict[str, bytes]
    last: _Node | None


class _Shelf:
    """One key's responses, with the least recently used first."""

    def __init__(self) -> None:
        self.entries: OrderedDict[str, _Entry] = OrderedDict()
        self.size = 0
        self._nodes: dict[tuple[_Node | None, bytes], _Node] = {}

    def add(
        self, response_id: str, response: bytes, given: Sequence[bytes], output: dict[str, bytes]
    ) -> None:
        last = None
        for item in (*given, *output.values()):
            if (node := self._nodes.get((last, item))) is None:
                node = self._nodes[last, item] = _Node(last, item)
                self.size += len(item) + _OVERHEAD
                if last:
                    last.users += 1
            last = node
        if last:
            last.users += 1
        self.entries[response_id] = _Entry(response, output, last)
        self.size += len(response) + _OVERHEAD * (1 + len(output))

    def remove(self, response_id: str) -> None:
        entry = self.entries.pop(response_id)
        self.size -= len(entry.response) + _OVERHEAD * (1 + len(entry.output))
        node = entry.last
        while node:
            node.users -= 1
            if node.users:
                break
            del self._nodes[node.parent, node.item]
            self.size -= len(node.item) + _OVERHEAD
            node = node.parent

    def use(self, response_id: str) -> _Entry | None:
        if entry := self.entries.get(response_id):
            self.entries.move_to_end(response_id)
        return entry


class ResponseStore:
    """Responses and their conversations, as JSON, each private to its API key. Any thread may use it.

    When it is full, the key that holds the most loses a response. So no key can take another's equal share.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity, self.size = capacity, 0
        self._shelves: defaultdict[bytes, _Shelf] = defaultdict(_Shelf)
        self._lock = threading.Lock()

    def add(
        self, key: bytes, response_id: str, response: bytes, given: Sequence[bytes], output: dict[str, bytes]
    ) -> None:
        """Stores a response, with all the items before it, and its own items by their ids."""
        with self._lock:
            shelf = self._shelves[key]
            before = shelf.size
            shelf.add(response_id, response, given, output)
            self.size += shelf.size - before
            while self.size > self.capacity:
                largest = max(self._shelves.values(), key=lambda shelf: shelf.size)
                self._remove(largest, next(iter(largest.entries)))

    def response(self, key: bytes, response_id: str) -> bytes:
        with self._lock:
            return self._require(key, response_id).response

    def conversation(self, key: bytes, response_id: str) -> list[bytes]:
        """Returns the items up to the end of that response."""
        with self._lock:
            node = self._require(key, response_id, previous=True).last
        items = []
        while node:
            items.append(node.item)
            node = node.parent
        return items[::-1]

    def item(self, key: bytes, wanted: str) -> bytes | None:
        """Returns an output item by its id."""
        response_id = "resp_" + wanted.partition("_")[2].partition("_")[0]
        with self._lock:
            entry = self._shelves[key].use(response_id)
        return entry.output.get(wanted) if entry else None

    def delete(self, key: bytes, response_id: str) -> None:
        with self._lock:
            self._require(key, response_id)
            self._remove(self._shelves[key], response_id)

    def _remove(self, shelf: _Shelf, response_id: str) -> None:
        before = shelf.size
        shelf.remove(response_id)
        self.size -= before - shelf.size

    def _require(self, key: bytes, response_id: str, *, previous: bool = False) -> _Entry:
        if entry := self._shelves[key].use(response_id):
            return entry
        message = not_stored(f"The response {response_id[:80]!r}")
        if previous:  # clients send the whole history when they see this status and code
            raise ApiError(400, message, param="previous_response_id", code="previous_response_not_found")
        raise ApiError(404, message, code="response_not_found")


def not_stored(subject: str) -> str:
    return (
        f"{subject} was not found. It was never stored under this API key, or was deleted, lost in a restart "
        "or evicted (--max-stored-response-bytes). Send the whole conversation as input instead."
    )
