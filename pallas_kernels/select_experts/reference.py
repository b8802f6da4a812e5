"""The router's choice, by sorting every score."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from hybridserve.pallas_kernels.common.shapes import RouterShape
from hybridserve.pallas_kernels.select_experts.routing import Routing


def run(kernel: Array, bias: Array | None, x: Array, live: Array, router: RouterShape) -> Routing:
    logits = x.astype(jnp.float32) @ kernel.astype(jnp.float32).T
    shared = jax.nn.sigmoid(logits[:, -1]) if router.shared_gate else None
    logits = logits[:, : router.experts]
    if bias is None:
        scores, merits = jax.nn.softmax(logits), logits
    else:
        scores = jax.nn.sigmoid(logits)
        grouped = (scores + bias).reshape(len(scores), router.groups, -1)
        ranks = jnp.argsort(jnp.argsort(-jnp.sort(grouped)[..., -2:].sum(axis=2)))
        merits = jnp.where(ranks[..., None] < router.chosen_groups, grouped, -jnp.inf).reshape(scores.shape)
    chosen = jnp.argsort(-merits)[:, : router.chosen]
    weights = jnp.take_along_axis(scores, chosen, axis=1)
    if router.renormalise:
        weights /= weights.sum(axis=1, keepdims=True) + 1e-20
    return Routing(jnp.where(live[:, None] != 0, chosen, router.experts), weights * router.gain, shared)
