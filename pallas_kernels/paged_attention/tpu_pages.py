"""Streams each segment's pages to the chip, a block at a time, without a pause between segments.

The page table is too large for scalar memory, so there are three stages. While one block is in use,
the pages of the next are arriving, and so is the window of the table that lists the one after.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Int

from hybridserve.pallas_kernels.common.mosaic_tpu import LANES, iota, quotient, remainder, repeat
from hybridserve.pallas_kernels.common.op import Ref

TABLE_WINDOW = LANES
"""Entries of the table per copy. A block has at most this many pages."""
LOOKAHEAD = 2
"""How many dead segments must follow the last live one."""


class PageBlock(NamedTuple):
    segment: Array
    position: Array
    """Of the block's first entry."""
    horizon: Array
    """How many positions the segment sees. It is 0 past the last segment."""


def scratch(pages: Array, block_size: int) -> list[Any]:
    """The last three fields of a `PageStream`."""
    return [
        pltpu.VMEM((2, block_size // pages.shape[2], *pages.shape[1:]), pages.dtype),
        pltpu.SMEM((1, TABLE_WINDOW), jnp.int32),
        pltpu.SemaphoreType.DMA((3,)),
    ]


@dataclasses.dataclass(frozen=True)
class PageStream:
    owners: Int[Array, "segments"]
    horizons: Int[Array, "segments"]
    table: Ref
    pages: Ref
    buffers: Ref
    window: Ref
    semaphores: Ref
    """One for each of the two buffers, and one for the window."""

    @property
    def page_size(self) -> int:
        return self.pages.shape[2]

    @property
    def block_size(self) -> int:
        return self.buffers.shape[1] * self.page_size

    def open(self, block: PageBlock) -> None:
        """Starts on the first block of all, which takes buffer 0."""
        self._request_window(block)
        self._request_pages(block, jnp.int32(0))

    def receive(self, block: PageBlock, buffer: Array) -> None:
        """Requests the following block into the other buffer, and waits for this one."""
        self._request_pages(self._following(block), 1 - buffer)
        is_full = block.position + self.block_size <= block.horizon

        def wait_for_each_page() -> None:
            repeat(0, self._live_pages(block), lambda _: self._wait(self.buffers.at[buffer, 0], buffer))

        jax.lax.cond(is_full, lambda: self._wait(self.buffers.at[buffer], buffer), wait_for_each_page)
        self._clear_from(block.horizon - block.position, buffer)

    def _clear_from(self, first_unseen: Array, buffer: Array) -> None:
        """Even a weight of zero would pass on the NaNs that may lie past the horizon.

        This is a loop, over halves of the block, because the compiler turns a branch into predicated
        instructions that would take their time on every block.
        """
        halves = min(2, self.buffers.shape[1])
        count, half_size = self.buffers.shape[1] // halves, self.block_size // halves
        shape = count, 1, *self.buffers.shape[3:]

        def clear(half: Array) -> None:
            is_seen = iota(shape, 0) * self.page_size + iota(shape, 2) < first_unseen - half * half_size
            pages = buffer, pl.ds(half * count, count)
            self.buffers[pages] = jnp.where(is_seen, self.buffers[pages], 0)

        repeat(quotient(first_unseen, half_size), halves, clear)

    def _wait(self, filled: Ref, buffer: Array) -> None:
        """A semaphore counts bytes, so one wait can cover many copies."""
        pltpu.make_async_copy(filled, filled, self.semaphores.at[buffer]).wait()

    def _following(self, block: PageBlock) -> PageBlock:
        position = block.position + self.block_size
        continues = position < block.horizon
        segment = jnp.where(continues, block.segment, block.segment + 1)
        return PageBlock(segment, jnp.where(continues, position, 0), self.horizons[segment])

    def _live_pages(self, block: PageBlock) -> Array:
        entries = jnp.minimum(block.horizon - block.position, self.block_size)
        return quotient(entries + self.page_size - 1, self.page_size)

    def _window_copy(self, owner: Array | int, first: Array | int) -> Any:
        source = self.table.at[pl.ds(owner, 1), pl.ds(first, TABLE_WINDOW)]
        return pltpu.make_async_copy(source, self.window, self.semaphores.at[2])

    def _request_window(self, block: PageBlock) -> None:
        @pl.when(block.horizon > 0)
        def _() -> None:
            first = quotient(block.position, self.page_size * TABLE_WINDOW) * TABLE_WINDOW
            self._window_copy(self.owners[block.segment], pl.multiple_of(first, TABLE_WINDOW)).start()

    def _request_pages(self, block: PageBlock, buffer: Array) -> None:
        first = remainder(quotient(block.position, self.page_size), TABLE_WINDOW)

        def request(index: Array) -> None:
            page = self.pages.at[self.window[0, first + index]]
            pltpu.make_async_copy(page, self.buffers.at[buffer, index], self.semaphores.at[buffer]).start()

        @pl.when(block.horizon > 0)
        def _() -> None:
            self._window_copy(0, 0).wait()
            repeat(0, self._live_pages(block), request)
            self._request_window(self._following(block))
