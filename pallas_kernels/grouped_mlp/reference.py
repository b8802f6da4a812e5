"""The grouped MLP in float32: every token goes through every group, and keeps those that it chose."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from hybridserve.pallas_kernels.grouped_matmul import reference as matmul
from hybridserve.pallas_kernels.grouped_matmul.operands import Matrix
from hybridserve.pallas_kernels.grouped_mlp.operands import Mlps
from hybridserve.pallas_kernels.select_experts.routing import Routing


def run(
    mlps: Mlps,
    x: Array,
    routing: Routing | None = None,
    shared: Mlps | None = None,
    residual: Array | None = None,
) -> Array:
    out = _routed(mlps, x, routing) if routing else _mlp(mlps, 0, x)
    if routing and shared:
        out += _mlp(shared, 0, x) * (1 if routing.shared_weights is None else routing.shared_weights[:, None])
    return (out if residual is None else residual + out).astype(x.dtype)


def _routed(mlps: Mlps, x: Array, routing: Routing) -> Array:
    def add_group(group: Array, out: Array) -> Array:
        matches = routing.chosen == group
        weight = jnp.where(matches, routing.weights, 0).sum(axis=1, keepdims=True)
        return out + jnp.where(matches.any(axis=1, keepdims=True), weight * _mlp(mlps, group, x), 0)

    out: Array = jax.lax.fori_loop(0, len(mlps.down.weights), add_group, jnp.zeros(x.shape))
    return out


def _mlp(mlps: Mlps, group: Array | int, x: Array) -> Array:
    def project(matrix: Matrix, rows: Array) -> Array:
        return matmul.run(
            jax.tree.map(lambda array: array[group][None], matrix), rows, jnp.full(1, len(rows))
        )

    projected, form = project(mlps.gate_up, x.astype(jnp.float32)), mlps.nonlinearity
    if not form.gated:
        return project(mlps.down, jax.nn.relu(projected) ** 2)
    (gate, up), limit = jnp.split(projected, 2, axis=1), jnp.inf if form.limit is None else form.limit
    return project(mlps.down, jax.nn.silu(jnp.minimum(gate, limit)) * jnp.clip(up, -limit, limit))
