"""Recurrent states that lie in attention's pages, so that one pool of memory serves both.

A state's bytes fill whole pages, in any order, and a table gives each slot's pages. A page keeps its own
shape and type, so states are only ever moved through it as bits.
"""

import dataclasses
import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from hybridserve.pallas_kernels.common.rows import NULL_SLOT
from hybridserve.pallas_kernels.common.xla_support import gather, scatter


@dataclasses.dataclass(frozen=True)
class Page:
    """The form of the pages that hold states."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def holds(self, dtype: str) -> int:
        """How many numbers of this type fit in a page."""
        return self.nbytes // np.dtype(dtype).itemsize

    def count(self, shape: tuple[int, ...], dtype: str) -> int:
        """How many pages a state takes."""
        return -(-math.prod(shape) // self.holds(dtype))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StatePool:
    """One kind of state of one layer, for every slot. A slot's state begins in page `table[slot, first]`.

    With no table, `pages` is a pool of these states alone, and each of its "pages" is one slot's.
    """

    pages: Array
    table: Int[Array, "slots state_pages"] | None
    first: Int[Array, ""] | int
    """It is no static value, so that layers of one kind share a trace and a kernel."""
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    dtype: str = dataclasses.field(metadata={"static": True})

    @classmethod
    def dense(cls, states: Array) -> Self:
        return cls(states, None, 0, states.shape[1:], states.dtype.name)

    @property
    def page(self) -> Page:
        return Page(self.pages.shape[1:], self.pages.dtype.name)

    def with_pages(self, pages: Array) -> Self:
        return dataclasses.replace(self, pages=pages)

    def load(self, slots: Int[Array, "*n"]) -> Array:
        """The states in `slots`, with zeros for a null one."""
        blocks = gather(self.pages, self._pages_of(slots), block=self._block)
        numbers = as_type(blocks.reshape(*slots.shape, -1), self.dtype)[..., : math.prod(self.shape)]
        return jnp.where((slots != NULL_SLOT)[..., None], numbers, 0).reshape(*slots.shape, *self.shape)

    def store(self, slots: Int[Array, "*n"], states: Array) -> Self:
        """Writes each state to its slot, unless that is null."""
        pages = jnp.where((slots == NULL_SLOT)[..., None], len(self.pages), self._pages_of(slots))
        numbers = states.astype(self.dtype).reshape(*slots.shape, -1)
        room = Page((pages.shape[-1], *self._block), self.page.dtype).holds(self.dtype)
        numbers = jnp.pad(numbers, [(0, 0)] * slots.ndim + [(0, room - numbers.shape[-1])])
        blocks = as_type(numbers, self.page.dtype).reshape(-1, *self._block)
        return self.with_pages(scatter(self.pages, pages.reshape(-1), blocks))

    def _pages_of(self, slots: Int[Array, "*n"]) -> Int[Array, "*n count"]:
        slots = jnp.maximum(slots, 0)[..., None]
        if self.table is None:
            return slots
        return self.table[slots, self.first + jnp.arange(self.page.count(self.shape, self.dtype))]

    @property
    def _block(self) -> tuple[int, ...]:
        """The part of each page that is moved: all of it, or the first rows, if they hold a small state."""
        if self.table is None:
            return self.page.shape
        *outer, rows, width = self.page.shape
        needed = Page((_ROW_MULTIPLE, width), self.page.dtype).count(self.shape, self.dtype) * _ROW_MULTIPLE
        return (*[1] * len(outer), needed, width) if needed < rows else self.page.shape


_ROW_MULTIPLE = 4
"""Rows of bytes that make whole 32-bit words, however they are paired."""


def as_type(x: Array, dtype: str) -> Array:
    """The same bits as numbers of another type, so that the last axis may change its length."""
    if (ratio := np.dtype(dtype).itemsize // x.dtype.itemsize) > 1:
        x = x.reshape(*x.shape[:-1], -1, ratio)
    bits = jax.lax.bitcast_convert_type(x, dtype)
    return bits.reshape(*x.shape[:-1], -1) if bits.ndim > x.ndim else bits
