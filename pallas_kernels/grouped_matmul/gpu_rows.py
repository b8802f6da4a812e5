"""Writes rows as the GPU's matmul takes them: unchanged, or in FP8 with a scale for each block."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from hybridserve.pallas_kernels.common.gpu_layouts import LANES, WARPS, store_per_row, warp_per_row
from hybridserve.pallas_kernels.common.mosaic_gpu import (
    compiler_params,
    grid_size,
    interpret_params,
    load,
    store,
    unravel,
)
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.grouped_matmul.operands import FP8, Fp8Activations, scaled_for_fp8

_WIDEST_RUN = 256
"""Of a row that is not quantised. Each lane then moves 16 bytes at once."""
_MOST_RUNS = 32
"""That a block quantises at a time, so that many blocks fit in a core's registers."""


class Inputs(NamedTuple):
    """A matmul's rows: as arrays, as their shapes, or as references."""

    values: Any
    scales: Any = None
    """float32 [blocks, rows], if the values are FP8."""

    def joined(self) -> "Inputs":
        """Undoes `in_runs`."""
        return Inputs(self.values.reshape(len(self.values), -1), self.scales)


def in_runs(x: Float[Array, "T inputs"], activations: Fp8Activations | None) -> Float[Array, "T runs run"]:
    """A warp handles a run, which is a block of one scale if the row is to be quantised."""
    return x.reshape(len(x), -1, activations.block if activations else math.gcd(x.shape[1], _WIDEST_RUN))


def room_for(rows: int, x: Float[Array, "T runs run"], activations: Fp8Activations | None) -> Inputs:
    values = jax.ShapeDtypeStruct((rows, *x.shape[1:]), FP8 if activations else x.dtype)
    return Inputs(values, activations and jax.ShapeDtypeStruct((x.shape[1], rows), jnp.float32))


def read_row(row_ref: Ref, out: Inputs) -> Callable[[Array], None]:
    """Reads a row once, and returns a function that writes it to any row of `out`."""
    runs, run = row_ref.shape
    layout = warp_per_row(runs, run, run // LANES)
    values = load(row_ref, layout)
    if out.scales is None:
        return lambda row: store(out.values.at[row], values)

    def spread(per_run: Array) -> Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(per_run, (runs, run), (0,)), layout)

    scaled, scales = scaled_for_fp8(values.astype(jnp.float32), 1, spread)
    rounded = scaled.astype(FP8)

    def write(row: Array) -> None:
        store(out.values.at[row], rounded)
        store_per_row(out.scales.at[:, row], scales)

    return write


def quantise(x: Float[Array, "T inputs"], rows: int, activations: Fp8Activations, interpret: bool) -> Inputs:
    """The result has `rows` rows. Those after x's are left unwritten."""
    x = in_runs(x, activations)
    tokens, runs, _ = x.shape
    even = math.gcd(runs, WARPS)
    share = max(n for n in range(even, _MOST_RUNS + 1, even) if runs % n == 0)
    items = tokens * runs // share
    blocks = grid_size(items, interpret)

    def quantise_rows(x_ref: Ref, values_ref: Ref, scales_ref: Ref) -> None:
        @pl.loop(lax.axis_index("block"), items, step=blocks)
        def _(item: Array) -> None:
            row, part = unravel(item, (runs // share,))
            own = pl.ds(part * share, share)
            read_row(x_ref.at[row, own], Inputs(values_ref.at[:, own], scales_ref.at[own]))(row)

    out = plgpu.kernel(
        quantise_rows,
        out_type=tuple(room_for(rows, x, activations)),
        grid=(blocks,),
        grid_names=("block",),
        # No thread reads what another writes.
        compiler_params=compiler_params(unsafe_no_auto_barriers=True),
        interpret=interpret_params(interpret),
    )(x)
    return Inputs(*out).joined()
