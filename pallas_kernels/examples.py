"""Made-up batches on which kernels are checked and timed."""

import dataclasses
from typing import Any, Literal

import numpy as np
from jax.typing import DTypeLike

from hybridserve.pallas_kernels.rows import NULL_SLOT, PageTable, Rows, StateSlots


@dataclasses.dataclass(frozen=True)
class Row:
    kind: Literal["decode", "prefill"]
    length: int
    context: int = 0
    """Tokens already cached. With none, the row starts from the null slot."""
    in_place: bool = True
    """Whether a row with a context writes the slot that it reads."""
    snapshots: tuple[int, ...] = ()
    """How many of the row's tokens each snapshot covers."""
    poisoned: bool = False
    """Whether the row's inputs are NaN, which must reach no other row."""


@dataclasses.dataclass(frozen=True)
class Scenario:
    rows: tuple[Row, ...]
    padded_tokens: int
    padded_rows: int

    def of_kind(self, *kinds: str) -> list[Row]:
        return [row for row in self.rows if row.kind in kinds and row.length]

    def starts(self) -> list[int]:
        return np.cumsum([0, *(max(row.length, 1) for row in self.rows)])[:-1].tolist()

    def mask(self, *kinds: str) -> np.ndarray:
        """The tokens of healthy rows of these kinds."""
        mask = np.zeros(self.padded_tokens, bool)
        for row, start in zip(self.rows, self.starts(), strict=True):
            mask[start : start + row.length] = row.kind in kinds and not row.poisoned
        return mask

    def layout(self) -> Rows:
        decodes = sum(row.kind == "decode" for row in self.rows)
        counts: Any = np.int32(decodes), np.int32(len(self.rows))
        return Rows(
            counts[0],
            counts[1],
            starts=self._per_row(self.starts(), self.padded_tokens),
            lengths=self._per_row([row.length for row in self.rows], 0),
            decode_only=decodes == len(self.rows),
        )

    def activations(self, values: np.ndarray, dtype: DTypeLike) -> np.ndarray:
        """`values`, one per token, with NaN at every token outside a healthy row."""
        values = values.astype(dtype)
        values[~self.mask("decode", "prefill")] = np.nan
        return values

    def states(
        self, rng: np.random.Generator, shape: tuple[int, ...], dtype: DTypeLike
    ) -> tuple[np.ndarray, StateSlots]:
        """A pool in which only the slots to be read hold numbers, and each row's slots."""
        count = 1 + sum(2 + len(row.snapshots) for row in self.rows)
        free = rng.permutation(count).tolist()
        pool = np.full((count, *shape), np.nan, dtype)
        reads, writes = [], []
        snapshot: Any = np.full(self.padded_tokens, NULL_SLOT, np.int32)
        for row, start in zip(self.rows, self.starts(), strict=True):
            read = write = NULL_SLOT
            if row.length and row.context:
                read = free.pop()
                pool[read] = rng.standard_normal(shape, np.float32)
            if row.length:
                write = read if row.context and row.in_place else free.pop()
            for covered in row.snapshots:
                snapshot[start + covered - 1] = free.pop()
            reads.append(read)
            writes.append(write)
        return pool, StateSlots(self._per_row(reads, NULL_SLOT), self._per_row(writes, NULL_SLOT), snapshot)

    def pages(
        self, rng: np.random.Generator, shape: tuple[int, int, int], dtype: DTypeLike, *, written: bool
    ) -> tuple[np.ndarray, PageTable]:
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
        return pool, PageTable(table, self._per_row(owners, 0), contexts)

    def _per_row(self, values: list[int], padding: int) -> Any:
        return np.array(values + [padding] * (self.padded_rows - len(values)), np.int32)


def decodes(*contexts: int) -> Scenario:
    return Scenario(tuple(Row("decode", 1, context) for context in contexts), len(contexts), len(contexts))


def prefill(length: int) -> Scenario:
    return Scenario((Row("prefill", length),), length, 1)


DECODES = Scenario(
    (Row("decode", 1, 150), Row("decode", 0, 7), Row("decode", 1, 16, in_place=False)),
    padded_tokens=4,
    padded_rows=4,
)
MIXED = Scenario(
    (
        Row("decode", 1, 37),
        Row("decode", 0, 5),
        Row("prefill", 1, 20, in_place=False),
        Row("prefill", 70, 0, snapshots=(2, 69)),
        Row("prefill", 21, 131, snapshots=(21,)),
    ),
    padded_tokens=128,
    padded_rows=8,
)
