"""Attention over the blocks of tokens that an indexer has chosen. Every back end runs this XLA form."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from hybridserve.pallas_kernels.common.rows import BlockTable, Rows
from hybridserve.pallas_kernels.common.xla_attention import EntryLayout, QueryTile, by_tiles
from hybridserve.pallas_kernels.common.xla_support import gather, product

NO_BLOCK = -1
GATHERED_QUERIES = 32
"""Each query has a copy of the entries that it attends to, so few are served at a time."""
SCORED_BLOCKS = 1024


def choose_blocks(
    keys: Float[Array, "pages blocks dim"],
    q: Float[Array, "T heads dim"],
    head_weights: Float[Array, "T heads"],
    rows: Rows,
    table: BlockTable,
    *,
    block_size: int,
    count: int,
) -> Int[Array, "T count"]:
    """The best whole blocks, by a weighted sum of relu(q . key) over heads. Earlier blocks win ties."""
    per_page = keys.shape[1]
    pages_per_step = min(max(SCORED_BLOCKS // per_page, 1), table.pages.shape[1])
    blocks_per_step = pages_per_step * per_page

    def choose(tile: QueryTile) -> Array:
        whole = (tile.positions + 1) // block_size
        queries, weights = q[tile.tokens], head_weights[tile.tokens][..., None]

        def merge(step: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            index = step * pages_per_step + jnp.arange(pages_per_step)
            in_use = index * per_page < whole.max(axis=1, keepdims=True)
            block_keys = keys[jnp.where(in_use, table.pages[tile.owners[:, None], index], 0)]
            products = product(
                "rqhd,rbd->rqhb", queries, block_keys.reshape(len(block_keys), blocks_per_step, -1)
            )
            scores = jnp.sum(jax.nn.relu(products) * weights, axis=2)
            blocks = step * blocks_per_step + jnp.arange(blocks_per_step)
            scores = jnp.where(blocks < whole[..., None], scores, -jnp.inf)
            best, places = jax.lax.top_k(jnp.concatenate([carry[0], scores], axis=-1), count)
            earlier = jnp.take_along_axis(carry[1], places, axis=-1, mode="clip")
            return best, jnp.where(places < count, earlier, blocks[0] + places - count)

        start = jnp.full((*whole.shape, count), -jnp.inf), jnp.full((*whole.shape, count), NO_BLOCK)
        best, blocks = jax.lax.fori_loop(0, -(-whole.max() // blocks_per_step), merge, start)
        return jnp.where(best > -jnp.inf, blocks, NO_BLOCK)

    return by_tiles(choose, jnp.full((len(q), count), NO_BLOCK), rows, table)


def attend_to_blocks(
    pages: Float[Array, "pages kv_heads page_size width"],
    q: Float[Array, "T heads dim"],
    blocks: Int[Array, "T count"],
    rows: Rows,
    table: BlockTable,
    *,
    block_size: int,
    entry: EntryLayout,
    scale: float,
) -> Float[Array, "T heads value_dim"]:
    """A token sees its blocks, and the tokens since its last whole one."""
    (_, heads, dim), (_, kv_heads, page_size, _) = q.shape, pages.shape

    def attend(tile: QueryTile) -> Array:
        open_block = (tile.positions[..., None] + 1) // block_size
        starts = block_size * jnp.concatenate([blocks[tile.tokens], open_block], axis=-1)
        ids = table.pages[tile.owners[:, None, None], starts // page_size]
        position = (starts[..., None] + jnp.arange(block_size)).reshape(*tile.tokens.shape, 1, -1)
        query_at = tile.positions[..., None, None]
        visible = (position >= jnp.clip(query_at, 0, table.first)) & (position <= query_at)
        ids = jnp.where(visible, jnp.repeat(ids, block_size, axis=-1)[:, :, None], 0)
        # Indexing every leading axis leaves XLA no reason to transpose the pool.
        entries = gather(pages, ids, jnp.arange(kv_heads)[:, None], position % page_size)
        entries = jnp.where(visible[..., None], entries.astype(q.dtype), 0)
        grouped = q[tile.tokens].reshape(*tile.tokens.shape, kv_heads, -1, dim)
        scores = product("rqhgd,rqhkd->rqhgk", grouped, entries[..., :dim]) * scale
        weights = jax.nn.softmax(jnp.where(visible[..., None, :], scores, -jnp.inf))
        out = product("rqhgk,rqhkd->rqhgd", weights.astype(q.dtype), entry.values(entries))
        return out.reshape(*tile.tokens.shape, heads, -1).astype(q.dtype)

    out = jnp.zeros((len(q), heads, entry.value_dim), q.dtype)
    return by_tiles(attend, out, rows, table, GATHERED_QUERIES)
