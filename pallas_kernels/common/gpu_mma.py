"""The matrix product that every NVIDIA GPU from Ampere on has: `mma`, whose operands are in registers.

A block's four warps divide the result: `m_warps` of them along its rows, and the rest along its columns.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float


class MmaLayouts(NamedTuple):
    lhs: Any
    rhs: Any
    acc: Any


def mma_layouts(dtype: jax.typing.DTypeLike, m_warps: int = 4) -> MmaLayouts:
    """For operands of `dtype`. M is a multiple of 16 * m_warps, N of 32 // m_warps, and K of 32 bytes."""
    kinds = plgpu.Layout.MMA_LHS, plgpu.Layout.MMA_RHS, plgpu.Layout.MMA_ACC
    return MmaLayouts(*(kind(jnp.dtype(dtype), m_warps=m_warps) for kind in kinds))


def mma(
    acc: Float[Array, "M N"], a: Float[Array, "M K"], b: Float[Array, "K N"], interpret: bool
) -> Float[Array, "M N"]:
    """`acc + a @ b`. The interpreter has no `mma`, so there it is a plain product."""
    if interpret:
        return acc + jnp.dot(a.astype(acc.dtype), b.astype(acc.dtype), precision="highest")
    return plgpu.mma(acc, a, b)


def as_lhs(result: Float[Array, "M N"], interpret: bool) -> Float[Array, "M N"]:
    """A product's result, as the left operand of a 16-bit product. Four warps must divide the rows of both.

    Each thread already holds the right numbers in the right order, so this costs nothing.
    """
    if interpret:
        return result
    layouts = mma_layouts(jnp.bfloat16)
    operand = plgpu.ShapeDtypeStruct(result.shape, result.dtype, layout=layouts.lhs)

    @plgpu.inline_mgpu(arg_types=(layouts.acc,), return_type=operand)
    def rename(_: Any, sums: Any) -> Any:
        layout = layouts.lhs.to_mgpu()
        registers = sums.registers.reshape(layout.registers_shape(sums.shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)

    return rename(result)
