"""Merges the pieces of each split tile into its first, in place. Tiles of one piece cost nothing.

XLA would take five launches for this, and would move every split that a tile could have.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from hybridserve.pallas_kernels.common.mosaic_gpu import interpret_params, load, unravel
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.paged_attention.gpu_plan import LINE_ALIGNMENT, Merges
from hybridserve.pallas_kernels.paged_attention.gpu_softmax import (
    Softmax,
    across,
    empty_softmax,
    strip_layout,
)

_MAX_BLOCKS = 512
_PIECES_AT_ONCE = 8
"""Their loads are in flight together. One at a time, a long context would wait on memory 64 times."""


def merge(
    results: Float[Array, "kv_heads pieces tile head_dim"],
    log_weights: Float[Array, "kv_heads pieces padded_tile"],
    merges: Merges,
    *,
    interpret: bool,
) -> Float[Array, "kv_heads pieces tile head_dim"]:
    kv_heads, _, tile_lines, _ = results.shape
    # A chip wants many short blocks and many loads in flight. The interpreter pays for each of both.
    lines, at_once = (tile_lines, 2) if interpret else (LINE_ALIGNMENT, _PIECES_AT_ONCE)
    strips = tile_lines // lines
    blocks = 1 if interpret else min(len(merges.splits) * kv_heads * strips, _MAX_BLOCKS)
    results_ref = jax.new_ref(results)

    def merge_attention(merges_ref: Merges, log_weights_ref: Ref) -> None:
        @pl.loop(lax.axis_index("block"), merges_ref.total[0] * kv_heads * strips, step=blocks)
        def merge_strip(index: Array) -> None:
            tile, head, strip_index = unravel(index, (kv_heads, strips))
            strip = pl.ds(strip_index * lines, lines)
            first, splits = merges_ref.first_result[tile], merges_ref.splits[tile]
            strip_refs = results_ref.at[head, :, strip], log_weights_ref.at[head, :, strip]
            results_ref[head, first, strip] = _average(*strip_refs, first, splits, at_once)

    plgpu.kernel(
        merge_attention,
        grid=(blocks,),
        grid_names=("block",),
        compiler_params=plgpu.CompilerParams(approx_math=True),
        interpret=interpret_params(interpret),
    )(merges, log_weights)
    return jax.freeze(results_ref)


def _average(results_ref: Ref, log_weights_ref: Ref, first: Array, splits: Array, at_once: int) -> Array:
    """The mean of `splits` results from `first` on, each weighted by its share of the softmax."""
    _, lines, head_dim = results_ref.shape
    layout = strip_layout(head_dim)

    def add_batch(batch: Array, softmax: Softmax) -> Softmax:
        parts = []
        for split in (batch * at_once + offset for offset in range(at_once)):
            result = first + jnp.minimum(split, splits - 1)  # past the end, the last again, with no weight
            log_weight = load(log_weights_ref.at[result], layout.reduce(1))
            log_weight += jnp.where(split < splits, 0.0, -jnp.inf)
            parts.append((load(results_ref.at[result], layout), log_weight))
        out, peak, total = softmax.raised_to(functools.reduce(jnp.maximum, (log for _, log in parts)))
        for part, log_weight in parts:
            weight = jnp.exp2(log_weight - peak)
            out, total = out + part.astype(jnp.float32) * across(weight, out), total + weight
        return Softmax(out, peak, total)

    softmax = lax.fori_loop(0, pl.cdiv(splits, at_once), add_batch, empty_softmax(lines, head_dim, layout))
    return softmax.normalized().astype(results_ref.dtype)
