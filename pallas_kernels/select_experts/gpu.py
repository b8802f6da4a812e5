"""The router on a GPU. XLA computes the logits. A warp then holds a token's scores, and takes the best k."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from hybridserve.pallas_kernels.common.gpu_layouts import LANES, WARPS, store_per_row, warp_per_row
from hybridserve.pallas_kernels.common.gpus import Gpu
from hybridserve.pallas_kernels.common.mosaic_gpu import (
    compiler_params,
    interpret_params,
    load,
)
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.common.shapes import RouterShape
from hybridserve.pallas_kernels.common.xla_projection import projected
from hybridserve.pallas_kernels.common.xla_support import product
from hybridserve.pallas_kernels.select_experts.routing import Routing

_MOST_PER_LANE = 32
_PARTS, _MOST_SPLIT_TOKENS = 8, 256


def unsupported(shape: RouterShape, gpu: Gpu) -> str | None:
    if shape.experts % 2 or shape.experts > _MOST_PER_LANE * math.gcd(shape.experts, LANES):
        return f"needs an even number of experts that a warp can hold, not {shape.experts}"
    return None


def run(
    kernel: Array, bias: Array | None, x: Array, live: Array, router: RouterShape, *, interpret: bool
) -> Routing:
    logits = _partial_logits(kernel, x.astype(kernel.dtype))
    # The interpreter pays by the block.
    tokens = math.gcd(len(x), max(len(x) // 2, 1) if interpret else WARPS)
    scores = _Scores((tokens, router.experts), warp_per_row(tokens, router.experts))

    def select_experts(logits_ref: Ref, bias_ref: Ref, live_ref: Ref, *out_refs: Ref) -> None:
        out = Routing(*out_refs)
        own = pl.ds(lax.axis_index("block") * tokens, tokens)
        is_live = load(live_ref.at[own], scores.layout.reduce(1)) != 0

        def total(columns: pl.Slice | int, layout: Any) -> Array:
            parts = (load(logits_ref.at[part, own, columns], layout) for part in range(len(logits)))
            return functools.reduce(jnp.add, parts)

        own_logits = total(pl.ds(0, router.experts), scores.layout)
        if out.shared_weights is not None:
            gates = total(router.experts, scores.layout.reduce(1))
            store_per_row(out.shared_weights.at[own], lax.logistic(gates))
        if bias_ref is None:
            chosen, weights = _by_softmax(scores, own_logits, router)
        else:
            chosen, weights = _by_sigmoid(scores, own_logits, load(bias_ref, scores.layout.reduce(0)), router)
        for rank, (expert, weight) in enumerate(zip(chosen, weights, strict=True)):
            store_per_row(out.chosen.at[own, rank], jnp.where(is_live, expert, router.experts))
            store_per_row(out.weights.at[own, rank], weight * router.gain)

    shape = len(x), router.chosen
    outputs = [(shape, jnp.int32), (shape, jnp.float32), *[(shape[:1], jnp.float32)] * router.shared_gate]
    routing = plgpu.kernel(
        select_experts,
        out_type=tuple(jax.ShapeDtypeStruct(*output) for output in outputs),
        grid=(len(x) // tokens,),
        grid_names=("block",),
        # No thread reads what another writes.
        compiler_params=compiler_params(unsafe_no_auto_barriers=True),
        interpret=interpret_params(interpret),
    )(logits, bias, live)
    return Routing(*routing)


def _partial_logits(kernel: Array, x: Array) -> Float[Array, "parts T logits"]:
    """A small batch fills the device only if its inputs are split. XLA's own split costs a launch."""
    if len(x) == 1 or len(x) > _MOST_SPLIT_TOKENS or x.shape[1] % _PARTS:
        return projected(x, kernel, jnp.float32)[None]
    return product("tpi,opi->pto", x.reshape(len(x), _PARTS, -1), kernel.reshape(len(kernel), _PARTS, -1))


@dataclasses.dataclass(frozen=True)
class _Scores:
    """Operations on a block's [tokens, experts]."""

    shape: tuple[int, int]
    layout: Any

    @property
    def experts(self) -> Array:
        return plgpu.broadcasted_iota(jnp.int32, self.shape, 1, layout=self.layout)

    def spread(self, values: Array, axis: int = 0) -> Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(values, self.shape, (axis,)), self.layout)

    def best(self, merits: Array, count: int) -> tuple[list[Array], list[Array]]:
        """Each token's best experts, and their merits. A token whose merits are NaN gets no expert."""
        experts, chosen, peaks = self.experts, [], []
        merits = jnp.maximum(merits, jnp.finfo(jnp.float32).min)  # so that none is taken twice
        for _ in range(count):
            peaks.append(jnp.max(merits, axis=1))
            chosen.append(
                jnp.min(jnp.where(merits == self.spread(peaks[-1]), experts, self.shape[1]), axis=1)
            )
            merits = jnp.where(experts == self.spread(chosen[-1]), -jnp.inf, merits)
        return chosen, peaks


def _by_softmax(scores: _Scores, logits: Array, router: RouterShape) -> tuple[list[Array], list[Array]]:
    chosen, best = scores.best(logits, router.chosen)
    shares = [jnp.exp(logit - best[0]) for logit in best]
    if router.renormalise:
        total = sum(shares[1:], shares[0])
    else:
        total = jnp.sum(jnp.exp(logits - scores.spread(best[0])), axis=1)
    return chosen, [share / total for share in shares]


def _by_sigmoid(
    scores: _Scores, logits: Array, bias: Array, router: RouterShape
) -> tuple[list[Array], list[Array]]:
    sigmoids = lax.logistic(logits)
    merits = _in_best_groups(scores, sigmoids + scores.spread(bias, 1), router)
    chosen, experts = scores.best(merits, router.chosen)[0], scores.experts
    shares = [
        jnp.sum(jnp.where(experts == scores.spread(expert), sigmoids, 0.0), axis=1) for expert in chosen
    ]
    total = sum(shares[1:], shares[0]) + 1e-20
    return chosen, [share / total for share in shares] if router.renormalise else shares


def _in_best_groups(scores: _Scores, merits: Array, router: RouterShape) -> Array:
    if router.chosen_groups == router.groups:
        return merits
    size, experts = router.experts // router.groups, scores.experts
    members = [(experts >= first) & (experts < first + size) for first in range(0, router.experts, size)]
    worths = [jnp.add(*scores.best(jnp.where(member, merits, -jnp.inf), 2)[1]) for member in members]
    for group, (member, worth) in enumerate(zip(members, worths, strict=True)):
        ahead = [other >= worth for other in worths[:group]] + [
            other > worth for other in worths[group + 1 :]
        ]
        rank = functools.reduce(jnp.add, (is_ahead.astype(jnp.int32) for is_ahead in ahead))
        merits = jnp.where(member & (scores.spread(rank) >= router.chosen_groups), -jnp.inf, merits)
    return merits
