"""The grouped matmul in float32: every row meets every group, and keeps its own group's result."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from hybridserve.pallas_kernels.grouped_matmul.operands import FP8, Fp8Activations, after


def run(
    weights: Array,
    scales: Array | None,
    x: Array,
    sizes: Array,
    activations: Fp8Activations | None = None,
    leading: Array | None = None,
) -> Array:
    owners = jnp.searchsorted(jnp.cumsum(sizes), jnp.arange(len(x)), side="right")
    rows = _through_fp8(x, activations.block) if activations else x.astype(jnp.float32)

    def add_group(group: Array, out: Array) -> Array:
        matrix = weights[group].astype(jnp.float32)
        if scales is not None:
            block = matrix.shape[0] // scales.shape[1], matrix.shape[1] // scales.shape[2]
            matrix *= scales[group].repeat(block[0], axis=0).repeat(block[1], axis=1)
        return jnp.where(owners[:, None] == group, rows @ matrix.T, out)

    out = jax.lax.fori_loop(0, len(sizes), add_group, jnp.zeros((len(x), weights.shape[1])))
    return after(leading, out.astype(x.dtype))


def _through_fp8(x: Array, block: int) -> Array:
    """The numbers that the rows stand for once they are quantised."""
    blocks = x.astype(jnp.float32).reshape(len(x), -1, block)
    peak = jnp.maximum(jnp.abs(blocks).max(axis=-1, keepdims=True), 1e-10)
    # Without the barrier, XLA may drop a conversion that is at once undone.
    rounded = jax.lax.optimization_barrier((blocks * (448 / peak)).astype(FP8))
    return (rounded.astype(jnp.float32) * (peak / 448)).reshape(x.shape)
