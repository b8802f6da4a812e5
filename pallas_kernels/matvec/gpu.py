"""A block streams a few rows of the weights through its registers, and multiplies them by every token.

It uses plain loads, which every GPU from Ampere on has. The norm's divisor is one number for each token, so
it is found in the same pass and applied to the sums.
"""

import itertools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from hybridserve.pallas_kernels.common import mosaic_gpu
from hybridserve.pallas_kernels.common.gpus import Gpu
from hybridserve.pallas_kernels.common.mosaic_gpu import load, store
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.common.shapes import ProjectionShape
from hybridserve.pallas_kernels.matvec import Norm, SwiGlu

TILES = {"thread_rows": (4, 2, 8), "loads_at_once": (15, 10, 25)}
"""More rows for a thread share the work on x, but leave fewer blocks to fill the cores."""
_THREADS, _VECTOR = 128, 8
"""A thread loads a vector of consecutive inputs: 16 bytes of bfloat16."""
_LAYOUTS = {
    across: plgpu.Layout.TILED(plgpu.Tiling(((_THREADS // across, across, _VECTOR), *warp)), warps, lanes, -1)
    for across, warp, warps, lanes in (
        (128, [(32, _VECTOR)], (-4,), (-2,)),
        (64, [(32, _VECTOR)], (-5, -4), (-2,)),
        (32, [], (-3,), (-2,)),
        (16, [(2, 16, _VECTOR)], (-6,), (-3, -2)),
        (8, [(4, 8, _VECTOR)], (-6,), (-3, -2)),
    )
}
"""Of [rows, vectors, _VECTOR], by how many threads lie side by side in a row."""

type _Sums = tuple[list[list[Array]], list[Array]]
"""By token, each thread's share of the products with each half of the weights, and of the squares."""


def unsupported(shape: ProjectionShape, gpu: Gpu) -> str | None:
    return None


def run(
    weight: Array,
    x: Array,
    norm: Norm | None,
    residual: Array | None,
    activation: SwiGlu | None,
    *,
    interpret: bool,
    thread_rows: int = TILES["thread_rows"][0],
    loads_at_once: int = TILES["loads_at_once"][0],
) -> Array:
    (tokens, inputs), halves = x.shape, 2 if activation else 1
    width, vectors = len(weight) // halves, inputs // _VECTOR
    across = math.gcd(vectors, _THREADS)
    down = _THREADS // across
    # At least two, since Mosaic cannot store a lone 16-bit number.
    rows = down * math.gcd(width // down, max(thread_rows // halves, 2 // down))
    if interpret:  # it pays for each block
        rows = down * (width // down // math.gcd(width // down, 2))
    layout = _LAYOUTS[across]
    at_once = min(max(1, loads_at_once // (thread_rows + tokens)), vectors // across)
    turns, left = divmod(vectors // across, at_once)

    def spread(values: Array, height: int) -> Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(values, (height, across, _VECTOR), (1, 2)), layout)

    def zeros(height: int) -> Array:
        return plgpu.layout_cast(jnp.zeros((height, across), jnp.float32), layout.reduce(2))

    def matvec(weight_ref: Ref, x_ref: Ref, scale_ref: Ref, residual_ref: Ref, out_ref: Ref) -> None:
        own_rows = pl.ds(lax.axis_index("block") * rows, rows)

        def add_columns(first: Array | int, count: int, carry: _Sums) -> _Sums:
            sums, squares = [list(by_half) for by_half in carry[0]], list(carry[1])
            columns = [pl.ds((first + index) * across, across) for index in range(count)]
            # All are loaded before any is converted, which would wait for it.
            loaded = [[load(weight_ref.at[h, own_rows, c], layout) for h in range(halves)] for c in columns]
            for column, matrices in zip(columns, loaded, strict=True):
                scale = norm.offset + load(scale_ref.at[column], layout.reduce(0)) if norm else None
                for token in range(tokens):
                    values = load(x_ref.at[token, column], layout.reduce(0)).astype(jnp.float32)
                    if scale is not None:
                        squares[token] += jnp.sum(spread(values * values, down), axis=2)
                        values *= scale
                    values = spread(values, rows)
                    for half, matrix in enumerate(matrices):
                        sums[token][half] += jnp.sum(matrix.astype(jnp.float32) * values, axis=2)
            return sums, squares

        # A loop, since the compiler would run out of registers if it could reorder all of a long row.
        start = [[zeros(rows)] * halves] * tokens, [zeros(down)] * tokens if norm else []
        carry = lax.fori_loop(
            0, turns, lambda turn, carry: add_columns(turn * at_once, at_once, carry), start
        )
        carry = add_columns(turns * at_once, left, carry)
        added = [  # loaded here, since a load cannot be moved above the barriers of a sum
            None if residual is None else load(residual_ref.at[token, own_rows], layout.reduce((1, 2)))
            for token in range(tokens)
        ]
        sums, squares = _across_threads(carry)
        for token, addend in enumerate(added):
            factor: Array | float = 1.0
            if norm:
                factor = jnp.concatenate([lax.rsqrt(squares[token] / inputs + norm.eps)] * (rows // down))
            y, *up = (total * factor for total in sums[token])
            if activation:
                y = y / (1 + jnp.exp(-y)) * up[0]
            if addend is not None:
                y += addend.astype(jnp.float32)
            store(out_ref.at[token, own_rows], y.astype(out_ref.dtype))

    sums_per_thread = tokens * (halves * rows // down + 1)  # each passes through shared memory
    return plgpu.kernel(
        matvec,
        out_type=jax.ShapeDtypeStruct((tokens, width), x.dtype),
        grid=(width // rows,),
        grid_names=("block",),
        kernel_name="matvec",
        # Nothing that it writes is read again, so stores need no barriers.
        compiler_params=mosaic_gpu.compiler_params(
            unsafe_no_auto_barriers=True, reduction_scratch_bytes=4 * _THREADS * sums_per_thread
        ),
        interpret=mosaic_gpu.interpret_params(interpret),
    )(
        weight.reshape(halves, width, vectors, _VECTOR),
        x.reshape(tokens, vectors, _VECTOR),
        norm.scale.reshape(vectors, _VECTOR) if norm else None,
        residual,
    )


def _across_threads(shares: _Sums) -> _Sums:
    """Adds up all of them as one array, so that they share one pair of barriers."""
    parts, structure = jax.tree.flatten(shares)
    totals = jnp.sum(jnp.concatenate(parts), axis=1)
    bounds = itertools.pairwise(itertools.accumulate(map(len, parts), initial=0))
    sums: _Sums = jax.tree.unflatten(structure, [totals[start:end] for start, end in bounds])
    return sums
