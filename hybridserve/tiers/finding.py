"""Finds a prompt's longest hit in the tiers, by asking for a few batches of keys."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from hybridserve.cache.transfers import CHUNK, Need
from hybridserve.tiers.keys import STRIDES, Item, Prefix

type Probe = Callable[[list[Item]], Sequence[bool]]

_FIRST_CHUNKS = 8
"""Most new prompts miss at once, and need not probe their whole length."""


class Found(NamedTuple):
    """A hit in the tiers, with the entries that restore it."""

    start: int
    end: int
    chunks: dict[int, list[Item]]
    snapshot: list[Item]

    @property
    def items(self) -> list[Item]:
        return [*itertools.chain(*self.chunks.values()), *self.snapshot]


def find(prefix: Prefix, need: Need, probe: Probe, *, stateless: bool) -> Found | None:
    """A `stateless` model can also resume at the end of any chunk."""
    start = reach = need.held - need.held % CHUNK
    starts = range(start, need.limit - CHUNK + 1, CHUNK)
    chunks: dict[int, list[Item]] = {}
    for batch in starts[:_FIRST_CHUNKS], starts[_FIRST_CHUNKS:]:
        if reach != batch.start:
            break
        for at, items in _present({at: prefix.chunk(at) for at in batch}, probe).items():
            if at == reach:
                chunks[at], reach = items, at + CHUNK

    first = max(need.position + 1, reach * stateless)
    end = next(_snapshots(prefix, first, min(need.limit, reach + CHUNK - 1), probe, STRIDES), None)
    if end is not None:
        before = {at: items for at, items in chunks.items() if at + CHUNK <= end}
        return Found(min(start, end), end, before, prefix.snapshot(end))
    return Found(start, reach, chunks, []) if stateless and reach > need.position else None


def _snapshots(prefix: Prefix, first: int, last: int, probe: Probe, strides: Sequence[int]) -> Iterator[int]:
    """Those from `first` to `last`, deepest first."""
    stride, *finer = strides
    places = range(first - first % stride, last + 1, stride)
    for at in reversed(_present({at: prefix.marker(stride, at) for at in places}, probe)):
        if finer:
            yield from _snapshots(prefix, max(first, at), min(last, at + stride - 1), probe, finer)
        else:
            yield at


def _present(wanted: dict[int, list[Item]], probe: Probe) -> dict[int, list[Item]]:
    """Those with all their parts."""
    items = list(itertools.chain(*wanted.values()))
    there = set(itertools.compress(items, probe(items))) if items else set()
    return {at: parts for at, parts in wanted.items() if there.issuperset(parts)}
