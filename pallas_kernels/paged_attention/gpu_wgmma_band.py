"""What the consumers of both attention kernels do with a band of 64 lines."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.paged_attention.gpu_plan import LINE_ALIGNMENT
from hybridserve.pallas_kernels.paged_attention.gpu_softmax import Softmax, mask, strip_layout, zero_from
from hybridserve.pallas_kernels.paged_attention.gpu_wgmma import TILE_WIDTH, WARPGROUP_LINES, Config, Refs

MATRIX = plgpu.Layout.WGMMA


def load_queries(config: Config, refs: Refs, band: Array | int, head: Array, first_line: Array) -> None:
    """Lines of other rows, or of none, come along. Each line's result depends on that line alone."""
    lines = config.lines_per_band
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # the last result is still leaving this buffer
    plgpu.copy_gmem_to_smem(
        refs.queries.at[head, pl.ds(pl.multiple_of(first_line, LINE_ALIGNMENT), lines)],
        refs.tile.at[band, pl.ds(0, lines)],
        refs.tile_loaded.at[band],
    )
    plgpu.barrier_wait(refs.tile_loaded.at[band])


def send_result(
    config: Config, refs: Refs, band: Array | int, softmax: Softmax, head: Array, result: Array
) -> None:
    """Copies out the output that has taken the queries' place."""
    lines, width = config.lines_per_band, config.method.value_dim
    # A copy reads one run of shared memory. An output narrower than the queries is a run per row of tiles.
    at_once = lines if width == config.head_dim else LINE_ALIGNMENT
    for line in range(0, lines, at_once):
        plgpu.copy_smem_to_gmem(
            refs.tile.at[band, pl.ds(line, at_once), pl.ds(0, width)],
            refs.out.at[head, result, pl.ds(band * lines + line, at_once)],
        )
    if config.tiling.splits > 1:
        own_lines = pl.ds(band * WARPGROUP_LINES, WARPGROUP_LINES)
        refs.log_weights[head, result, own_lines] = softmax.log_weight()


def meet(refs: Refs) -> None:
    plgpu.barrier_arrive(refs.consumers_met)
    plgpu.barrier_wait(refs.consumers_met)


def multiply_keys(queries_ref: Ref, keys_ref: Ref) -> Array:
    def multiply(scores_ref: Ref) -> Array:
        plgpu.wgmma(scores_ref, queries_ref, keys_ref.transpose((1, 0)))
        return scores_ref[...]

    return pl.run_scoped(multiply, plgpu.ACC((WARPGROUP_LINES, keys_ref.shape[0]), jnp.float32))


def weigh(
    config: Config, softmax: Softmax, scores: Array, step: Array, diagonal: Array, divisor: float
) -> tuple[Softmax, Array]:
    scores = mask(scores, config.tiling, config.first_position, step, diagonal, MATRIX)
    return softmax.weigh(scores, divisor, MATRIX)


def clear_values(values_ref: Ref, live: Array) -> None:
    keys = values_ref.shape[0]
    zero_from(values_ref, live, MATRIX if keys >= WARPGROUP_LINES else strip_layout(TILE_WIDTH, keys))
    plgpu.commit_smem()  # `wgmma` and the next copy reach this buffer through the async proxy


def add_values(out: Array, weights: Array, values_ref: Ref, interpret: bool) -> Array:
    if interpret and jax.__version_info__ < (0, 12):  # that interpreter cannot give `wgmma` registers
        values = values_ref[...]
        plgpu.commit_smem()
        return out + jnp.dot(weights, values, preferred_element_type=jnp.float32)
    return pl.run_state(lambda out_ref: plgpu.wgmma(out_ref, weights, values_ref))(plgpu.ACC.init(out))
