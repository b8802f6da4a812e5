"""How a GPU kernel reaches the states that lie in pages.

A GPU's arrays are plain rows of bytes, so XLA views the pages as pieces of states at no cost. A kernel
chooses the pieces' shape, and each must lie within a page.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.common.rows import NULL_SLOT
from hybridserve.pallas_kernels.common.states import Page, StatePool
from hybridserve.pallas_kernels.common.xla_support import as_type


class SlotPages(NamedTuple):
    """The pages of some slots, as a kernel's arguments or as references to them.

    They are gathered beforehand, so that a block waits for one load before its state's, and not for two.
    """

    rows: Ref
    first: Ref

    @classmethod
    def of(cls, pool: StatePool, slots: Array) -> "SlotPages":
        return cls(pool.table_rows(slots), jnp.reshape(pool.first, 1))


class Pieces:
    """A pool as `ref`, which is [pieces, *shape]."""

    def __init__(self, pool: StatePool, shape: tuple[int, ...]) -> None:
        self._pool, self._per_page = pool, pool.page.holds(pool.dtype) // math.prod(shape)
        numbers = as_type(pool.pages.reshape(len(pool.pages), -1), pool.dtype)
        self.ref = jax.new_ref(numbers.reshape(len(numbers) * self._per_page, *shape))

    def pages_of(self, slots: Array) -> SlotPages:
        return SlotPages.of(self._pool, slots)

    def locate(self, pages: SlotPages, index: Array, piece: Array) -> Array:
        """Where in `ref` the slot at `index` has its piece of this number. It is null if the slot is."""
        page = pages.rows[index, pages.first[0] + lax.div(piece, self._per_page)]
        return jnp.where(page == NULL_SLOT, NULL_SLOT, page * self._per_page + lax.rem(piece, self._per_page))

    def updated_pool(self) -> StatePool:
        pages = self._pool.pages
        numbers = jax.freeze(self.ref).reshape(len(pages), -1)
        return self._pool.with_pages(as_type(numbers, pages.dtype.name).reshape(pages.shape))


def unsupported_page(page: Page | None, numbers: int, dtype: str) -> str | None:
    """Why pieces of this many numbers do not fill a page, if they do not."""
    if page and page.holds(dtype) % numbers:
        piece = numbers * np.dtype(dtype).itemsize
        return f"needs a page to be a multiple of {piece:,} bytes, not {page.nbytes:,}"
    return None
