"""Lays a step's rows out as one array of integers, for a single upload."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from hybridserve.pallas_kernels.common.rows import NULL_SLOT
from hybridserve.runner.batch import NewPage, PlacedImage, ScheduledBatch

NO_REQUEST = 1 << 30
"""Out of range, so that a scatter drops the rows that have it."""

COMMITS_AT_ONCE = 8


@dataclasses.dataclass(frozen=True)
class Bucket:
    """The padded sizes for which one forward program is compiled."""

    tokens: int
    rows: int
    decode_only: bool
    window: int = 1
    pages_per_row: int = 1
    """The most pages that a decode row gains in a step, in all groups."""
    images: bool = False
    """Whether its prefills may have any."""

    @property
    def token_fields(self) -> int:
        return 2 + 4 * self.images

    @property
    def packed_size(self) -> int:
        return (
            2
            + self.token_fields * self.tokens
            + (_ROW_FIELDS + _NEW_PAGE_FIELDS * self.pages_per_row) * self.rows
        )


@dataclasses.dataclass(frozen=True)
class Buckets:
    max_rows: int
    max_tokens: int
    window: int = 1
    pages_per_row: int = 1
    max_image_tokens: int = 0
    """0 if the engine takes no images."""

    def image_sizes(self) -> list[int]:
        """In tokens."""
        return list(_sizes(256, self.max_image_tokens)) if self.max_image_tokens else []

    def row_counts(self) -> list[int]:
        return list(_sizes(1, self.max_rows))

    def decoding(self, rows: int) -> Bucket:
        return Bucket(rows * self.window, rows, True, self.window, self.pages_per_row)

    def mixed(self, tokens: int) -> Bucket:
        rows, images = min(tokens, self.max_rows), self.max_image_tokens > 0
        return Bucket(tokens, rows, False, self.window, self.pages_per_row, images)

    def all(self) -> list[Bucket]:
        return [*map(self.decoding, self.row_counts()), *map(self.mixed, _sizes(16, self.max_tokens))]


def _sizes(smallest: int, largest: int) -> Iterator[int]:
    """Small steps are bound by reading the weights, so the first size is skipped."""
    size = smallest
    while size < largest:
        yield size
        size *= 4 if size == smallest else 2
    yield largest


class Packed(NamedTuple):
    """Views into the packed array, on the host or on the device."""

    counts: Any
    """Decode rows, and all rows."""
    new_pages: Any
    """A column for each `NewPage`."""
    images: Any
    """If the bucket has them, for each token: whether it is an image's, and how far its rotary time, row
    and column lie from its position."""
    tokens: Any
    snapshot: Any
    request_slots: Any
    starts: Any
    lengths: Any
    contexts: Any
    read: Any
    write: Any
    sampled_requests: Any
    """The rows that need logits, moved to the front."""
    sampled_tokens: Any


_ROW_FIELDS = len(Packed._fields) - 5
_NEW_PAGE_FIELDS = len(NewPage._fields)


def unpack(packed: Any, bucket: Bucket) -> Packed:
    tokens_end = 2 + bucket.token_fields * bucket.tokens
    rows_end = tokens_end + _ROW_FIELDS * bucket.rows
    per_token, per_row = (
        packed[2:tokens_end].reshape(bucket.token_fields, -1),
        packed[tokens_end:rows_end].reshape(_ROW_FIELDS, -1),
    )
    new_pages = packed[rows_end:].reshape(_NEW_PAGE_FIELDS, -1)
    return Packed(packed[:2], new_pages, per_token[2:], *per_token[:2], *per_row)


def pack_commits(commits: Iterable[tuple[int, int, int]]) -> Iterator[np.ndarray]:
    """In batches, [3, COMMITS_AT_ONCE]. One that shares a slot with an earlier one must wait for it."""
    batches: list[list[tuple[int, int, int]]] = []
    slots: set[int] = set()
    for read, write, tokens in commits:
        if not batches or len(batches[-1]) == COMMITS_AT_ONCE or slots & {read, write}:
            batches.append([])
            slots.clear()
        batches[-1].append((read, write, tokens))
        slots |= {read, write}
    for batch in batches:
        yield padded_commits(batch)


def padded_commits(batch: list[tuple[int, int, int]]) -> np.ndarray:
    return np.array(batch + [(NULL_SLOT, NULL_SLOT, 0)] * (COMMITS_AT_ONCE - len(batch)), np.int32).T


def pack(plan: ScheduledBatch, bucket: Bucket) -> np.ndarray:
    packed = np.zeros(bucket.packed_size, np.int32)
    view = unpack(packed, bucket)
    view.snapshot[:] = view.read[:] = view.write[:] = NULL_SLOT
    view.starts[:] = bucket.tokens
    view.sampled_requests[:] = view.new_pages[NewPage._fields.index("request_slot")] = NO_REQUEST
    if plan.new_pages:
        view.new_pages.T[: len(plan.new_pages)] = plan.new_pages

    n = len(plan.decodes)
    view.counts[:] = n, n + len(plan.prefills)
    if n:
        view.request_slots[:n], view.read[:n], view.write[:n] = zip(*plan.decodes, strict=True)
        view.starts[:n] = view.sampled_tokens[:n] = bucket.window * np.arange(n)
        view.sampled_requests[:n] = view.request_slots[:n]

    at, sampled = bucket.window * n, n
    for index, row in enumerate(plan.prefills, n):
        length = len(row.tokens)
        view.tokens[at : at + length] = row.tokens
        view.request_slots[index], view.starts[index], view.lengths[index] = row.request_slot, at, length
        view.contexts[index], view.read[index], view.write[index] = row.start, row.read, row.write
        for position, slot in row.snapshots:
            view.snapshot[at + position - row.start - 1] = slot
        for image in row.images:
            _mark_image(view.images[:, at : at + length], image, row.start)
        at += length
        if row.samples:
            view.sampled_requests[sampled], view.sampled_tokens[sampled] = row.request_slot, at - 1
            sampled += 1
    return packed


def _mark_image(marks: np.ndarray, image: PlacedImage, start: int) -> None:
    """`marks` are a row's, from position `start`. All of an image lies at the time of its first token."""
    first, end = (min(max(at - start, 0), marks.shape[1]) for at in (image.start, image.end))
    index = np.arange(first, end) + start - image.start
    marks[0, first:end] = 1
    marks[1:, first:end] += np.stack([np.zeros_like(index), *np.divmod(index, image.columns)]) - index
    marks[1:, end:] += image.shift
