"""Made-up batches on which kernels are checked and timed."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any, Literal, Self

import jax
import numpy as np
from jax.typing import DTypeLike

from hybridserve.pallas_kernels.common.rows import NULL_SLOT, BlockTable, Rows, StateSlots, Windows
from hybridserve.pallas_kernels.common.states import Page, PoolPair, StatePool

type RowKind = Literal["decode", "window", "prefill"]
"""A window is a decode row of a speculating step."""


@dataclasses.dataclass(frozen=True)
class ExampleRow:
    kind: RowKind
    length: int
    context: int = 0
    """Tokens already cached. With none, the row starts from the null slot."""
    in_place: bool = True
    """Whether a row with a context writes the slot that it reads."""
    writes: bool = True
    """Whether it writes a slot at all."""
    snapshots: tuple[int, ...] = ()
    """How many of the row's tokens each snapshot covers."""
    poisoned: bool = False
    """Whether the row's inputs are NaN, which must reach no other row."""
    accepted: int = 0
    """How many tokens of its previous window a recurrence folds in first."""
    skipped: int = 0
    """Dead tokens before its first. Only the page write allows any."""


@dataclasses.dataclass(frozen=True)
class Scenario:
    rows: tuple[ExampleRow, ...]
    padded_tokens: int
    padded_rows: int
    window: int = 1

    def widened(self, window: int, serves: Collection[RowKind]) -> Self:
        """With windows of various lengths for its decodes. They are empty if the op serves none."""
        if window == self.window:
            return self
        rows = list(self.rows)
        for index, row in enumerate(rows):
            if row.kind == "decode":
                live = row.length > 0 and "window" in serves
                length, accepted = window - index // 2 % window, 1 + (window - 1 + index) % window
                rows[index] = dataclasses.replace(
                    row, kind="window", length=live * length, accepted=live * accepted
                )
        decodes = sum(row.kind == "window" for row in rows)
        tokens = self.padded_tokens + -(-decodes * (window - 1) // 16) * 16
        tokens = self.padded_rows * window if decodes == len(rows) else tokens
        return dataclasses.replace(self, rows=tuple(rows), padded_tokens=tokens, window=window)

    def of_kind(self, *kinds: str) -> list[ExampleRow]:
        return [row for row in self.rows if row.kind in kinds and row.length]

    def starts(self) -> list[int]:
        spans = [row.skipped + row.length if row.kind == "prefill" else self.window for row in self.rows]
        return [sum(spans[:index]) + row.skipped for index, row in enumerate(self.rows)]

    def mask(self, *kinds: str) -> np.ndarray:
        """The tokens of healthy rows of these kinds."""
        mask = np.zeros(self.padded_tokens, bool)
        for row, start in zip(self.rows, self.starts(), strict=True):
            mask[start : start + row.length] = row.kind in kinds and not row.poisoned
        return mask

    def layout(self) -> Rows:
        decodes = sum(row.kind != "prefill" for row in self.rows)
        counts: Any = np.int32(decodes), np.int32(len(self.rows))
        return Rows(
            counts[0],
            counts[1],
            starts=self._per_row(self.starts(), self.padded_tokens),
            lengths=self._per_row([row.length for row in self.rows], 0),
            decode_only=decodes == len(self.rows),
            window=self.window,
        )

    def windows(self, slots: StateSlots) -> Windows:
        rows = [row for row in self.rows if row.kind == "window"]
        is_window = np.arange(self.padded_rows) < len(rows)
        count: Any = np.int32(len(rows))
        read, write = (
            self._per_row(indices[is_window].tolist(), NULL_SLOT) for indices in (slots.read, slots.write)
        )
        accepted, lengths = [row.accepted for row in rows], [row.length for row in rows]
        return Windows(count, self._per_row(accepted, 0), self._per_row(lengths, 0), read, write)

    def window_mask(self) -> np.ndarray:
        """[R, 2W]: the live tokens of each healthy row's previous window, and of its new one."""
        mask = np.zeros((self.padded_rows, 2 * self.window), bool)
        for index, row in enumerate(self.rows):
            if row.kind == "window" and not row.poisoned:
                mask[index, : row.accepted] = mask[index, self.window : self.window + row.length] = True
        return mask

    def activations(self, values: np.ndarray, dtype: DTypeLike) -> np.ndarray:
        """`values`, one per token, with NaN at every token outside a healthy row."""
        values = values.astype(dtype)
        values[~self.mask("decode", "window", "prefill")] = np.nan
        return values

    def window_activations(self, values: np.ndarray, dtype: DTypeLike) -> np.ndarray:
        """The same for `Windows`, from one value for each of R * 2W tokens."""
        values = values.astype(dtype).reshape(self.padded_rows, 2 * self.window, *values.shape[1:])
        values[~self.window_mask()] = np.nan
        return values

    def states(
        self, rng: np.random.Generator, shape: tuple[int, ...], dtype: DTypeLike, page: Page | None
    ) -> tuple[StatePool, StateSlots]:
        """A pool in which only the slots to be read hold numbers, and each row's slots."""
        count = 1 + sum(2 + len(row.snapshots) for row in self.rows if row.length or row.accepted)
        free = rng.permutation(count).tolist()
        pool = np.full((count, *shape), np.nan, dtype)
        reads, writes = [], []
        snapshot: Any = np.full(self.padded_tokens, NULL_SLOT, np.int32)
        for row, start in zip(self.rows, self.starts(), strict=True):
            read = write = NULL_SLOT
            if (row.length or row.accepted) and row.context:
                read = free.pop()
                pool[read] = rng.standard_normal(shape, np.float32)
            if (row.length or row.accepted) and row.writes:
                write = read if row.context and row.in_place else free.pop()
            for covered in row.snapshots:
                snapshot[start + covered - 1] = free.pop()
            reads.append(read)
            writes.append(write)
        slots = StateSlots(self._per_row(reads, NULL_SLOT), self._per_row(writes, NULL_SLOT), snapshot)
        return state_pool(pool, page), slots

    def pages(
        self, rng: np.random.Generator, shape: tuple[int, int, int], dtype: DTypeLike, *, written: bool
    ) -> tuple[np.ndarray, BlockTable]:
        """A pool of shuffled pages that holds each row's context, and its new tokens too if `written`."""
        heads, size, width = shape
        needed = [-(-(row.context + row.length) // size) for row in self.rows]
        free = rng.permutation(sum(needed) + 1).tolist()
        pool = np.full((len(free), *shape), np.nan, dtype)
        owners = rng.permutation(self.padded_rows + 1)[: len(self.rows)].tolist()
        out_of_range = 1 << 20
        table: Any = np.full((self.padded_rows + 1, max(needed) + 3), out_of_range, np.int32)
        for row, owner, count in zip(self.rows, owners, needed, strict=True):
            table[owner, :count] = [free.pop() for _ in range(count)]
            at = np.arange(row.context + (row.length if written and not row.poisoned else 0))
            entries = rng.standard_normal((len(at), heads, width), np.float32)
            pool[table[owner, at // size], :, at % size] = entries
        contexts = self._per_row([row.context for row in self.rows], 0)
        return pool, BlockTable(table, self._per_row(owners, 0), contexts)

    def _per_row(self, values: list[int], padding: int) -> Any:
        return np.array(values + [padding] * (self.padded_rows - len(values)), np.int32)


def state_pool(states: Any, page: Page | None) -> StatePool:
    """These states in shuffled pages. Each slot has one more page on either side, of other layers' bytes."""
    if page is None:
        return StatePool.dense(states)
    rng, shape, dtype = np.random.default_rng(0), states.shape[1:], states.dtype.name
    count = page.count(shape, dtype)
    table: Any = rng.permutation(len(states) * (count + 2)).reshape(len(states), -1).astype(np.int32)
    by_slot = np.full((len(states), (count + 2) * page.nbytes), 0xFF, np.uint8)  # NaN in every type
    by_slot[:, page.nbytes :][:, : states[0].nbytes] = states.reshape(len(states), -1).view(np.uint8)
    pages: Any = by_slot.view(page.dtype).reshape(-1, *page.shape)[np.argsort(table, axis=None)]
    first: Any = np.int32(1)
    return StatePool(pages, table, first, shape, dtype)


def pool_pair(first: StatePool, second: StatePool) -> PoolPair:
    """Two results of `state_pool`, in one array if they lie in pages."""
    if second.table is None:
        return PoolPair.of(first, second)
    pages: Any = np.concatenate([first.pages, second.pages])
    moved = dataclasses.replace(second, table=second.table + len(first.pages))
    return PoolPair.of(first.with_pages(pages), moved)


def states_in(pool: StatePool) -> tuple[np.ndarray, bool]:
    """The inverse of `state_pool`, and whether the other layers' pages are as it left them."""
    if pool.table is None:
        return np.asarray(pool.pages), True
    by_slot = np.asarray(pool.pages)[np.asarray(pool.table)]
    others_are_intact = bool((by_slot[:, [0, -1]].copy().view(np.uint8) == 0xFF).all())
    if pool.tiled:
        return np.asarray(jax.jit(StatePool.load)(pool, np.arange(len(by_slot)))), others_are_intact
    numbers = by_slot[:, 1:-1].reshape(len(by_slot), -1).view(pool.dtype)[:, : math.prod(pool.shape)]
    return numbers.reshape(-1, *pool.shape), others_are_intact


def pool_for(backend: str, pool: Any) -> Any:
    """An example's pool, with its states in the order that this back end takes."""
    if isinstance(pool, PoolPair):
        pool = pool.with_first(pool_for(backend, pool.first))
        return pool.with_second(pool_for(backend, pool.second))
    if backend != "tpu" or not isinstance(pool, StatePool) or pool.table is None:
        return pool
    states, tiled = states_in(pool)[0], dataclasses.replace(pool, tiled=True)
    return jax.device_get(jax.jit(StatePool.store)(tiled, np.arange(len(states)), states))


def random_weights(rng: np.random.Generator, outputs: int, inputs: int, dtype: DTypeLike) -> np.ndarray:
    """They keep a vector's size. Each is one of 256 values, since a real matrix must be quick to make."""
    values = (np.linspace(-1, 1, 256) * math.sqrt(3 / inputs)).astype(dtype)
    return values[rng.integers(0, 256, (outputs, inputs), np.uint8)]


def decodes(*contexts: int) -> Scenario:
    return Scenario(
        tuple(ExampleRow("decode", 1, context) for context in contexts), len(contexts), len(contexts)
    )


def prefill(length: int) -> Scenario:
    return Scenario((ExampleRow("prefill", length),), length, 1)


def padded(tokens: int) -> Scenario:
    """A step of this size, whose last eighth is padding."""
    return Scenario((ExampleRow("prefill", tokens - tokens // 8),), tokens, 1)


DECODES = Scenario(
    (ExampleRow("decode", 1, 150), ExampleRow("decode", 0, 7), ExampleRow("decode", 1, 16, in_place=False)),
    padded_tokens=4,
    padded_rows=4,
)
MIXED = Scenario(
    (
        ExampleRow("decode", 1, 37),
        ExampleRow("decode", 0, 5),
        ExampleRow("prefill", 1, 20, in_place=False),
        ExampleRow("prefill", 70, 0, snapshots=(2, 69)),
        ExampleRow("prefill", 21, 131, snapshots=(21,)),
    ),
    padded_tokens=128,
    padded_rows=8,
)


def crowded(rows: int) -> Scenario:
    """MIXED with room for this many rows, half of which have ended. They put the others far apart.

    A GPU's blocks take several rows each in so large a step, and an ended row needs no state.
    """
    first, ended, *prefills = MIXED.rows
    spread = first, *[ended] * (rows // 2), dataclasses.replace(first, in_place=False), *prefills
    return Scenario(spread, MIXED.padded_tokens + rows // 2, rows)
