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


class PageTable(NamedTuple):
    """A `StatePool`'s table and first column, as a kernel's arguments or as references to them."""

    pages: Ref
    first: Ref


class Pieces:
    """A pool as `ref`, which is [pieces, *shape]. A kernel takes `table`, to `locate` them by."""

    def __init__(self, pool: StatePool, shape: tuple[int, ...]) -> None:
        self._pool, self._per_page = pool, pool.page.holds(pool.dtype) // math.prod(shape)
        self.ref = jax.new_ref(
            as_type(pool.pages.reshape(len(pool.pages), -1), pool.dtype).reshape(
                len(pool.pages) * self._per_page, *shape
            )
        )
        self.table = None if pool.table is None else PageTable(pool.table, jnp.reshape(pool.first, 1))

    def locate(self, table: PageTable | None, slot: Array, piece: Array) -> Array:
        """Where in `ref` a state has its piece of this number. It is null if the slot is."""
        page = slot
        if table is not None:
            page = table.pages[jnp.maximum(slot, 0), table.first[0] + lax.div(piece, self._per_page)]
        return jnp.where(slot == NULL_SLOT, NULL_SLOT, page * self._per_page + lax.rem(piece, self._per_page))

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
