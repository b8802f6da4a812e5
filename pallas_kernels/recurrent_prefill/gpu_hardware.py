"""The products and the copies, which are all that differs between Hopper and the other generations.

Both forms take their operands from swizzled shared memory, and leave float32 sums in the same registers.
"""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array

from hybridserve.pallas_kernels.common.gpu_copies import AsyncCopies
from hybridserve.pallas_kernels.common.gpu_layouts import warp_per_row
from hybridserve.pallas_kernels.common.gpu_mma import mma, mma_layouts
from hybridserve.pallas_kernels.common.gpus import Gpu
from hybridserve.pallas_kernels.common.mosaic_gpu import load, store
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.recurrent_prefill.gpu_tiles import TILE, WGMMA_ROWS, stage

type Shape = tuple[int, ...]

_STEP = 32
"""How much of its inner dimension an `mma` product loads at a time. It is one swizzled tile."""


class Sum(Protocol):
    """A float32 sum of matrix products."""

    def read(self, pending: int = 0) -> Array:
        """The sum. The latest `pending` products belong to other sums, and may still be under way."""


class Hardware(abc.ABC):
    """A block's matrix units and copies. Make one at the top of a kernel, from its `scratch`."""

    swizzle: ClassVar[int]
    """The bytes in a row of an operand's tiles."""

    @abc.abstractmethod
    def __init__(self, scratch: Any, interpret: bool) -> None: ...

    @staticmethod
    @abc.abstractmethod
    def scratch(copies: int, stages: int, interpret: bool) -> Any:
        """The scratch type for fetching `copies` arrays into each of `stages` sets of buffers."""

    @staticmethod
    @abc.abstractmethod
    def in_turn(*groups: Any) -> Any:
        """The scratch type for groups of buffers, of which each is done with before the next is written."""

    @abc.abstractmethod
    def with_sums[T](self, body: Callable[..., T], *shapes: Shape) -> T:
        """Calls `body` with a `Sum` of each shape, which starts at zero."""

    @abc.abstractmethod
    def add_to(self, initial: Array, body: Callable[[Sum], None]) -> Array:
        """`initial`, plus the products that `body` adds."""

    @abc.abstractmethod
    def multiply(self, *products: tuple[Any, Ref, Ref]) -> None:
        """For each (sum, left, right), starts adding `left @ right` to the sum. All have one inner size."""

    @abc.abstractmethod
    def commit(self) -> None:
        """Shows the stores so far to the products and copies that follow."""

    @abc.abstractmethod
    def fetch(self, copies: Sequence[tuple[Ref, Ref]], stage: Array | int = 0) -> None:
        """Starts copying each source to its buffer."""

    @abc.abstractmethod
    def wait(self, stage: Array | int = 0, prefetch: Callable[[], Any] = lambda: None) -> None:
        """Waits for a stage's buffers. `prefetch` is called as early as it can be, and is not waited for."""

    @abc.abstractmethod
    def write(self, buffer: Ref, target: Ref, *, swizzled: bool = True) -> None:
        """Starts copying a buffer to global memory."""

    @abc.abstractmethod
    def wait_for_writes(self, *, only_buffers: bool = False) -> None:
        """Waits until the writes are done, or only until their buffers are free."""

    @abc.abstractmethod
    def unhoisted(self, ref: Ref, counter: Array) -> Ref:
        """The same operand, for use in a loop that is short of registers."""

    @classmethod
    def operand(cls, shape: Shape, dtype: DTypeLike) -> Any:
        """Shared memory that a product can read, either way round."""
        tiling = plgpu.TilingTransform((8, cls.swizzle // jnp.dtype(dtype).itemsize))  # type: ignore[abstract]
        swizzle = plgpu.SwizzleTransform(cls.swizzle)  # type: ignore[abstract]
        return plgpu.SMEM(shape, dtype, transforms=(tiling, swizzle))

    def publish(self, ref: Ref, value: Array) -> None:
        """Stores an operand, and commits it."""
        stage(ref, value)
        self.commit()

    def matmul(self, left: Ref, right: Ref) -> Array:
        def multiply(product: Sum) -> Array:
            self.multiply((product, left, right))
            return product.read()

        return self.with_sums(multiply, (left.shape[0], right.shape[1]))


def hardware_of(gpu: Gpu) -> type[Hardware]:
    return _Hopper if gpu.wgmma else _Ampere


@dataclasses.dataclass(frozen=True)
class _WgmmaSum:
    accumulator: Ref

    def read(self, pending: int = 0) -> Array:
        return plgpu.wgmma_accumulator_load(self.accumulator, wait_n=pending)


class _Hopper(Hardware):
    """`wgmma` and TMA, which both run while the block goes on."""

    swizzle = 128

    def __init__(self, scratch: Any, interpret: bool) -> None:
        self._arrived = scratch

    @staticmethod
    def scratch(copies: int, stages: int, interpret: bool) -> Any:
        return plgpu.Barrier(num_arrivals=copies, num_barriers=stages)

    @staticmethod
    def in_turn(*groups: Any) -> Any:
        return groups  # a product or a write may still be reading the last group

    def with_sums[T](self, body: Callable[..., T], *shapes: Shape) -> T:
        accumulators = (plgpu.ACC((rows, columns), jnp.float32) for rows, columns in shapes)
        return pl.run_scoped(lambda *refs: body(*map(_WgmmaSum, refs)), *accumulators)

    def add_to(self, initial: Array, body: Callable[[Sum], None]) -> Array:
        return pl.run_state(lambda ref: body(_WgmmaSum(ref)))(plgpu.ACC.init(initial))

    def multiply(self, *products: tuple[_WgmmaSum, Ref, Ref]) -> None:
        for total, left, right in products:
            plgpu.wgmma(total.accumulator, left, right)

    def commit(self) -> None:
        plgpu.commit_smem()

    def fetch(self, copies: Sequence[tuple[Ref, Ref]], stage: Array | int = 0) -> None:
        for source, buffer in copies:
            plgpu.copy_gmem_to_smem(source, buffer, self._arrived.at[stage])

    def wait(self, stage: Array | int = 0, prefetch: Callable[[], Any] = lambda: None) -> None:
        prefetch()
        plgpu.barrier_wait(self._arrived.at[stage])

    def write(self, buffer: Ref, target: Ref, *, swizzled: bool = True) -> None:
        plgpu.copy_smem_to_gmem(buffer, target)

    def wait_for_writes(self, *, only_buffers: bool = False) -> None:
        plgpu.wait_smem_to_gmem(0, wait_read_only=only_buffers)

    def unhoisted(self, ref: Ref, counter: Array) -> Ref:
        """At an address that seems to depend on the counter, so that none is worked out before the loop."""
        zero = counter >> 30
        return ref.at[pl.ds(zero * WGMMA_ROWS, ref.shape[0])]


@dataclasses.dataclass
class _MmaSum:
    value: Array

    def read(self, pending: int = 0) -> Array:
        return self.value


class _Ampere(Hardware):
    """`mma` and `cp.async`, which every later generation has too. Products and writes finish at once."""

    swizzle = 64  # each doubling takes twice as many registers for addresses

    def __init__(self, scratch: Any, interpret: bool) -> None:
        self._copies, self._interpret = AsyncCopies(scratch), interpret

    @staticmethod
    def scratch(copies: int, stages: int, interpret: bool) -> Any:
        return AsyncCopies.scratch(interpret)

    @staticmethod
    def in_turn(*groups: Any) -> Any:
        return plgpu.RefUnion(*groups)

    def with_sums[T](self, body: Callable[..., T], *shapes: Shape) -> T:
        zeros = (plgpu.layout_cast(jnp.zeros(shape, jnp.float32), TILE) for shape in shapes)
        return body(*(_MmaSum(initial) for initial in zeros))

    def add_to(self, initial: Array, body: Callable[[Sum], None]) -> Array:
        total = _MmaSum(initial)
        body(total)
        return total.read()

    def multiply(self, *products: tuple[_MmaSum, Ref, Ref]) -> None:
        """The products take each step together, and so load a right operand that they share only once."""
        totals, lefts, rights = zip(*products, strict=True)
        layouts = mma_layouts(lefts[0].dtype)

        def add(step: Array, values: list[Array]) -> list[Array]:
            inner = pl.ds(step * _STEP, _STEP)
            a = [plgpu.load(left.at[:, inner], layout=layouts.lhs) for left in lefts]
            b = [plgpu.load(right.at[inner], layout=layouts.rhs) for right in rights]
            return [mma(*operands, self._interpret) for operands in zip(values, a, b, strict=True)]

        # Unrolled, ptxas would make all the loads first, and run out of registers.
        values = lax.fori_loop(0, lefts[0].shape[1] // _STEP, add, [total.value for total in totals])
        for total, value in zip(totals, values, strict=True):
            total.value = value

    def commit(self) -> None:
        """Pallas puts a barrier on each side of a store, and these products need no more."""

    def fetch(self, copies: Sequence[tuple[Ref, Ref]], stage: Array | int = 0) -> None:
        self._copies.start(*(pair for copy in copies for pair in _by_matrix(*copy)))

    def wait(self, stage: Array | int = 0, prefetch: Callable[[], Any] = lambda: None) -> None:
        self._copies.wait()
        prefetch()

    def write(self, buffer: Ref, target: Ref, *, swizzled: bool = True) -> None:
        for matrix, place in _by_matrix(buffer, target):
            if swizzled:
                layout = plgpu.Layout.SMEM_GMEM_COPY(matrix.shape, matrix.dtype, self.swizzle)
                store(place, plgpu.load(matrix, layout=layout))
            else:
                store(place, load(matrix, warp_per_row(matrix.shape[0], matrix.shape[1], vector=2)))

    def wait_for_writes(self, *, only_buffers: bool = False) -> None:
        """A write has read its buffer when it returns."""

    def unhoisted(self, ref: Ref, counter: Array) -> Ref:
        return ref  # operands share their few offsets, and a base for each would take more registers


def _by_matrix(source: Ref, target: Ref) -> list[tuple[Ref, Ref]]:
    """Splits the copy of a stack of matrices."""
    if len(source.shape) < 3:
        return [(source, target)]
    return [(source.at[index], target.at[index]) for index in range(source.shape[0])]
