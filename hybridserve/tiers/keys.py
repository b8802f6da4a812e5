"""The entries' keys: hashes of the model, the salt and the tokens. They are part of the stored format."""

import array
import dataclasses
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hybridserve.cache.transfers import CHUNK
from hybridserve.cache.tree import Namespace
from hybridserve.tiers.entries import FORMAT

STRIDES = CHUNK, 16, 1
"""A flag says that some snapshot lies within a stride from its position. At 1, the snapshot itself does."""

_NO_ID = 2**32 - 1
"""For each token of an image."""


class Item(NamedTuple):
    """What one key names."""

    key: str
    owner: int = 0
    """0 for the target, and 1 for the drafter."""
    tokens: int | None = None
    """How many tokens' pages it holds. A flag holds nothing."""
    state: bool = False


def identity(facts: Mapping[str, Any]) -> bytes:
    """A fact that is None is left out, so that a new one changes no older key."""
    given = {name: fact for name, fact in facts.items() if fact is not None}
    return hashlib.sha256(json.dumps([FORMAT, given], sort_keys=True).encode()).digest()


class Prefix:
    """The entries along one sequence of tokens."""

    def __init__(self, owners: Sequence[bytes], namespace: Namespace, tokens: list[int]) -> None:
        self._owners = owners
        self._stand_ins: dict[int, int] = {}
        try:
            ids = array.array("I", tokens)  # several times quicker than numpy, from a list
        except OverflowError:  # an image's tokens are negative
            self._stand_ins = {at: t for at, t in enumerate(tokens) if t < 0 and _begins_run(tokens, at)}
            ids = array.array("I", [_NO_ID if token < 0 else token for token in tokens])
        self._tokens = np.asarray(ids, "<u4")
        self._chain = [identity(dataclasses.asdict(namespace))]
        for end in range(CHUNK, len(tokens) + 1, CHUNK):
            self._chain.append(hashlib.sha256(self._chain[-1] + self._bytes(end - CHUNK, end)).digest())

    def chunk(self, start: int) -> list[Item]:
        return [
            Item(self._key(owner, "chunk", start + CHUNK), owner, CHUNK) for owner in range(len(self._owners))
        ]

    def snapshot(self, position: int) -> list[Item]:
        """The state at `position`, if the model has one, with the pages since the last whole chunk."""
        return [
            Item(self._key(owner, "snapshot", position), owner, position % CHUNK, state=True)
            for owner in range(len(self._owners))
        ]

    def marker(self, stride: int, position: int) -> list[Item]:
        if stride == 1:
            return self.snapshot(position)
        return [Item(self._key(0, f"flag{stride}", position - position % stride))]

    def _key(self, owner: int, kind: str, position: int) -> str:
        chunks, rest = divmod(position, CHUNK)
        tail = self._bytes(position - rest, position)
        return hashlib.sha256(
            self._owners[owner] + f"{kind}:".encode() + self._chain[chunks] + tail
        ).hexdigest()

    def _bytes(self, start: int, end: int) -> bytes:
        """The ids, and then the images that begin among them, if any."""
        begun = [(at, stand_in) for at, stand_in in self._stand_ins.items() if start <= at < end]
        return self._tokens[start:end].tobytes() + (json.dumps(begun).encode() if begun else b"")


def _begins_run(tokens: list[int], at: int) -> bool:
    return at == 0 or tokens[at - 1] != tokens[at]
