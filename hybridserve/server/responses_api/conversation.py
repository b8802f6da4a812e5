"""Gathers a request's items: those of its previous response, those it refers to, and its own."""

import json
from typing import Any

from hybridserve.server.errors import ApiError
from hybridserve.server.protocol import Json, to_json
from hybridserve.server.responses_api.history import kind_of, reasoning_of
from hybridserve.server.responses_api.store import ResponseStore, not_stored

MAX_ITEMS = 32768
"""Limited because storing a response visits each item, on the event loop."""


class Conversation:
    """One request's items, and its link to the store.

    Stored items stay as JSON until `load`. A short body can recall megabytes, which first need room.
    """

    def __init__(
        self, store: ResponseStore, key: bytes, previous: str | None, given: Any, stores: bool
    ) -> None:
        self._store, self._key = store, key
        self.stores = stores and store.capacity > 0
        """Whether its response will be stored."""
        given = [{"role": "user", "content": given}] if isinstance(given, str) else given
        if not isinstance(given, list) or not all(isinstance(item, dict) for item in given):
            raise ApiError(400, "input must be a string or a list of objects.", param="input")
        earlier = [] if previous is None else store.conversation(key, previous)
        if (count := len(earlier) + len(given)) > MAX_ITEMS:
            message = f"The conversation has {count:,} items, and the limit is {MAX_ITEMS:,}."
            raise ApiError(400, message, param="input")
        self._items: list[Json | bytes] = [*earlier, *map(self._resolved, given)]
        self._kept: list[bytes] = []
        self.recalled_bytes = sum(len(item) for item in self._items if isinstance(item, bytes))

    def load(self) -> list[Json]:
        """Returns the items. Call it once."""
        items, self._items = self._items, []
        if self.stores:
            self._kept = [item if isinstance(item, bytes) else _encoded(item) for item in items]
        return [json.loads(item) if isinstance(item, bytes) else item for item in items]

    def save(self, response: Json) -> None:
        if self.stores:
            output = {item["id"]: _encoded(item) for item in response["output"]}
            self._store.add(self._key, response["id"], to_json(response).encode(), self._kept, output)

    def _resolved(self, item: Json) -> Json | bytes:
        """Returns the stored item that this one stands for, or else this one."""
        kind, wanted = kind_of(item), item.get("id")
        if kind == "reasoning" and isinstance(wanted, str) and not reasoning_of(item):
            return self._store.item(self._key, wanted) or item  # some clients keep only its id
        if kind != "item_reference":
            return item
        if not isinstance(wanted, str):
            raise ApiError(
                400, "Each item of input needs a type, a role or a stored item's id.", param="input"
            )
        if stored := self._store.item(self._key, wanted):
            return stored
        raise ApiError(404, not_stored(f"The item {wanted[:80]!r}"), param="input", code="item_not_found")


def _encoded(item: Json) -> bytes:
    """Writes UTF-8, so that an item counts towards the limit on bodies as it would if it were sent."""
    return json.dumps(item, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")
