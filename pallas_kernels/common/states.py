"""Recurrent states that lie in attention's pages, so that one pool of memory serves both.

A state's bytes fill whole pages, in any order, and a table gives each slot's pages. A page keeps its own
shape and type, so states are only ever moved through it as bits.
"""

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from hybridserve.pallas_kernels.common import tiled_order
from hybridserve.pallas_kernels.common.rows import NULL_SLOT
from hybridserve.pallas_kernels.common.xla_support import as_type, gather, scatter, unfused_on_cpu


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

    def pieces(self) -> list["Page"]:
        """Its corners that are pages in their own right in `tiled_order`, smallest first."""
        return [Page(shape, self.dtype) for shape in tiled_order.piece_shapes(self.shape, self.dtype)]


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
    tiled: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether a state's bytes lie in `tiled_order`, as the TPU kernels need. Ignored with no table."""

    @classmethod
    def dense(cls, states: Array) -> Self:
        return cls(states, None, 0, states.shape[1:], states.dtype.name)

    @property
    def page(self) -> Page:
        return Page(self.pages.shape[1:], self.pages.dtype.name)

    def with_pages(self, pages: Array) -> Self:
        return dataclasses.replace(self, pages=pages)

    def parts(self, most_bytes: int) -> int:
        """Into how many runs of whole pages a state's first axis can be halved, down to `most_bytes` each."""
        count, nbytes = 1, math.prod(self.shape) * np.dtype(self.dtype).itemsize
        if self.table is None or self.tiled or nbytes % self.page.nbytes:
            return count
        most = math.gcd(self.shape[0], nbytes // self.page.nbytes)
        while nbytes > count * most_bytes and most % (2 * count) == 0:
            count *= 2
        return count

    def part(self, index: Int[Array, ""], count: int) -> Self:
        """A pool of one of each state's `count` parts."""
        shape = self.shape[0] // count, *self.shape[1:]
        first = self.first + index * self.page.count(shape, self.dtype)
        return dataclasses.replace(self, shape=shape, first=first)

    def load(self, slots: Int[Array, "*n"]) -> Array:
        """The states in `slots`, with zeros for a null one."""
        blocks = unfused_on_cpu(gather(self.pages, jnp.maximum(self.pages_of(slots), 0), block=self._block))
        if self._is_tiled:
            bits = tiled_order.to_state(blocks, self.shape, self._bits).reshape(*slots.shape, -1)
        else:
            bits = as_type(blocks.reshape(*slots.shape, -1), self._bits)[..., : math.prod(self.shape)]
        bits = jnp.where((slots != NULL_SLOT)[..., None], bits, 0)
        return unfused_on_cpu(as_type(bits, self.dtype)).reshape(*slots.shape, *self.shape)

    def store(self, slots: Int[Array, "*n"], states: Array) -> Self:
        """Writes each state to its slot, unless that is null."""
        pages = self.pages_of(slots)
        bits = as_type(states.astype(self.dtype), self._bits).reshape(*slots.shape, *self.shape)
        if self._is_tiled:
            blocks = tiled_order.to_pieces(bits, (*pages.shape, *self._block), self.page.dtype)
        else:
            room = Page((pages.shape[-1], *self._block), self.page.dtype).holds(self.dtype)
            if missing := room - math.prod(self.shape):
                padding = [(0, 0)] * slots.ndim + [(0, missing)]
                # If it fuses this with the bitcast, jax 0.11's CPU code flushes what look like denormals.
                bits = unfused_on_cpu(jnp.pad(unfused_on_cpu(bits).reshape(*slots.shape, -1), padding))
            ratio = np.dtype(self.page.dtype).itemsize // bits.dtype.itemsize
            words = bits.reshape(-1, ratio) if ratio > 1 else bits
            blocks = unfused_on_cpu(jax.lax.bitcast_convert_type(words, self.page.dtype))
        pages = jnp.where(pages == NULL_SLOT, len(self.pages), pages).reshape(-1)
        return self.with_pages(scatter(self.pages, pages, blocks.reshape(-1, *self._block)))

    def pages_of(self, slots: Int[Array, "*n"]) -> Int[Array, "*n count"]:
        """The pages of each slot's state. A null slot's are null."""
        count = self.page.count(self.shape, self.dtype)
        return jax.lax.dynamic_slice_in_dim(self.table_rows(slots), self.first, count, -1)

    def table_rows(self, slots: Int[Array, "*n"]) -> Int[Array, "*n state_pages"]:
        """All of each slot's pages. This depends on no layer, so XLA computes it once per step."""
        if self.table is None:
            return jnp.asarray(slots)[..., None]
        return jnp.where((slots == NULL_SLOT)[..., None], NULL_SLOT, jnp.asarray(self.table)[slots])

    @property
    def _bits(self) -> str:
        """A state is padded and selected as integers, since XLA may change a float's denormals and NaNs."""
        return f"uint{8 * np.dtype(self.dtype).itemsize}"

    @property
    def _is_tiled(self) -> bool:
        return self.tiled and self.table is not None

    @property
    def _block(self) -> tuple[int, ...]:
        """The part of each page that is moved: all of it, or the corner that holds a small state."""
        if self.table is None:
            return self.page.shape
        if self.tiled:
            enough = (piece for piece in self.page.pieces() if piece.count(self.shape, self.dtype) == 1)
            return next(enough, self.page).shape
        *outer, rows, width = self.page.shape
        needed = Page((_ROW_MULTIPLE, width), self.page.dtype).count(self.shape, self.dtype) * _ROW_MULTIPLE
        return (*[1] * len(outer), needed, width) if needed < rows else self.page.shape


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PoolPair:
    """Two kinds of state that one op updates. Where they share their pages, only the first holds them."""

    first: StatePool
    other: StatePool
    """The second, perhaps without its pages."""

    @classmethod
    def of(cls, first: StatePool, second: StatePool) -> Self:
        """States that have a table lie in the same pages."""
        no_pages: Any = None
        return cls(first, second if second.table is None else second.with_pages(no_pages))

    @property
    def shares_pages(self) -> bool:
        return self.other.table is not None

    @property
    def second(self) -> StatePool:
        return self.other.with_pages(self.first.pages) if self.shares_pages else self.other

    def with_first(self, first: StatePool) -> Self:
        return dataclasses.replace(self, first=first)

    def with_second(self, second: StatePool) -> Self:
        return self.of(self.first.with_pages(second.pages) if self.shares_pages else self.first, second)


_ROW_MULTIPLE = 4
"""Rows of bytes that make whole 32-bit words, however they are paired."""
