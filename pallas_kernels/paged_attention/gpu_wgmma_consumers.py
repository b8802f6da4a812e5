"""The consumers for entries of a key and a value, which fill a buffer each. Each has its own band."""

import math

from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from hybridserve.pallas_kernels.paged_attention import gpu_wgmma_band
from hybridserve.pallas_kernels.paged_attention.gpu_plan import WorkPieces
from hybridserve.pallas_kernels.paged_attention.gpu_softmax import Softmax
from hybridserve.pallas_kernels.paged_attention.gpu_wgmma import WARPGROUP_LINES, Config, Method, Refs


def method(head_dim: int, page_size: int) -> Method:
    # Registers hold neither 128 scores beside a wider head, nor the addresses of more than 8 pages.
    keys = 128 if 64 <= head_dim <= 128 and page_size >= 16 else 64
    return Method(
        "paged_attention", _attend_piece, head_dim, parts=2, keys=keys, max_lines=2 * WARPGROUP_LINES
    )


def _attend_piece(config: Config, refs: Refs, index: Array, head: Array, turn: Array) -> Array:
    consumer = lax.axis_index("warpgroup")
    piece = WorkPieces._make(field[index] for field in refs.pieces)
    diagonal = piece.diagonal + consumer * WARPGROUP_LINES
    gpu_wgmma_band.load_queries(config, refs, consumer, head, piece.first_line + consumer * WARPGROUP_LINES)

    def attend_step(step: Array, carry: tuple[Softmax, Array]) -> tuple[Softmax, Array]:
        softmax, turn = carry
        first_key = step * config.tiling.keys
        key_slot, value_slot = lax.rem(turn, config.slots), lax.rem(turn + 1, config.slots)

        plgpu.barrier_wait(refs.slot_filled.at[key_slot])
        scores = gpu_wgmma_band.multiply_keys(refs.tile.at[consumer], refs.ring.at[key_slot])
        plgpu.barrier_arrive(refs.slot_freed.at[key_slot])
        softmax, weights = gpu_wgmma_band.weigh(
            config, softmax, scores, step, diagonal, math.sqrt(config.head_dim)
        )
        weights = weights.astype(refs.ring.dtype)

        plgpu.barrier_wait(refs.slot_filled.at[value_slot])
        _clear_values(config, refs, value_slot, live=piece.row_end - first_key)
        out = gpu_wgmma_band.add_values(softmax.out, weights, refs.ring.at[value_slot], config.interpret)
        plgpu.barrier_arrive(refs.slot_freed.at[value_slot])
        return softmax.replace(out=out), turn + 2

    start = Softmax.empty(WARPGROUP_LINES, config.head_dim, gpu_wgmma_band.MATRIX), turn
    softmax, turn = lax.fori_loop(piece.first_step, piece.end_step, attend_step, start)
    refs.tile[consumer] = softmax.normalized().astype(refs.tile.dtype)
    plgpu.commit_smem()
    gpu_wgmma_band.send_result(config, refs, consumer, softmax, head, piece.result)
    return turn


def _clear_values(config: Config, refs: Refs, slot: Array, live: Array) -> None:
    @pl.when(live < config.tiling.keys)
    def clear_and_meet() -> None:
        pl.when(lax.axis_index("warpgroup") == 0)(
            lambda: gpu_wgmma_band.clear_values(refs.ring.at[slot], live)
        )
        if config.consumers > 1:
            gpu_wgmma_band.meet(refs)
