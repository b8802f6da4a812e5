"""Sums each token's rows, in the order of its choices. A block loads all of them before it adds any.

The matmul cannot do this as it stores: a token's rows lie in different blocks, which finish in any order.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from hybridserve.pallas_kernels.common.gpu_layouts import LANES, WARPS, warp_per_row
from hybridserve.pallas_kernels.common.mosaic_gpu import (
    compiler_params,
    grid_size,
    interpret_params,
    load,
    store,
    unravel,
)
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.grouped_matmul.gpu_rows import in_runs
from hybridserve.pallas_kernels.grouped_mlp.gpu_sort import NOWHERE
from hybridserve.pallas_kernels.select_experts.routing import Routing


def weighted_sum(
    results: Float[Array, "rows hidden"],
    places: Int[Array, "T k"],
    routing: Routing,
    has_shared: bool,
    residual: Float[Array, "T hidden"] | None,
    interpret: bool,
) -> Float[Array, "T hidden"]:
    """The shared MLP's row for a token has the token's own number."""
    (tokens, chosen), results = places.shape, in_runs(results, None)
    _, runs, run = results.shape
    share = math.gcd(runs, WARPS)
    layout, items = warp_per_row(share, run, run // LANES), tokens * runs // share
    blocks = grid_size(items, interpret)

    def sum_rows(
        results_ref: Ref, places_ref: Ref, weights_refs: list[Ref], residual_ref: Ref, out_ref: Ref
    ) -> None:
        weights_ref, shared_weights_ref = weights_refs

        @pl.loop(lax.axis_index("block"), items, step=blocks)
        def _(item: Array) -> None:
            token, part = unravel(item, (runs // share,))
            own, terms = pl.ds(part * share, share), []
            for rank in range(chosen):
                place = places_ref[token, rank]
                row = load(results_ref.at[jnp.maximum(place, 0), own], layout).astype(jnp.float32)
                terms.append(jnp.where(place == NOWHERE, 0.0, row * weights_ref[token, rank]))
            if has_shared:
                row = load(results_ref.at[token, own], layout).astype(jnp.float32)
                terms.append(row if shared_weights_ref is None else row * shared_weights_ref[token])
            out = sum(terms[1:], terms[0]).astype(out_ref.dtype)
            if residual_ref is not None:
                out += load(residual_ref.at[token, own], layout)
            store(out_ref.at[token, own], out)

    out: Array = plgpu.kernel(
        sum_rows,
        out_type=jax.ShapeDtypeStruct((tokens, runs, run), results.dtype),
        grid=(blocks,),
        grid_names=("block",),
        # No thread reads what another writes.
        compiler_params=compiler_params(unsafe_no_auto_barriers=True),
        interpret=interpret_params(interpret),
    )(
        results,
        places,
        [routing.weights, routing.shared_weights],
        None if residual is None else in_runs(residual, None),
    )
    return out.reshape(tokens, -1)
