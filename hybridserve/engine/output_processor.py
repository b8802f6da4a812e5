"""Lets an unfinished output show a reply so far without copying it, which would cost more at every token."""

import dataclasses
from collections.abc import Sequence
from typing import Any, cast

from hybridserve.outputs import RequestOutput


class _View[Item](Sequence[Item]):
    __slots__ = "_items", "_places"

    def __init__(self, items: list[Item], start: int) -> None:
        self._items, self._places = items, range(start, len(items))

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: Any) -> Any:
        found = self._places[index]
        if isinstance(found, int):
            return self._items[found]
        if found.step == 1:
            return self._items[found.start : found.stop]
        return [self._items[place] for place in found]


def so_far[Item](items: list[Item], start: int = 0) -> list[Item]:
    """Reads as `items[start:]` does now, provided that `items` only grows. Its slices are real lists."""
    return cast(list, _View(items, start))


def with_lists(output: RequestOutput) -> RequestOutput:
    """For users, who may change, compare or serialise what they get."""
    replies = [
        dataclasses.replace(
            reply,
            token_ids=reply.token_ids[:],
            logprobs=None if reply.logprobs is None else reply.logprobs[:],
        )
        for reply in output.outputs
    ]
    return dataclasses.replace(output, outputs=replies)
