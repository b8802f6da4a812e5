"""Blocks of weights that share a scale."""

import jax.numpy as jnp
from jaxtyping import Array


def block_of(weights: Array, scales: Array) -> tuple[int, int]:
    return weights.shape[-2] // scales.shape[-2], weights.shape[-1] // scales.shape[-1]


def in_whole_blocks(
    weights: Array, scales: Array | None, x: Array, side: int
) -> tuple[Array, Array | None, Array]:
    """A tiny model's operands as a kernel takes them."""
    return *padded_weights(weights, scales, side), jnp.pad(x, ((0, 0), (0, -x.shape[1] % side)))


def padded_weights(weights: Array, scales: Array | None, side: int) -> tuple[Array, Array | None]:
    """A tiny model's weights, in blocks of at least `side` square.

    It copies the weights, so no kernel that needs it is offered on a chip. Finer blocks are merged under
    the largest of their scales, and their weights make up the difference.
    """
    padding = (0, 0), (0, -weights.shape[1] % side), (0, -weights.shape[2] % side)
    if scales is not None and min(block := block_of(weights, scales)) < side:
        each = jnp.pad(scales.repeat(block[0], axis=1).repeat(block[1], axis=2), padding)
        each = each.reshape(len(each), each.shape[1] // side, side, -1, side)
        scales = jnp.maximum(jnp.abs(each).max(axis=(2, 4)), jnp.finfo(jnp.float32).tiny)
        weights = jnp.pad(weights.astype(jnp.float32), padding)
        weights *= (each / scales[:, :, None, :, None]).reshape(weights.shape)
    else:
        weights = jnp.pad(weights, padding)
    return weights, scales
