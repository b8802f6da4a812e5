"""The padded sizes that programs are compiled for, and the host's packing of a step into arrays of them.

Each call of a program uploads one array of int32, since every further upload would cost the step time.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hybridserve.pallas_kernels.common.rows import NULL_SLOT
from hybridserve.runner.batch import NewPage, NewRequest, PlacedImage, SamplerKind, Sampling, ScheduledBatch
from hybridserve.sampling_params import MAX_LOGIT_BIASES, MAX_LOGPROB_TOKENS, MAX_STOP_TOKENS

NO_REQUEST = 1 << 30
"""Out of range, so that a scatter drops the rows that have it."""

NO_TOKEN = 1 << 30
"""Pads the lists of tokens in a request's settings. It too is out of range."""

COMMITS_AT_ONCE = 8
PLACEMENTS_AT_ONCE = 32

# The sizes of an engine with `few` programs. Past the last of each, they double.
_FEW_DECODE_ROWS = 1, 4, 16, 64
_FEW_TOKENS = (64,)
_FEW_SAMPLER_ROWS = {
    SamplerKind.ARGMAX: (1, 256),
    SamplerKind.SHORTLIST: (1, 64, 256),
    SamplerKind.SEARCH: (64, 256),
}
_FEW_IMAGE_TOKENS = 256, 1024, 4096, 16384

_ROW_COSTS = {SamplerKind.ARGMAX: 1, SamplerKind.SHORTLIST: 10, SamplerKind.SEARCH: 35}
"""Roughly, from their passes over the logits and their random numbers."""


@dataclasses.dataclass(frozen=True)
class Bucket:
    """The padded sizes for which one forward program is compiled."""

    tokens: int
    rows: int
    decode_only: bool
    verify_window: int = 1
    pages_per_row: int = 1
    """The most pages that a decode row gains in a step, in all groups."""
    images: bool = False
    """Whether its prefills may contain images."""

    @functools.cached_property
    def variant(self) -> tuple[int, int, int]:
        """The integers that identify it in a `ProgramCall`. `Buckets.named` is the inverse."""
        return self.tokens, self.rows, self.decode_only

    @functools.cached_property
    def token_fields(self) -> int:
        return 2 + 4 * self.images

    @functools.cached_property
    def packed_size(self) -> int:
        row_fields = _ROW_FIELDS + _NEW_PAGE_FIELDS * self.pages_per_row
        return 2 + self.token_fields * self.tokens + row_fields * self.rows


@dataclasses.dataclass(frozen=True)
class Buckets:
    """The sizes to which an engine pads its steps. A step runs in the smallest bucket that holds it."""

    max_rows: int
    max_tokens: int
    window: int = 1
    pages_per_row: int = 1
    max_image_tokens: int = 0
    """0 if the engine takes no images."""
    min_rows: int = 1
    min_tokens: int = 1
    """No bucket is smaller."""
    decode_buckets: bool = True
    """Whether steps of decodes alone have buckets apart from the mixed ones."""
    few: bool = False
    """Whether to have fewer buckets and samplers, as on a GPU, where a padded row costs little."""
    expert_ratio: int = 0
    """The routed experts' bytes over the layers' other weights', which says what splitting a step costs."""

    def image_sizes(self) -> list[int]:
        """The image lengths, in tokens, for which the vision tower is compiled."""
        smallest = _FEW_IMAGE_TOKENS if self.few else (256, 1024)
        return _sizes(smallest, 1, self.max_image_tokens) if self.max_image_tokens else []

    def row_counts(self) -> list[int]:
        return _sizes(_FEW_DECODE_ROWS if self.few else (1, 4), self.min_rows, self.max_rows)

    def token_counts(self) -> list[int]:
        """The sizes of the mixed buckets."""
        return _sizes(_FEW_TOKENS if self.few else (16, 64), self.min_tokens, self.max_tokens)

    def samplers(self) -> list[tuple[int, SamplerKind]]:
        """Each sampler's rows and kind, cheapest first. It also serves fewer rows, and any earlier kind."""
        samplers = [
            (rows, kind)
            for kind, few in _FEW_SAMPLER_ROWS.items()
            for rows in (_sizes(few, self.min_rows, self.max_rows) if self.few else self.row_counts())
        ]
        return sorted(samplers, key=lambda sampler: sampler[0] * _ROW_COSTS[sampler[1]])

    def decoding(self, rows: int) -> Bucket:
        return Bucket(rows * self.window, rows, True, self.window, self.pages_per_row)

    def mixed(self, tokens: int) -> Bucket:
        rows, images = min(tokens, self.max_rows), self.max_image_tokens > 0
        return Bucket(tokens, rows, False, self.window, self.pages_per_row, images)

    def named(self, tokens: int, rows: int, decode_only: int) -> Bucket:
        return self.decoding(rows) if decode_only else self.mixed(tokens)

    def all(self) -> list[Bucket]:
        decoding = map(self.decoding, self.row_counts() if self.decode_buckets else [])
        return [*decoding, *map(self.mixed, self.token_counts())]


def _sizes(first: Sequence[int], least: int, most: int) -> list[int]:
    """The sizes in `first`, and then doubling ones, from `least` on. The last is `most`."""
    doubling = (first[-1] << times for times in range(1, most.bit_length()))
    return [*(size for size in (*first, *doubling) if least <= size < most), most]


@dataclasses.dataclass(frozen=True)
class Sizes:
    """Everything besides the model that decides the shapes of one rank's arrays."""

    num_pages: int
    page_size: int
    num_slots: int
    """The most recurrent states that the pools can hold."""
    max_length: int
    buckets: Buckets
    state_pages: int = 0
    """How many of the pages a state takes."""

    @property
    def max_pages(self) -> int:
        """The block table's width. A TPU would copy a wide table on every step to fill its last 128 lanes."""
        pages = -(-self.max_length // self.page_size)
        return pages + -pages % 128 if pages > 128 else pages

    def within(self, capacity: "Sizes") -> "Sizes":
        """These sizes, with each limit lowered to that of `capacity`."""
        buckets = dataclasses.replace(
            self.buckets,
            max_rows=min(self.buckets.max_rows, capacity.buckets.max_rows),
            max_tokens=min(self.buckets.max_tokens, capacity.buckets.max_tokens),
        )
        return dataclasses.replace(
            self,
            num_pages=min(self.num_pages, capacity.num_pages),
            num_slots=min(self.num_slots, capacity.num_slots),
            max_length=min(self.max_length, capacity.max_length),
            buckets=buckets,
        )


class Packed(NamedTuple):
    """Views into the forward pass's upload, on the host or on the device."""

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
    per_token = packed[2:tokens_end].reshape(bucket.token_fields, -1)
    per_row = packed[tokens_end:rows_end].reshape(_ROW_FIELDS, -1)
    new_pages = packed[rows_end:].reshape(_NEW_PAGE_FIELDS, -1)
    return Packed(packed[:2], new_pages, per_token[2:], per_token[0], per_token[1], *per_row)


def pack(batch: ScheduledBatch, bucket: Bucket) -> np.ndarray:
    """The upload for `forward`, with the decode rows first."""
    packed = np.zeros(bucket.packed_size, np.int32)
    view = unpack(packed, bucket)
    view.snapshot[:] = view.read[:] = view.write[:] = NULL_SLOT
    view.starts[:] = bucket.tokens
    view.sampled_requests[:] = view.new_pages[NewPage._fields.index("request_slot")] = NO_REQUEST
    if batch.new_pages:
        view.new_pages.T[: len(batch.new_pages)] = batch.new_pages

    n = len(batch.decodes)
    view.counts[:] = n, n + len(batch.prefills)
    if n:
        view.request_slots[:n], view.read[:n], view.write[:n] = zip(*batch.decodes, strict=True)
        view.starts[:n] = view.sampled_tokens[:n] = bucket.verify_window * np.arange(n)
        view.sampled_requests[:n] = view.request_slots[:n]

    at, sampled = bucket.verify_window * n, n
    for index, row in enumerate(batch.prefills, n):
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
    """Fills `Packed.images` for a row that begins at `start`. An image has the time of its first token."""
    first, end = (min(max(at - start, 0), marks.shape[1]) for at in (image.start, image.end))
    index = np.arange(first, end) + start - image.start
    marks[0, first:end] = 1
    marks[1:, first:end] += np.stack([np.zeros_like(index), *np.divmod(index, image.columns)]) - index
    marks[1:, end:] += image.shift


def pack_commits(commits: Iterable[tuple[int, int, int]]) -> Iterator[np.ndarray]:
    """The uploads for `commit`. Two commits that share a state slot go in separate uploads, in order."""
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


def pack_placements(placements: Sequence[tuple[int, Sequence[int]]]) -> Iterator[np.ndarray]:
    """The uploads for `place_states`, from state slots and their new pages."""
    for batch in itertools.batched(placements, PLACEMENTS_AT_ONCE):
        packed = np.full((PLACEMENTS_AT_ONCE, 1 + len(batch[0][1])), NO_REQUEST, np.int32)
        packed[: len(batch), 0], packed[: len(batch), 1:] = zip(*batch, strict=True)
        yield packed


INTEGER_SETTINGS = "prompt_length", "min_length", "max_length", "top_k", "sample"
FLOAT_SETTINGS = (
    "temperature",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)
_LIST_WIDTHS = MAX_STOP_TOKENS, MAX_LOGPROB_TOKENS, MAX_LOGIT_BIASES, MAX_LOGIT_BIASES
*SETTINGS_SPLITS, SETTINGS_WIDTH = itertools.accumulate(
    [len(INTEGER_SETTINGS), len(FLOAT_SETTINGS), 2, *_LIST_WIDTHS]
)


def pack_settings(sampling: Sampling) -> np.ndarray:
    row = np.full(SETTINGS_WIDTH, NO_TOKEN, np.int32)
    integers, floats, seed, stop_tokens, scored, bias_tokens, bias_values = np.split(row, SETTINGS_SPLITS)
    integers[:] = [getattr(sampling, name) for name in INTEGER_SETTINGS]
    floats.view(np.float32)[:] = [getattr(sampling, name) for name in FLOAT_SETTINGS]
    seed.view(np.uint32)[:] = divmod(sampling.seed % 2**64, 2**32)
    stop_tokens[: len(sampling.stop_tokens)] = sorted(sampling.stop_tokens)
    scored[: len(sampling.logprob_tokens)] = sampling.logprob_tokens
    for index, (token, bias) in enumerate(sampling.logit_bias):
        bias_tokens[index], bias_values.view(np.float32)[index] = token, bias
    return row


def new_request_size(groups: int, max_pages: int) -> int:
    return 2 + SETTINGS_WIDTH + groups * (2 + max_pages)


def pack_new_request(request: NewRequest, max_pages: int) -> np.ndarray:
    """The upload for `add_request`: slot, shift, settings, and each group's page copy and block table."""
    groups = np.zeros((len(request.pages), 2 + max_pages), np.int32)
    for row, copy, pages in zip(groups, request.copies, request.pages, strict=True):
        row[: 2 + len(pages)] = *(copy or (0, 0)), *pages
    parts = [request.request_slot, request.shift], pack_settings(request.sampling), groups.ravel()
    return np.concatenate(parts, dtype=np.int32)


def pack_seen(request: NewRequest, vocab_size: int) -> np.ndarray:
    """For `add_request`, the token counts as `sampling.adjust` reads them, which only penalties need."""
    split = request.sampling.prompt_length
    seen = 2 * np.bincount(np.array(request.tokens[split:], np.int32), minlength=vocab_size).astype(np.int32)
    seen[request.tokens[:split]] += 1
    return seen


def for_no_request(packed: np.ndarray) -> np.ndarray:
    """An upload like `packed` that changes nothing, for a rank that is idle while another adds a request."""
    return np.insert(np.zeros_like(packed[1:]), 0, NO_REQUEST)
