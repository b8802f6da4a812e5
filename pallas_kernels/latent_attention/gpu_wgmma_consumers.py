"""The two consumers of a latent, whose one buffer serves as both keys and values.

A band's output does not fit in one warpgroup's registers, so each sums half of its channels. The *leader*
alone computes the scores, and hands each step's weights to the *follower* through shared memory.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from hybridserve.pallas_kernels.common.mosaic_gpu import load, store
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.paged_attention import gpu_wgmma_band
from hybridserve.pallas_kernels.paged_attention.gpu_plan import WorkPieces
from hybridserve.pallas_kernels.paged_attention.gpu_softmax import Softmax
from hybridserve.pallas_kernels.paged_attention.gpu_wgmma import (
    WARPGROUP_LINES,
    Config,
    Method,
    Refs,
    swizzled,
)
from hybridserve.pallas_kernels.paged_attention.gpu_wgmma_band import MATRIX

_BAND = 0
"""Shared memory has room for only one band's queries."""


class _Handover(NamedTuple):
    weights: Ref
    peak: Ref
    total: Ref
    given: Ref
    taken: Ref


def method(value_dim: int, dtype: jnp.dtype, pool_dtype: jnp.dtype) -> Method:
    keys = 64 if pool_dtype == dtype else 32  # shorter steps leave room for the second ring
    per_line: Any = plgpu.SMEM((WARPGROUP_LINES,), jnp.float32)
    weights = swizzled((WARPGROUP_LINES, keys), dtype, keys)
    return Method(
        "latent_attention",
        _attend_piece,
        value_dim,
        parts=1,
        keys=keys,
        max_lines=WARPGROUP_LINES,
        sharers=2,
        scratch=_Handover(weights, per_line, per_line, plgpu.Barrier(), plgpu.Barrier()),
        scratch_bytes=WARPGROUP_LINES * keys * dtype.itemsize,
    )


def _attend_piece(config: Config, refs: Refs, index: Array, head: Array, turn: Array) -> Array:
    piece = WorkPieces._make(field[index] for field in refs.pieces)

    def lead() -> None:
        gpu_wgmma_band.load_queries(config, refs, _BAND, head, piece.first_line)
        softmax = _sum_half(config, refs, piece, turn, leads=True)
        gpu_wgmma_band.send_result(config, refs, _BAND, softmax, head, piece.result)

    def follow() -> None:
        _sum_half(config, refs, piece, turn, leads=False)

    lax.cond(lax.axis_index("warpgroup") == 0, lead, follow)
    return turn + piece.end_step - piece.first_step


def _sum_half(config: Config, refs: Refs, piece: WorkPieces, first_turn: Array, *, leads: bool) -> Softmax:
    """When it returns, both halves of the output have taken the queries' place."""
    handover, width = _Handover._make(refs.scratch), config.method.value_dim // 2
    half = pl.ds(0 if leads else width, width)

    def attend_step(step: Array, softmax: Softmax) -> Softmax:
        slot = lax.rem(first_turn + step - piece.first_step, config.slots)
        plgpu.barrier_wait(refs.slot_filled.at[slot])
        if leads:
            # Always 0. If the compiler knew, it would keep 36 addresses of queries in registers, and spill.
            band = jnp.minimum(step, _BAND)
            scores = gpu_wgmma_band.multiply_keys(refs.tile.at[band], refs.ring.at[slot])
            softmax, weights = gpu_wgmma_band.weigh(config, softmax, scores, step, piece.diagonal, 1)
            weights = weights.astype(refs.ring.dtype)
            _give(handover, softmax, weights)
        else:
            softmax, weights = _take(handover, softmax)

        # The scores are done, so the entries are now only values, and this half has one reader.
        values_ref, live = refs.ring.at[slot, :, half], piece.row_end - step * config.tiling.keys
        pl.when(live < config.tiling.keys)(lambda: gpu_wgmma_band.clear_values(values_ref, live))
        out = gpu_wgmma_band.add_values(softmax.out, weights, values_ref, config.interpret)
        plgpu.barrier_arrive(refs.slot_freed.at[slot])
        if leads:
            plgpu.barrier_wait(handover.taken)
        return softmax.replace(out=out)

    start = Softmax.empty(WARPGROUP_LINES, width, MATRIX)
    softmax: Softmax = lax.fori_loop(piece.first_step, piece.end_step, attend_step, start)
    refs.tile[_BAND, :, half] = softmax.normalized().astype(refs.tile.dtype)
    plgpu.commit_smem()
    gpu_wgmma_band.meet(refs)
    return softmax


def _give(handover: _Handover, softmax: Softmax, weights: Array) -> None:
    store(handover.weights, weights, swizzled=True)
    store(handover.peak, softmax.peak)
    store(handover.total, softmax.total)
    plgpu.barrier_arrive(handover.given)


def _take(handover: _Handover, softmax: Softmax) -> tuple[Softmax, Array]:
    plgpu.barrier_wait(handover.given)
    weights = plgpu.load(handover.weights, layout=MATRIX)
    peak, total = (load(ref, MATRIX.reduce(1)) for ref in (handover.peak, handover.total))
    plgpu.barrier_arrive(handover.taken)
    return softmax.raised_to(peak).replace(total=total), weights
