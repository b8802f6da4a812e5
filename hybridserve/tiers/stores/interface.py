"""What every store offers: values under keys."""

from collections.abc import Sequence
from typing import Protocol


class StoreError(Exception):
    """A store is down, slow, full or read-only. It may work again later. The message holds no secret."""


class Store(Protocol):
    """Opaque values under keys of 64 lowercase hex digits. Threads and processes may share one."""

    name: str
    """For logs, so without a password."""

    def has(self, keys: Sequence[str]) -> list[bool]:
        """Where the store allows, this counts as a use for eviction, and the last key as the latest."""

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        """None for a key that is missing."""

    def put(self, key: str, value: bytes) -> None:
        """Replaces any earlier value. No reader sees a part of one."""

    def delete(self, key: str) -> None:
        """The key need not be there."""

    def close(self) -> None: ...
