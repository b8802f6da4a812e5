"""Attention one token at a time, over everything its row's table could address."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from hybridserve.pallas_kernels.common.qkv import Qkv, Queries
from hybridserve.pallas_kernels.common.rows import BlockTable, Rows, locate_tokens


def run(pages: Array, queries: Queries, gates: Qkv, rows: Rows, table: BlockTable) -> Array:
    q = queries.by_token()
    num_tokens, heads, head_dim = q.shape
    kv_heads = pages.shape[1]

    def attend(token: tuple[Array, Array, Array]) -> Array:
        query, row, offset = token
        entries = pages[table.pages[table.owners[row]]].swapaxes(1, 2).reshape(-1, kv_heads, 2 * head_dim)
        position, query_at = jnp.arange(len(entries)), table.contexts[row] + offset
        visible = (position >= jnp.minimum(table.first, query_at)) & (position <= query_at)
        entries = jnp.where(visible[:, None, None], entries.astype(jnp.float32), 0)
        keys, values = jnp.split(jnp.repeat(entries, heads // kv_heads, axis=1), 2, axis=-1)
        scores = jnp.einsum("hd,shd->hs", query.astype(jnp.float32), keys) * head_dim**-0.5
        return jnp.einsum("hs,shd->hd", jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)), values)

    tokens = locate_tokens(rows, num_tokens)
    return gates.gate(jax.lax.map(attend, (q, tokens.row, tokens.offset))).astype(q.dtype)
