"""A ring of on-chip buffers, through which pieces of a pool stream while others are computed on."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array

from hybridserve.pallas_kernels.common.mosaic_tpu import Scalar, remainder, repeat
from hybridserve.pallas_kernels.common.op import Ref


class Transfer(Protocol):
    def start(self, semaphore: Ref) -> None: ...

    def wait(self, semaphore: Ref) -> None: ...


class Copy(NamedTuple):
    source: Ref
    target: Ref
    wanted: Array | bool = True

    def start(self, semaphore: Ref) -> None:
        pl.when(self.wanted)(lambda: pltpu.make_async_copy(self.source, self.target, semaphore).start())

    def wait(self, semaphore: Ref) -> None:
        pl.when(self.wanted)(lambda: pltpu.make_async_copy(self.source, self.target, semaphore).wait())


@dataclasses.dataclass(frozen=True)
class Ring:
    """Items 0 to `count` each take a buffer, in turn. None may load what another stores.

    Half of the buffers are being filled ahead of the current item, and the rest drain behind it.
    """

    count: Array
    loads: Callable[[Array, Array], Sequence[Transfer]]
    """The transfers that bring an item into a buffer, given the index of each."""
    stores: Callable[[Array, Array], Sequence[Transfer]]
    semaphores: Ref
    """One per buffer. Its loads are all awaited before its stores start, and the reverse."""

    @property
    def depth(self) -> int:
        return self.semaphores.shape[0]

    def buffer(self, item: Scalar) -> Array:
        return remainder(item, self.depth)

    def acquire(self, item: Array) -> None:
        """Waits until the item is in its buffer, having started the loads of later ones."""

        def prefetch(later: Array) -> None:
            pl.when(later >= self.depth)(lambda: self._wait(self.stores, later - self.depth))
            self._start(self.loads, later)

        furthest = item + self.depth // 2
        repeat(jnp.where(item == 0, 0, furthest), jnp.minimum(furthest + 1, self.count), prefetch)
        self._wait(self.loads, item)

    def release(self, item: Array) -> None:
        """Starts the item's stores. After the last item, waits for all that are in flight."""
        self._start(self.stores, item)
        oldest = jnp.where(item == self.count - 1, jnp.maximum(self.count - self.depth, 0), self.count)
        repeat(oldest, self.count, lambda earlier: self._wait(self.stores, earlier))

    def stream(self, compute: Callable[[Array, Array], None]) -> None:
        """Calls `compute(item, buffer)` for every item."""

        def step(item: Array) -> None:
            self.acquire(item)
            compute(item, self.buffer(item))
            self.release(item)

        repeat(0, self.count, step)

    def _start(self, transfers: Callable[[Array, Array], Sequence[Transfer]], item: Array) -> None:
        buffer = self.buffer(item)
        for transfer in transfers(item, buffer):
            transfer.start(self.semaphores.at[buffer])

    def _wait(self, transfers: Callable[[Array, Array], Sequence[Transfer]], item: Array) -> None:
        buffer = self.buffer(item)
        for transfer in transfers(item, buffer):
            transfer.wait(self.semaphores.at[buffer])
