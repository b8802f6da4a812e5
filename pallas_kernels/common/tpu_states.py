"""How a TPU kernel reaches the states that lie in pages.

A TPU's arrays are tiled, so pages cannot be viewed as states. Pieces of pages are copied as they are to a
buffer in VMEM, and converted in registers, as `tiled_order` explains.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Int

from hybridserve.pallas_kernels.common import mosaic_tpu, tiled_order
from hybridserve.pallas_kernels.common.mosaic_tpu import Scalar, quotient, remainder
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.common.rows import NULL_SLOT
from hybridserve.pallas_kernels.common.states import Page, StatePool
from hybridserve.pallas_kernels.common.tiled_order import Shape

type PageList = Callable[[Scalar], Array]
"""Reads one of a state's page numbers from scalar memory."""

_COPY_COST_BYTES = 8 << 10
"""What starting a copy is taken to cost, when many exact copies are weighed against a few with waste."""
_MOST_UNROLLED_COPIES = 32


def unsupported_page(page: Page | None) -> str | None:
    if page is None:
        return None
    if page.dtype == "float16":
        return 'TPU kernels cannot hold states in float16 pages; set kv_cache_dtype="bfloat16"'
    return mosaic_tpu.unfilled_lanes("an entry of the pages that hold the states", page.shape[-1])


class RowPages(NamedTuple):
    """The pages of the states that each row reads and writes. The whole table would not fit scalar memory."""

    read: Int[Array, "R count"]
    write: Int[Array, "R count"]

    @classmethod
    def of(cls, pool: StatePool, read: Int[Array, "R"], write: Int[Array, "R"]) -> Self:
        return cls(pool.pages_of(read), pool.pages_of(write))


@dataclasses.dataclass(frozen=True)
class StateParts:
    """A state cut along its rows into parts. A kernel holds one at a time, as some pieces of pages."""

    shape: Shape
    """A part's."""
    dtype: str
    count: int
    page: Page
    piece: Shape
    """What one copy moves."""
    is_dense: bool

    @classmethod
    def of(cls, pool: StatePool, shape: Shape) -> Self:
        count = math.prod(pool.shape) // math.prod(shape)
        if pool.table is None:
            page = Page((count * shape[0], *shape[1:]), pool.dtype)
            return cls(shape, pool.dtype, count, page, shape, is_dense=True)
        if not pool.tiled:
            raise ValueError("The TPU kernels need a StatePool with tiled=True.")
        return cls(shape, pool.dtype, count, pool.page, _best_piece(pool, shape, count), is_dense=False)

    @property
    def num_pieces(self) -> int:
        """Of one part."""
        return Page(self.piece, self.page.dtype).count(self.shape, self.dtype)

    def pages_in(self, pool: StatePool) -> Array:
        """The pool as the kernel takes it."""
        return pool.pages.reshape(len(pool.pages), *self.page.shape)

    def buffers(self, depth: int) -> Any:
        return pltpu.VMEM((depth, self.num_pieces, *self.piece), jnp.dtype(self.page.dtype))

    def unpack(self, buffer: Ref) -> Array:
        if self.is_dense:
            return buffer[0]
        return tiled_order.to_state(buffer[...], self.shape, self.dtype, pltpu.bitcast)

    def pack(self, part: Array, buffer: Ref) -> None:
        if self.is_dense:
            buffer[0] = part.astype(self.dtype)
        else:
            buffer[...] = tiled_order.to_pieces(
                part.astype(self.dtype), buffer.shape, buffer.dtype, pltpu.bitcast
            )

    def of_row(self, pages: Any, row: Array) -> PageList:
        """`pages` is one of a `RowPages`."""
        start = row * pl.cdiv(self.count * self.num_pieces, self._pieces_per_page)
        return lambda index: pages[start + index]

    def read(self, pool: Ref, pages: PageList, part: Scalar, buffer: Ref) -> "PartTransfer":
        return PartTransfer(self, pool, pages, part, buffer, is_read=True)

    def write(self, pool: Ref, pages: PageList, part: Scalar, buffer: Ref) -> "PartTransfer":
        return PartTransfer(self, pool, pages, part, buffer, is_read=False)

    def locate(self, pool: Ref, pages: PageList, piece: Array) -> Ref:
        """A state's piece of this number."""
        page, place = _divide(piece, self._pieces_per_page)
        window: list[Any] = [slice(size) for size in self.piece]
        for axis in (1, 2, 0):  # in the order of a page's strips
            if (fitting := self.page.shape[axis] // (size := self.piece[axis])) > 1:
                place, index = _divide(place, fitting)
                window[axis] = pl.ds(pl.multiple_of(index * size, size), size)
        return pool.at[pages(page), *window]

    @property
    def _pieces_per_page(self) -> int:
        return math.prod(self.page.shape) // math.prod(self.piece)


class PartTransfer(NamedTuple):
    """The copies of one part of a state, to its buffer or from it. A null slot reads as zeros."""

    parts: StateParts
    pool: Ref
    pages: PageList
    part: Scalar
    buffer: Ref
    is_read: bool

    def start(self, semaphore: Ref) -> None:
        count = self.parts.num_pieces

        def copy(index: Array, _: None) -> None:
            ends = self.parts.locate(self.pool, self.pages, self.part * count + index), self.buffer.at[index]
            source, target = ends if self.is_read else reversed(ends)
            pltpu.make_async_copy(source, target, semaphore).start()

        def copy_all() -> None:
            jax.lax.fori_loop(0, count, copy, None, unroll=count <= _MOST_UNROLLED_COPIES)

        def skip() -> None:
            if self.is_read:
                self.buffer[...] = jnp.zeros(self.buffer.shape, self.buffer.dtype)

        jax.lax.cond(self._is_wanted, copy_all, skip)

    def wait(self, semaphore: Ref) -> None:
        """A semaphore counts bytes, so one wait covers all the copies."""
        pl.when(self._is_wanted)(lambda: pltpu.make_async_copy(self.buffer, self.buffer, semaphore).wait())

    @property
    def _is_wanted(self) -> Array:
        return self.pages(0) != NULL_SLOT


def _best_piece(pool: StatePool, part: Shape, parts: int) -> Shape:
    """The piece that moves a part soonest. None may straddle two pages or two parts."""

    def fits(piece: Page) -> bool:
        if parts == 1 and piece.count(part, pool.dtype) == 1:
            return True
        divides_part = math.prod(part) % piece.holds(pool.dtype) == 0
        tiles_page = all(whole % size == 0 for whole, size in zip(pool.page.shape, piece.shape, strict=True))
        return tiles_page and (parts == 1 or divides_part)

    def cost(piece: Page) -> int:
        return piece.count(part, pool.dtype) * (piece.nbytes + _COPY_COST_BYTES)

    if (best := min(filter(fits, pool.page.pieces()), key=cost, default=None)) is None:
        raise ValueError(f"A TPU cannot copy states of {pool.shape} in parts of {part} from {pool.page}.")
    return best.shape


def _divide(index: Array, size: int) -> tuple[Array, Array]:
    return quotient(index, size), remainder(index, size)
