"""What the Mosaic GPU kernels share: how they are compiled and interpreted, and small helpers."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from hybridserve.pallas_kernels.common.op import Ref


def interpret_params(interpret: bool) -> plgpu.InterpretGPUParams | None:
    """The `interpret` argument of `plgpu.kernel`."""
    return plgpu.InterpretGPUParams(detect_races=True) if interpret else None


def compiler_params(**options: Any) -> plgpu.CompilerParams:
    """For kernels that state every layout. The hardware's `exp` is good to two units in the last place."""
    return plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane, approx_math=True, **options)


def grid_size(blocks: int, interpret: bool) -> int:
    """How many blocks to launch, for a kernel whose blocks stride over its live work.

    The interpreter pays for every block, live or not, and two are enough to exercise the striding.
    """
    return min(blocks, 2) if interpret else blocks


def stride_over(
    visit: Callable[[jax.Array, jax.Array | bool], None],
    first: jax.Array,
    step: int,
    live: jax.Array,
    most: int,
) -> None:
    """Calls `visit(item, is_live)` for a block's share of the first `live` of `most` items.

    If each block has one item, it is visited even when dead, so that its loads need not wait for `live`'s.
    """
    if step >= most:
        visit(first, first < live)
    else:
        pl.loop(first, live, step=step)(lambda item: visit(item, True))


def unravel(index: jax.Array, inner_sizes: Sequence[int]) -> list[jax.Array]:
    """The coordinates of a flat index, outermost first, given the sizes of all but the outermost axis."""
    inner: list[jax.Array] = []
    for size in reversed(inner_sizes):
        inner.insert(0, jax.lax.rem(index, size))
        index = jax.lax.div(index, size)
    return [index, *inner]


def load(ref: Ref, layout: Any) -> jax.Array:
    """Reads unswizzled memory, for which Mosaic cannot plan around bank conflicts."""
    return plgpu.load(ref, layout=layout, optimized=False)


def store(ref: Ref, value: jax.Array, *, swizzled: bool = False) -> None:
    """Writes without first reading the old value, as assignment does. JAX 0.11 has only assignment."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, value, optimized=swizzled)
    else:
        ref[...] = value
