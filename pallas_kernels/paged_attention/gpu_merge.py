"""Turns the pieces' results into attention's output: merges split tiles, gates, and orders it by token.

A block takes one bundle of one KV head. XLA would move every split that a tile could have.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from hybridserve.pallas_kernels.common.gpu_heads import heads_layout
from hybridserve.pallas_kernels.common.mosaic_gpu import grid_size, interpret_params, load, store, unravel
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.common.qkv import Qkv
from hybridserve.pallas_kernels.paged_attention.gpu_plan import LINE_ALIGNMENT
from hybridserve.pallas_kernels.paged_attention.gpu_softmax import Softmax, across

_MAX_BLOCKS = 16384
"""Many more than a GPU runs at once, so that its cores finish together."""
_PIECES_AT_ONCE = 8
"""Their loads are in flight together. One at a time, a long context would wait on memory 64 times."""


class Partials(NamedTuple):
    """What one launch of the attention kernel leaves, as arrays or as references to them."""

    results: Float[Array, "kv_heads pieces tile value_dim"]
    log_weights: Float[Array, "kv_heads pieces padded_tile"]
    places: Int[Array, "tokens bundles 3"]
    """From `locate_bundles`. It may cover only the step's first tokens."""


def bundle_lines(group: int, value_dim: int) -> int:
    """A wide head gets a whole warp, so that few registers are needed and many blocks share a core."""
    return math.gcd(group, 4 if value_dim > 128 else LINE_ALIGNMENT)


def merge(
    launches: Sequence[Partials], gates: Qkv | None, num_tokens: int, group: int, *, interpret: bool
) -> Float[Array, "T heads value_dim"]:
    """No token may be live in two of the launches."""
    kv_heads, _, _, dim = launches[0].results.shape
    dtype, lines = launches[0].results.dtype, bundle_lines(group, dim)
    bundles, layout = group // lines, heads_layout(lines, dim)
    blocks = grid_size(min(num_tokens * kv_heads * bundles, _MAX_BLOCKS), interpret)
    # The interpreter pays for each load. A prefill's many unsplit bundles need blocks of few registers.
    at_once = 2 if interpret else _PIECES_AT_ONCE // len(launches)

    def merge_bundle(launch: Any, qkv_ref: Ref, scales_ref: Ref, out_ref: Ref, item: Array) -> None:
        token, kv_head, bundle = unravel(item, (kv_heads, bundles))
        heads = pl.ds(pl.multiple_of(kv_head * group + bundle * lines, lines), lines)
        splits, first, line = (launch.places[token, bundle, field] for field in range(3))
        strip = pl.ds(pl.multiple_of(line, lines), lines)
        results_ref, log_weights_ref = (ref.at[kv_head, :, strip] for ref in launch[:2])

        def finish(out: Array) -> None:
            """Called in each branch, so that an unsplit result and its gate are loaded together."""
            if scales_ref is not None:
                out = out.astype(jnp.float32) * scales_ref[1]
            if qkv_ref is not None:
                gate = load(qkv_ref.at[token, heads, pl.ds(dim, dim)], layout)
                out = out.astype(jnp.float32) / (1 + jnp.exp(-gate.astype(jnp.float32)))
            store(out_ref.at[token, heads], out.astype(dtype))

        pl.when(splits == 1)(lambda: finish(load(results_ref.at[first], layout)))
        pl.when(splits > 1)(
            lambda: finish(_average(results_ref, log_weights_ref, first, splits, at_once, layout))
        )

    def merge_attention(launch_refs: Sequence[Partials], qkv_ref: Ref, scales_ref: Ref, out_ref: Ref) -> None:
        for launch in launch_refs:
            items = launch.places.shape[0] * kv_heads * bundles
            pl.loop(lax.axis_index("block"), items, step=blocks)(
                functools.partial(merge_bundle, launch, qkv_ref, scales_ref, out_ref)
            )

    by_head = gates.values.reshape(num_tokens, -1, 2 * dim) if gates and gates.gated else None
    out: Array = plgpu.kernel(
        merge_attention,
        out_type=jax.ShapeDtypeStruct((num_tokens, kv_heads * group, dim), dtype),
        grid=(blocks,),
        grid_names=("block",),
        # Nothing that is written is read again, so stores need no barriers.
        compiler_params=plgpu.CompilerParams(approx_math=True, unsafe_no_auto_barriers=True),
        interpret=interpret_params(interpret),
    )(list(launches), by_head, gates.kv_scales if gates else None)
    return out


def _average(
    results_ref: Ref, log_weights_ref: Ref, first: Array, splits: Array, at_once: int, layout: Any
) -> Array:
    """The mean of `splits` results from `first` on, each weighted by its share of the softmax."""
    _, lines, head_dim = results_ref.shape

    def add_batch(batch: Array, softmax: Softmax) -> Softmax:
        parts = []
        for split in (batch * at_once + offset for offset in range(at_once)):
            result = first + jnp.minimum(split, splits - 1)  # past the end, the last again, with no weight
            log_weight = load(log_weights_ref.at[result], layout.reduce(1))
            log_weight += jnp.where(split < splits, 0.0, -jnp.inf)
            parts.append((load(results_ref.at[result], layout), log_weight))
        softmax = softmax.raised_to(functools.reduce(jnp.maximum, (log for _, log in parts)))
        out, total = softmax.out, softmax.total
        for part, log_weight in parts:
            weight = jnp.exp2(log_weight - softmax.peak)
            out, total = out + part.astype(jnp.float32) * across(weight, out, layout), total + weight
        return softmax.replace(out=out, total=total)

    softmax = lax.fori_loop(0, pl.cdiv(splits, at_once), add_batch, Softmax.empty(lines, head_dim, layout))
    return softmax.normalized()
