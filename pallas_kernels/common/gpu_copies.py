"""Asynchronous copies into shared memory with `cp.async`, which every NVIDIA GPU from Ampere on has.

Pallas uses that instruction only where there is no TMA. Asking Mosaic for it by name gives every
generation the same code, so that a Hopper GPU can check it.
"""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax._src import state
from jax._src.pallas.mosaic_gpu import core as gpu_core
from jax._src.pallas.mosaic_gpu import lowering
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import Primitive
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, nvvm

from hybridserve.pallas_kernels.common.op import Ref

_THREADS, _BYTES = 128, 16
"""Each thread of a warpgroup copies this many bytes at a time."""
_MOST_IN_FLIGHT = 32
_STARTED, _AWAITED = range(2)


class AsyncCopies:
    """One warpgroup's copies, which are awaited in the order that they were started.

    The interpreter has no `cp.async`. There each copy is a TMA with a barrier of its own, so that a read
    after too short a wait is reported as a race.
    """

    @staticmethod
    def scratch(interpret: bool) -> Any:
        """A kernel's scratch type for them. A chip needs none."""
        if interpret:
            return plgpu.Barrier(num_barriers=_MOST_IN_FLIGHT), plgpu.SMEM((2,), jnp.int32)
        return None

    def __init__(self, scratch: Any) -> None:
        """Make one, at the top of the kernel."""
        self._interpreted = scratch is not None
        if self._interpreted:
            self._barriers, self._counts = scratch
            self._counts[...] = jnp.zeros(2, jnp.int32)

    def start(self, *copies: tuple[Ref, Ref]) -> None:
        """Starts each (source, target), once every warp has finished with the targets.

        A source is in bounds, and each of its rows starts at a multiple of 16 bytes. Either the target is a
        matrix, swizzled in tiles of 8 rows, or it is plain. Plain matrices may have gaps between their rows.
        """
        if not self._interpreted:
            plgpu.inline_mgpu()(lambda _: mgpu.warpgroup_barrier())()
            for source, target in copies:
                _start(source, target)
            return
        plgpu.commit_smem()
        first = self._counts[_STARTED]
        for index, (source, target) in enumerate(copies):
            plgpu.copy_gmem_to_smem(source, target, self._barrier(first + index))
        self._counts[_STARTED] = first + len(copies)

    def skip(self, count: int) -> None:
        """Counts as `count` copies, so that `wait` takes the same number where there is nothing to copy."""
        if not self._interpreted:
            for _ in range(count):
                plgpu.inline_mgpu()(_commit_nothing)()
            return
        first = self._counts[_STARTED]
        for index in range(count):
            plgpu.barrier_arrive(self._barrier(first + index))
        self._counts[_STARTED] = first + count

    def wait(self, pending: int = 0) -> None:
        """Waits for all but the latest `pending` copies, and shows what they brought to every warp."""
        if not self._interpreted:
            plgpu.inline_mgpu()(lambda context: context.await_cp_async_copy(pending))()
            return
        first, end = self._counts[_AWAITED], self._counts[_STARTED] - pending
        pl.loop(first, end)(lambda index: plgpu.barrier_wait(self._barrier(index)))
        self._counts[_AWAITED] = jnp.maximum(first, end)

    def _barrier(self, index: Any) -> Ref:
        return self._barriers.at[lax.rem(index, _MOST_IN_FLIGHT)]


def _commit_nothing(_: Any) -> None:
    nvvm.cp_async_commit_group()


# A primitive of our own, because `inline_mgpu` counts as a write to every array that it is given.
_copy_p = Primitive("cp_async")
_copy_p.multiple_results = True
_copy_p.def_effectful_abstract_eval(lambda *_, tree: ((), {state.ReadEffect(0), state.WriteEffect(1)}))


def _start(source: Ref, target: Ref) -> None:
    leaves, tree = jax.tree.flatten([getattr(ref, "transforms", ()) for ref in (source, target)])
    _copy_p.bind(getattr(source, "ref", source), getattr(target, "ref", target), *leaves, tree=tree)


@lowering.register_lowering_rule(_copy_p, mgpu.LoweringSemantics.Lane)
def _lower_copy(context: Any, *arguments: Any, tree: Any) -> tuple[()]:
    types = context.avals_in
    views = zip(types, arguments, tree.unflatten(types[2:]), tree.unflatten(arguments[2:]), strict=False)
    (source, _, _), (target, _, layout) = (
        lowering._handle_transforms(context, *view, handle_transposes=False) for view in views
    )
    match layout:
        case ():
            _copy_plain(source, target)
        case (gpu_core.UnswizzleRef(swizzle), gpu_core.UntilingTransform(tile)):
            _copy_swizzled(context.launch_ctx, source, target, swizzle, tile)
        case _:
            raise ValueError(f"cp.async cannot copy to shared memory that is laid out as {layout}.")
    return ()


def _copy_swizzled(launch: Any, source: Any, target: Any, swizzle: int, tile: tuple[int, ...]) -> None:
    """Mosaic takes a contiguous array and a slice of it, so the rows are widened to their stride."""
    (rows, columns), ((stride, _), _) = source.type.shape, source.type.get_strides_and_offset()
    widened = ir.MemRefType.get((rows, stride), source.type.element_type)
    launch.async_copy(
        src_ref=mgpu_utils.ptr_as_memref(mgpu_utils.memref_ptr(source), widened),
        dst_ref=target,
        gmem_slice=(slice(None), slice(0, columns)),
        gmem_transform=mgpu.TileTransform(tile),
        swizzle=swizzle,
        implementation=mgpu.AsyncCopyImplementation.CP_ASYNC,
        oob_mode=mgpu.OOBFillMode.PROMISE_IN_BOUNDS,
    )


def _copy_plain(source: Any, target: Any) -> None:
    """Mosaic's own needs contiguous arrays of a multiple of 128 numbers."""
    shape, itemsize = source.type.shape, mgpu_utils.bitwidth(source.type.element_type) // 8
    strides = [ref.type.get_strides_and_offset()[0] for ref in (target, source)]
    if all(each == mgpu_utils.get_contiguous_strides(shape) for each in strides):
        shape, strides = [1, math.prod(shape)], [[0, 1], [0, 1]]
    is_matrix = len(shape) == 2 and all(
        step == 1 and pitch * itemsize % _BYTES == 0 for pitch, step in strides
    )
    if not is_matrix or source.type.shape != target.type.shape or shape[1] * itemsize % _BYTES:
        raise ValueError(f"cp.async cannot copy {source.type} to {target.type}.")

    # The threads lie `across` a row, and move over the matrix together.
    (rows, columns), word = (shape[0], shape[1] * itemsize // _BYTES), ir.IntegerType.get_signless(32)
    across = min(pl.next_power_of_2(columns), _THREADS)
    thread = arith.remui(mgpu.thread_idx(), mgpu.c(_THREADS, word))
    own = arith.divui(thread, mgpu.c(across, word)), arith.remui(thread, mgpu.c(across, word))
    in_global = llvm.addrspacecast(llvm.PointerType.get(address_space=1), mgpu_utils.memref_ptr(source))
    steps = [(pitch * itemsize, _BYTES) for pitch, _ in strides]
    to, of = (
        _advanced(start, mgpu_utils.dyn_dot(own, [mgpu.c(step, word) for step in each]))
        for start, each in zip((mgpu_utils.memref_ptr(target), in_global), steps, strict=True)
    )
    for row, column in itertools.product(range(0, rows, _THREADS // across), range(0, columns, across)):
        left = mgpu.c(rows - row, word), mgpu.c(columns - column, word)
        is_inside = (arith.cmpi(arith.CmpIPredicate.ult, *each) for each in zip(own, left, strict=True))
        offsets = [row * pitch + column * _BYTES for pitch, _ in steps]
        with mgpu.when(arith.andi(*is_inside)):
            ends = _advanced(to, mgpu.c(offsets[0], word)), _advanced(of, mgpu.c(offsets[1], word))
            nvvm.cp_async_shared_global(*ends, _BYTES, nvvm.LoadCacheModifierKind.CG)
    nvvm.cp_async_commit_group()


def _advanced(pointer: Any, count: Any) -> Any:
    return mgpu_utils.getelementptr(pointer, [count], ir.IntegerType.get_signless(8))
