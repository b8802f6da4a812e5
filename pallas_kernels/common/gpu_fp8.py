"""Conversions to and from `float8_e4m3fn` by integer arithmetic. Ampere has no instructions for them."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm
from jaxtyping import Array, Float, UInt16

FP8 = jnp.float8_e4m3fn
_NARROW, _FLOAT32 = jnp.finfo(FP8), jnp.finfo(jnp.float32)
_NAN, _SIGN = 0x7F, 0x80
_SIGNS, _MAGNITUDES = 0x80008000, 0x7F007F00
"""Of the high bytes of a register's two halves."""


def narrowed(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """float32 as FP8: to the nearest, ties to even, and saturating."""
    dropped = _FLOAT32.nmant - _NARROW.nmant
    size = jnp.minimum(jnp.abs(x), float(_NARROW.max))
    bits = lax.bitcast_convert_type(size, jnp.uint32)
    normal = (bits + ((1 << dropped - 1) - 1) + (bits >> dropped & 1)) >> dropped
    normal -= (_NARROW.minexp - _FLOAT32.minexp) << _NARROW.nmant
    # Added to a number whose last place is FP8's least, a subnormal is rounded into the low bits.
    anchor = float(_NARROW.smallest_subnormal) * 2**_FLOAT32.nmant
    subnormal = lax.bitcast_convert_type(size + anchor, jnp.uint32) & _NAN
    code = jnp.where(size < float(_NARROW.smallest_normal), subnormal, normal)
    code = jnp.where(x != x, jnp.uint32(_NAN), code) | lax.bitcast_convert_type(x, jnp.uint32) >> 24 & _SIGN
    return lax.bitcast_convert_type(code.astype(jnp.uint8), FP8)


def widened_pairs(pairs: UInt16[Array, "K N"], dtype: DTypeLike, layout: Any, interpret: bool) -> list[Array]:
    """The first and the second of each pair of FP8 numbers, as two arrays of a 16-bit `dtype`.

    `layout` has two pairs in each register. On a chip, a NaN becomes 480.
    """
    if interpret:  # a CPU would flush the subnormal numbers on the way
        halves = (half.astype(jnp.uint8) for half in (pairs, pairs >> 8))
        return [lax.bitcast_convert_type(half, FP8).astype(dtype) for half in halves]
    result = plgpu.ShapeDtypeStruct(pairs.shape, jnp.dtype(dtype), layout=layout)

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=[result, result])
    def widen(_: Any, pairs: Any) -> list[Any]:
        halves = np.frompyfunc(lambda register: _widen_register(register, dtype), 1, 2)(pairs.registers)
        return [
            mgpu.FragmentedArray(_registers=half, _layout=pairs.layout, _is_signed=None) for half in halves
        ]

    return widen(pairs)


def _widen_register(register: Any, dtype: DTypeLike) -> tuple[Any, ...]:
    """Moves each number's bits to their places in `dtype`, and multiplies to make up for the wider bias."""
    wide, word, element = (
        jnp.finfo(dtype),
        ir.IntegerType.get_signless(32),
        mgpu_utils.dtype_to_ir_type(dtype),
    )
    factor = np.full(2, 2.0 ** (_NARROW.minexp - wide.minexp), dtype).view(np.int32).item()
    constants = mgpu.c(factor, word), mgpu.c(_SIGNS, word)  # adding -0 keeps a zero's sign

    def high_bytes(bits: Any) -> Any:
        moved = (bits & _SIGNS | (bits & _MAGNITUDES) >> wide.nexp - _NARROW.nexp).registers.item()
        instruction = f"fma.rn.{element}x2 $0, $1, $2, $3;"  # Ampere has no plain product of bfloat16
        product = llvm.inline_asm(word, [moved, *constants], instruction, "=r,r,r,r")
        return mgpu_utils.bitcast(product, ir.VectorType.get((2,), element))

    bits = mgpu.FragmentedArray.splat(mgpu_utils.bitcast(register, word), (), is_signed=False)
    return high_bytes(bits << 8), high_bytes(bits)
