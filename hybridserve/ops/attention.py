"""Causal attention over a paged cache of keys and values."""

import functools
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from hybridserve.ops import backends
from hybridserve.ops.arguments import Sizes, require_one_type
from hybridserve.ops.backends import KernelsOption
from hybridserve.pallas_kernels.common.op import Backend
from hybridserve.pallas_kernels.common.qkv import Qkv, Queries
from hybridserve.pallas_kernels.common.rows import BlockTable, Rows
from hybridserve.pallas_kernels.common.shapes import AttentionShape
from hybridserve.pallas_kernels.paged_attention import OP

_PAGE_SIZES = 8, 16, 32, 64, 128, 256
_CACHE_TYPES = "float32", "bfloat16", "float16", "float8_e4m3fn"


def paged_attention(
    q: Float[Array, "batch length heads head_dim"],
    kv_pages: Float[Array, "pages kv_heads page_size 2*head_dim"],
    block_table: Int[Array, "batch max_pages"],
    cache_seqlens: Int[Array, "batch"],
    *,
    scale: float | None = None,
    kernels: KernelsOption = "auto",
) -> Float[Array, "batch length heads head_dim"]:
    """Each sequence has `cache_seqlens` tokens in the cache, and `q` has the queries of its last `length`.

    Position p of sequence b is `kv_pages[block_table[b, p // page_size], :, p % page_size]`: a key, and then
    its value. Consecutive heads share a KV head, and `scale` is by default head_dim ** -0.5. It has no
    gradient. A length or a page that is out of range raises `ValueError`, or under `jit` gives that sequence
    NaN.
    """
    sizes = Sizes()
    sizes.check("q", q, "batch length heads head_dim")
    sizes.check("block_table", block_table, "batch max_pages", jnp.integer)
    sizes.check("cache_seqlens", cache_seqlens, "batch", jnp.integer)
    _, length, heads, dim = q.shape
    Sizes(**{"2*head_dim": 2 * dim}).check("kv_pages", kv_pages, "pages kv_heads page_size 2*head_dim")
    q, kv_pages, (pages, kv_heads, page_size, _) = jnp.asarray(q), jnp.asarray(kv_pages), kv_pages.shape
    Sizes(heads=heads, kv_heads=kv_heads).check_multiple("heads", "kv_heads")
    require_one_type(q=q)
    if page_size not in _PAGE_SIZES:
        raise ValueError(f"kv_pages has a page_size of {page_size}, which must be one of {_PAGE_SIZES}.")
    if kv_pages.dtype.name not in _CACHE_TYPES:
        raise ValueError(f"kv_pages is {kv_pages.dtype}, and must be one of {', '.join(_CACHE_TYPES)}.")

    valid = _in_range(block_table, cache_seqlens, length, pages, page_size)
    if not isinstance(valid, jax.core.Tracer) and not valid.all():
        raise ValueError(
            f"Sequence {np.argmin(valid)} is out of range: its cache_seqlens must be from {length} to "
            f"{sizes['max_pages'] * page_size}, and the pages that hold those tokens from 0 to {pages - 1}."
        )
    shape = AttentionShape(heads, kv_heads, dim, page_size, q.dtype.name, kv_pages.dtype.name)
    if scale is not None:  # the kernels have only the usual one
        q = (q.astype(jnp.float32) * (scale * dim**0.5)).astype(q.dtype)
    out: Array = _attend(
        backends.backend_for(OP, shape, kernels), q, kv_pages, block_table, cache_seqlens, valid
    )
    return out


def _in_range(table: Array, totals: Array, length: int, pages: int, page_size: int) -> Bool[Array, "batch"]:
    unused = np.arange(table.shape[1]) * page_size >= totals[:, None]
    has_pages = (unused | ((table >= 0) & (table < pages))).all(axis=1)
    return (totals >= length) & (totals <= table.shape[1] * page_size) & has_pages


@functools.partial(jax.jit, static_argnums=0)
def _attend(backend: Backend, q: Array, pages: Array, table: Array, totals: Array, valid: Array) -> Array:
    batch, length, heads, dim = q.shape
    if length > table.shape[1] * pages.shape[2]:
        raise ValueError(f"q has {length} tokens, which is more than block_table's pages can hold.")

    @jax.custom_jvp
    @jax.custom_batching.sequential_vmap
    def attend(q: Array, pages: Array, table: Array, contexts: Array) -> Array:
        rows, tokens = backends.prefill_rows(batch, length), backends.packed(q)
        if length == 1:
            rows, tokens = Rows(rows.num_rows, rows.num_rows, rows.starts, rows.lengths, True), q[:, 0]
        no_gates = Qkv(tokens.reshape(len(tokens), -1), heads, dim)
        places = BlockTable(table, jnp.arange(batch, dtype=jnp.int32), contexts)
        out = OP.in_a_step(backend)(pages, Queries.of(tokens, pages.shape[1]), no_gates, rows, places)
        return backends.unpacked(out, batch, length)

    attend.defjvp(_no_gradient)
    # A kernel checks no bounds.
    table = jnp.clip(table.astype(jnp.int32), 0, len(pages) - 1)
    out = attend(q, pages, table, jnp.where(valid, totals.astype(jnp.int32) - length, 0))
    return jnp.where(valid[:, None, None, None], out, jnp.nan)


def _no_gradient(*_: object) -> NoReturn:
    raise NotImplementedError("paged_attention has no gradient; train with jax.nn.dot_product_attention.")
