"""Attention one token at a time, over everything its row's table could address."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from hybridserve.pallas_kernels.common.rows import BlockTable, Rows, locate_tokens


def run(pages: Array, q: Array, extra: Array, rows: Rows, table: BlockTable) -> Array:
    def attend(token: tuple[Array, Array, Array]) -> Array:
        query, row, offset = token
        entries = pages[table.pages[table.owners[row]]].reshape(-1, pages.shape[-1])
        position, query_at = jnp.arange(len(entries)), table.contexts[row] + offset
        visible = (position >= jnp.minimum(table.first, query_at)) & (position <= query_at)
        entries = jnp.where(visible[:, None], entries.astype(jnp.float32), 0)
        scores = query @ entries[:, : query.shape[-1]].T
        return jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)) @ entries[:, : q.shape[-1]]

    tokens, queries = locate_tokens(rows, len(q)), jnp.concatenate([q, extra], axis=-1, dtype=jnp.float32)
    return jax.lax.map(attend, (queries, tokens.row, tokens.offset)).astype(q.dtype)
