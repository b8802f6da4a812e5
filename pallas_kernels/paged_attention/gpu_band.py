"""What the consumers of both attention kernels do with a band of 64 lines."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.paged_attention.gpu_kernel import WARPGROUP_LINES, Config, Refs
from hybridserve.pallas_kernels.paged_attention.gpu_plan import LINE_ALIGNMENT
from hybridserve.pallas_kernels.paged_attention.gpu_softmax import Softmax, across, strip_layout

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


def mask(config: Config, scores: Array, step: Array, diagonal: Array) -> Array:
    group = config.tiling.group
    scores = _mask_later_keys(scores, diagonal - step * config.tiling.keys * group, group)
    return _mask_position_zero(scores, step, diagonal, group) if config.first_position else scores


def _mask_later_keys(scores: Array, diagonal: Array, group: int) -> Array:
    """Only the steps that cross the diagonal pay for it."""

    def hide() -> Array:
        line, key = (plgpu.broadcasted_iota(jnp.int32, scores.shape, axis, layout=MATRIX) for axis in (0, 1))
        return jnp.where(key * group <= diagonal + line, scores, -jnp.inf)

    return lax.cond((scores.shape[1] - 1) * group > diagonal, hide, lambda: scores)


def _mask_position_zero(scores: Array, step: Array, diagonal: Array, group: int) -> Array:
    """Hides the row's first key from each line that sees the second. Only the first step pays for it."""

    def hide() -> Array:
        line, key = (plgpu.broadcasted_iota(jnp.int32, scores.shape, axis, layout=MATRIX) for axis in (0, 1))
        return jnp.where((key > 0) | (diagonal + line < group), scores, -jnp.inf)

    return lax.cond(step == 0, hide, lambda: scores)


def weigh(softmax: Softmax, scores: Array, divisor: float) -> tuple[Softmax, Array]:
    scale = math.log2(math.e) / divisor
    softmax = softmax.raised_to(scores.max(axis=1) * scale)
    weights = jnp.exp2(scores * scale - across(softmax.peak, scores))  # scaled here, in one multiply-add
    return softmax._replace(total=softmax.total + weights.sum(axis=1)), weights


def zero_from(values_ref: Ref, live: Array) -> None:
    """Zeroes the values from `live` on, past the row's end: a weight of zero does not cancel a NaN."""
    keys, head_dim = values_ref.shape
    width = math.gcd(head_dim, 64)  # a strip at a time, since the running output fills most registers
    height, layout = (
        (WARPGROUP_LINES, MATRIX) if keys >= WARPGROUP_LINES else (keys, strip_layout(width, keys))
    )
    for first_key in range(0, keys, height):
        for channel in range(0, head_dim, width):
            strip_ref = values_ref.at[pl.ds(first_key, height), pl.ds(channel, width)]
            strip = plgpu.load(strip_ref, layout=layout)
            key = plgpu.broadcasted_iota(jnp.int32, strip.shape, 0, layout=layout)
            strip_ref[...] = jnp.where(key < live - first_key, strip, 0)
    plgpu.commit_smem()  # `wgmma` and the next copy reach this buffer through the async proxy


def add_values(out: Array, weights: Array, values_ref: Ref, interpret: bool) -> Array:
    if interpret and jax.__version_info__ < (0, 12):  # that interpreter cannot give `wgmma` registers
        values = values_ref[...]
        plgpu.commit_smem()
        return out + jnp.dot(weights, values, preferred_element_type=jnp.float32)
    return pl.run_state(lambda out_ref: plgpu.wgmma(out_ref, weights, values_ref))(plgpu.ACC.init(out))
