"""The grouped MLP from two calls of a grouped matmul, with XLA sorting the rows and summing the results."""

from collections.abc import Callable

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from hybridserve.pallas_kernels.common.xla_projection import projected
from hybridserve.pallas_kernels.grouped_matmul.operands import Matrix
from hybridserve.pallas_kernels.grouped_mlp.operands import Mlps
from hybridserve.pallas_kernels.select_experts.routing import Routing

type Matmul = Callable[[Matrix, Array, Array], Array]


def run(
    matmul: Matmul, mlps: Mlps, x: Array, routing: Routing | None, shared: Mlps | None, residual: Array | None
) -> Array:
    out = _routed(matmul, mlps, x, routing) if routing else _dense(matmul, mlps, x)
    if routing and shared:
        out += routing.gated(_dense(matmul, shared, x))
    return out.astype(x.dtype) if residual is None else residual + out.astype(x.dtype)


def _dense(matmul: Matmul, mlp: Mlps, x: Array) -> Array:
    def project(matrix: Matrix, rows: Array, dtype: DTypeLike) -> Array:
        if matrix.is_plain:
            return projected(rows, matrix.weights[0], dtype)
        return matmul(matrix, rows, jnp.full(1, len(rows), jnp.int32))

    return project(mlp.down, mlp.nonlinearity(project(mlp.gate_up, x, x.dtype)), jnp.float32)


def _routed(matmul: Matmul, mlps: Mlps, x: Array, routing: Routing) -> Float[Array, "T hidden"]:
    """There is a row for every choice, so no token is ever dropped."""
    # Choices lie along the first axis, since a TPU would copy the rows to pad a short second one.
    (gate_up, down, nonlinearity), chosen = mlps, routing.chosen.T
    groups = len(down.weights)
    is_held, (places, sizes) = (chosen >= 0) & (chosen < groups), _sorted_places(chosen, groups)
    tokens = (
        jnp.zeros(chosen.size, jnp.int32)
        .at[jnp.where(is_held, places, chosen.size)]
        .set(jnp.arange(len(x)), mode="drop")
    )
    inner = nonlinearity(matmul(gate_up, x[tokens], sizes))
    rows = matmul(down, inner, sizes)
    return jnp.where(is_held[..., None], rows[places] * routing.weights.T[..., None], 0).sum(axis=0)


def _sorted_places(chosen: Int[Array, "k T"], groups: int) -> tuple[Int[Array, "k T"], Int[Array, "groups"]]:
    """Each choice's row once they are sorted by group, and the groups' sizes.

    It counts, since a TPU's compiler spends ten seconds on a sort of this length.
    """
    matches = chosen[..., None] == jnp.arange(groups)
    joins = matches.any(axis=0).astype(jnp.int32)
    sizes = joins.sum(axis=0)
    places = jnp.cumsum(sizes) - sizes + jnp.cumsum(joins, axis=0) - joins
    return jnp.where(matches, places, 0).sum(axis=2), sizes
