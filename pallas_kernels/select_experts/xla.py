"""The router's choice, with XLA's top-k."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from hybridserve.pallas_kernels.common.shapes import RouterShape
from hybridserve.pallas_kernels.common.xla_support import product
from hybridserve.pallas_kernels.select_experts.routing import Routing


def run(kernel: Array, bias: Array | None, x: Array, live: Array, router: RouterShape) -> Routing:
    logits = product("ti,oi->to", x.astype(kernel.dtype), kernel)
    shared = jax.nn.sigmoid(logits[:, -1]) if router.shared_gate else None
    logits = logits[:, : router.experts]
    if bias is None:
        best, chosen = jax.lax.top_k(logits, router.chosen)
        among = best if router.renormalise else logits
        weights = jnp.exp(best - best[:, :1]) / jnp.exp(among - best[:, :1]).sum(axis=1, keepdims=True)
    else:
        scores = jax.nn.sigmoid(logits)
        chosen = jax.lax.top_k(_in_best_groups(scores + bias, router), router.chosen)[1]
        weights = jnp.take_along_axis(scores, chosen, axis=1, mode="clip")
        if router.renormalise:
            weights /= weights.sum(axis=1, keepdims=True) + 1e-20
    return Routing(jnp.where(live[:, None] != 0, chosen, router.experts), weights * router.gain, shared)


def _in_best_groups(scores: Float[Array, "T experts"], router: RouterShape) -> Float[Array, "T experts"]:
    if router.chosen_groups == router.groups:
        return scores
    grouped = scores.reshape(len(scores), router.groups, -1)
    best = jax.lax.top_k(jax.lax.top_k(grouped, 2)[0].sum(axis=2), router.chosen_groups)[1]
    kept = (best[..., None] == jnp.arange(router.groups)).any(axis=1)
    return jnp.where(kept[..., None], grouped, -jnp.inf).reshape(scores.shape)
