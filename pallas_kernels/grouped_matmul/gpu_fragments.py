"""Loads weights and rows from shared memory into *fragments*, the registers that the matrix unit takes.

The matrix unit gives a thread inputs that lie apart, in pairs. But a product's inputs may come in any order
if both operands agree. So of each `RUN` inputs a thread loads 16 consecutive ones, which take one or two
loads and share a scale, and puts them where its pairs belong. Plain weights need none of this.

The interpreter has no registers. There the same loads are followed by plain arithmetic.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm
from jaxtyping import Array, Float

from hybridserve.pallas_kernels.common.gpu_mma import mma_layouts
from hybridserve.pallas_kernels.common.mosaic_gpu import load
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.grouped_matmul.gpu_unpack import E2M1_SHORTFALL, Unpacker, Word
from hybridserve.pallas_kernels.grouped_matmul.operands import FP8, Matrix, Nibbles
from hybridserve.pallas_kernels.grouped_matmul.widening import DEFAULT_ZERO, widened

RUN = 64
SHARE = 16
"""The consecutive inputs that a thread holds. Four neighbouring lanes share a run."""
_QUAD, _LOAD_BYTES = 4, 16
_SCALAR = plgpu.Layout.WG_SPLAT(())
_FLOAT32_ONE = 0x3F800000


def shortfall(matrix: Matrix) -> int:
    """The factor that sums of this matrix's fragments lack."""
    return E2M1_SHORTFALL if matrix.nibbles is Nibbles.E2M1 else 1


def in_fragment_order(array: Float[Array, "rows inputs"]) -> Float[Array, "rows inputs"]:
    """Puts the inputs in the order that the fragments of four-bit weights have."""
    by_nibble = array.reshape(len(array), -1, _QUAD, 2, 2, 4)  # run, lane, word, half of the word, nibble
    return by_nibble.transpose(0, 1, 3, 5, 2, 4).reshape(array.shape)


def weight_fragments(
    stored: Matrix, run: int, inputs: int, dtype: np.dtype, layout: Any, interpret: bool
) -> Float[Array, "outputs RUN"]:
    """One run of a tile that has so many `inputs`. `stored` holds references, or one scale for all.

    `layout` is that of `mma`'s or of `wgmma`'s left operand.
    """
    if stored.weights.dtype == dtype and stored.scales is None:
        return load(stored.weights.at[:, pl.ds(run * RUN, RUN)], layout)
    loaded, layouts = _load_run(stored, run, inputs)
    if interpret:
        numbers = (widened(jax.tree.map(jnp.atleast_2d, loaded)) / shortfall(stored)).astype(dtype)
        return in_fragment_order(numbers) if stored.nibbles else numbers
    result = plgpu.ShapeDtypeStruct((len(loaded.weights), RUN), dtype, layout=layout)

    @plgpu.inline_mgpu(arg_types=(layouts,), return_type=result)
    def unpack(_: Any, matrix: Matrix) -> Any:
        unpacker = Unpacker(dtype, _ptx)
        return _fragments(result, 0, functools.partial(_weight_pairs, unpacker, matrix, loaded.weights.dtype))

    return unpack(loaded)


def row_fragments(
    rows_ref: Ref, skipped: Array | None, stored: Matrix, interpret: bool
) -> Float[Array, "RUN rows"]:
    """One run of the rows, in the order that these weights' fragments have. `skipped` inputs become 0."""

    def loaded(ref: Ref, layout: Any, axis: int) -> Array:
        rows = load(ref, layout)
        if skipped is None:
            return rows
        return jnp.where(
            plgpu.broadcasted_iota(jnp.int32, rows.shape, axis, layout=layout) < skipped, 0, rows
        )

    dtype, nibbles = rows_ref.dtype, stored.nibbles
    if stored.weights.dtype == dtype:
        return loaded(rows_ref.transpose((1, 0)), mma_layouts(dtype).rhs, 0)
    layout = _layout(((8, RUN), (SHARE,), (_LOAD_BYTES // dtype.itemsize,)), (plgpu.Replicated(4),), (-4, -3))
    rows = loaded(rows_ref, layout, 1)
    if interpret:
        return (in_fragment_order(rows) if nibbles else rows).T
    result = plgpu.ShapeDtypeStruct((RUN, len(rows)), dtype, layout=mma_layouts(dtype).rhs)

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=result)
    def arrange(_: Any, rows: Any) -> Any:
        def pairs_of(row: int) -> list[Word]:
            pairs, rearranged = _words(rows, row), Unpacker(dtype, _ptx).as_nibbles_are_paired
            return [*rearranged(pairs[:4]), *rearranged(pairs[4:])] if nibbles else pairs

        return _fragments(result, 1, pairs_of)

    return arrange(rows)


def _load_run(stored: Matrix, run: int, inputs: int) -> tuple[Matrix, Matrix]:
    """Returns the arrays, and their layouts."""
    columns = RUN // 2 if stored.nibbles else RUN
    by_output = _by_output(columns, stored.weights.dtype)
    weights = load(stored.weights.at[:, pl.ds(run * columns, columns)], by_output)
    if not stored.nibbles:
        return Matrix(weights, stored.scales), Matrix(by_output, None if stored.scales is None else _SCALAR)
    group_size = inputs // stored.scales.shape[0]
    groups = pl.ds(run * RUN // group_size, pl.cdiv(RUN, group_size))
    by_group = _by_group(min(groups.size, _QUAD))
    scales = load(stored.scales.at[groups], by_group)
    scales = scales if stored.nibbles is Nibbles.E2M1 else scales.astype(jnp.float32)
    zeros = None if stored.zeros is None else load(stored.zeros.at[groups], by_group)
    loaded = stored._replace(weights=weights, scales=scales, zeros=zeros)
    return loaded, jax.tree.map(lambda _: by_group, loaded)._replace(weights=by_output)


def _weight_pairs(unpacker: Unpacker, matrix: Matrix, stored: np.dtype, output: int) -> list[Word]:
    words = _words(matrix.weights, output)
    if matrix.nibbles:
        scale = _word(_register(matrix.scales, 0, output))
    else:
        scale = _FLOAT32_ONE if matrix.scales is None else _word(matrix.scales.registers.item())
    if matrix.nibbles is Nibbles.E2M1:
        unpack = functools.partial(unpacker.e2m1, scale=unpacker.e2m1_scale(scale))
    elif matrix.nibbles:
        zero = unpacker.zero(
            DEFAULT_ZERO if matrix.zeros is None else _word(_register(matrix.zeros, 0, output))
        )
        unpack = functools.partial(unpacker.uint4, scale=unpacker.float_scale(scale), zero=zero)
    elif stored == FP8:
        unpack = functools.partial(unpacker.e4m3, scale=unpacker.e4m3_scale(scale))
    else:
        unpack = functools.partial(unpacker.int8, scale=unpacker.float_scale(scale))
    return [pair for word in words for pair in unpack(word)]


def _by_output(columns: int, dtype: np.dtype) -> Any:
    """Of [outputs, columns]. A thread has the outputs that it has in a fragment."""
    own = columns // _QUAD
    vector = min(own, _LOAD_BYTES // dtype.itemsize)
    return _layout(((64, columns), (16, own), (8, own), (vector,)), (-7,), (-3, -6))


def _by_group(groups: int) -> Any:
    """Of [groups, outputs], for the groups of one run. A thread has the one that its inputs are in."""
    lanes = -2, -5, plgpu.Replicated(_QUAD // groups)
    return _layout(((groups, 64), (16,), (8,), (1,)), (-4,), lanes)


def _layout(tiles: tuple[tuple[int, ...], ...], warps: tuple[Any, ...], lanes: tuple[Any, ...]) -> Any:
    """Mosaic wants a layout without axes of size 1, which depend on the sizes here."""
    plain = mgpu.TiledLayout(plgpu.Tiling(tiles), warps, lanes, -1, _check_canonical=False).canonicalize()
    return plgpu.Layout.TILED(plain.tiling, plain.warp_dims, plain.lane_dims, plain.vector_dim)


# What follows works on Mosaic's arrays of registers. It names a register by the place that it holds in the
# first thread, whose rows are the multiples of 8 that lie in the first warp's tiles.


def _fragments(result: Any, axis: int, pairs_of: Callable[[int], list[Word]]) -> Any:
    """An operand that has its outputs or rows along `axis`, from the 8 pairs that a thread has of each."""
    layout, pair = result.layout.to_mgpu(), ir.VectorType.get((2,), mgpu_utils.dtype_to_ir_type(result.dtype))
    registers = np.empty(layout.registers_shape(result.shape), object)
    tile = layout.base_tile_shape[axis]
    for first, offset in itertools.product(range(0, result.shape[axis], tile), range(0, min(tile, 16), 8)):
        for index, word in enumerate(pairs_of(first + offset)):
            place = (first + offset, 8 * index) if axis == 0 else (8 * index, first + offset)
            registers[layout.tiling.tile_indices(place)] = mgpu_utils.bitcast(word, pair)
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)


def _register(array: Any, *place: int) -> Any:
    return array.registers[array.layout.tiling.tile_indices(place)]


def _words(array: Any, row: int) -> list[Word]:
    """A thread's share of a row."""
    words, word = [], ir.IntegerType.get_signless(32)
    for column in range(0, array.shape[1] // _QUAD, array.layout.vector_length):
        register = _register(array, row, column)
        count = mgpu_utils.bitwidth(register.type) // 32
        vector = mgpu_utils.bitcast(register, ir.VectorType.get((count,), word))
        words += [llvm.extractelement(vector, mgpu.c(index, word)) for index in range(count)]
    return words


def _word(register: Any) -> Word:
    """A lone number's bits."""
    bits = mgpu_utils.bitwidth(register.type)
    integer = mgpu_utils.bitcast(register, ir.IntegerType.get_signless(bits))
    return integer if bits == 32 else arith.extui(ir.IntegerType.get_signless(32), integer)


def _ptx(name: str, *operands: Word) -> Word:
    word = ir.IntegerType.get_signless(32)
    table = [str(operands[3])] if name == "lop3.b32" else []  # it alone cannot be in a register
    values = [mgpu.c(each, word) if isinstance(each, int) else each for each in operands[:3]]
    text = ", ".join([*(f"${index}" for index in range(len(values) + 1)), *table])
    return llvm.inline_asm(word, values, f"{name} {text};", "=r" + ",r" * len(values))
