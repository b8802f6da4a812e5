"""Causal attention over whole sequences, with gradients, in memory that is linear in length."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from hybridserve.pallas_kernels.common.xla_attention import QUERY_TILE, EntryLayout
from hybridserve.pallas_kernels.common.xla_sparse_attention import NO_BLOCK
from hybridserve.pallas_kernels.common.xla_support import product


def causal_attention(
    entries: Float[Array, "batch length kv_heads width"],
    q: Float[Array, "batch length heads dim"],
    entry: EntryLayout,
    scale: float,
    blocks: Int[Array, "batch length count"] | None = None,
    block_size: int = 1,
) -> Float[Array, "batch length heads value_dim"]:
    """With `blocks`, a token sees only those, and the tokens since its last whole block.

    Only one tile of queries has scores at a time, and the backward pass computes them again.
    """
    (batch, length, heads, dim), kv_heads = q.shape, entries.shape[2]
    tiles = -(-length // QUERY_TILE)
    size = -(-length // tiles)
    keys, values = entries[..., :dim].swapaxes(1, 2), entry.values(entries).swapaxes(1, 2)

    def in_tiles(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, tiles * size - length), *[(0, 0)] * (x.ndim - 2)])
        return x.reshape(batch, tiles, size, *x.shape[2:]).swapaxes(0, 1)

    def attend(tile: tuple[Array, Array, Array | None]) -> Array:
        positions, queries, chosen = tile
        visible = (jnp.arange(length) <= positions[:, None])[None]
        if chosen is not None:
            visible &= _in_blocks(chosen, positions, length, block_size)
        scores = product("bqhgd,bhkd->bhgqk", queries.reshape(batch, size, kv_heads, -1, dim), keys) * scale
        # A padding query may see no key, and -inf would then put NaN in the gradients.
        weights = jax.nn.softmax(jnp.where(visible[:, None, None], scores, jnp.finfo(jnp.float32).min))
        return product("bhgqk,bhkd->bqhgd", weights.astype(q.dtype), values).astype(q.dtype)

    inputs = jnp.arange(tiles * size).reshape(tiles, size), *jax.tree.map(in_tiles, (q, blocks))
    out: Array = jax.lax.map(jax.checkpoint(attend, prevent_cse=False), inputs)
    return out.swapaxes(0, 1).reshape(batch, tiles * size, heads, -1)[:, :length]


def _in_blocks(
    blocks: Int[Array, "batch queries count"], positions: Int[Array, "queries"], length: int, size: int
) -> Bool[Array, "batch queries length"]:
    (batch, queries, _), count = blocks.shape, -(-length // size)
    is_open = jnp.arange(count) == (positions[:, None] + 1) // size
    places = *jnp.ogrid[:batch, :queries, :1][:2], jnp.where(blocks == NO_BLOCK, count, blocks)
    seen = jnp.broadcast_to(is_open, (batch, queries, count)).at[places].set(True, mode="drop")
    return jnp.repeat(seen, size, axis=-1)[..., :length]
