"""The page write in Mosaic GPU, with plain vector loads and stores.

A block takes either one query head of a few tokens, or one token's keys and values.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from hybridserve.pallas_kernels.common import gpu_fp8, mosaic_gpu
from hybridserve.pallas_kernels.common.gpu_heads import heads_layout
from hybridserve.pallas_kernels.common.gpus import Gpu
from hybridserve.pallas_kernels.common.mosaic_gpu import load, store
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.common.qkv import QkNorms, Qkv, Queries, Rotation
from hybridserve.pallas_kernels.common.rows import BlockTable, Rows, locate_tokens
from hybridserve.pallas_kernels.common.shapes import AttentionShape
from hybridserve.pallas_kernels.page_write import Written, saturated

type _Heads = Float[Array, "heads head_dim"]

TILES = {"query_tokens": (16, 8)}
"""A taller tile has wider loads, and a shorter one lets more blocks share a core."""
_MAX_BLOCKS = 16384
"""Many more than a GPU runs at once, so that its cores finish together."""
_FEWEST_CHANNELS = 8
_DEAD = -1


def unsupported(shape: AttentionShape, gpu: Gpu) -> str | None:
    if shape.head_dim % _FEWEST_CHANNELS or shape.rotated % (2 * _FEWEST_CHANNELS):
        return (
            f"needs a head size that is a multiple of {_FEWEST_CHANNELS}, and a multiple of "
            f"{2 * _FEWEST_CHANNELS} rotated channels, not {shape.head_dim} and {shape.rotated}"
        )
    return None


class _Inputs(NamedTuple):
    """As arrays, or as references to them."""

    slots: Any
    qkv: Any
    """[T, heads, head_dim], where gates, keys and values count as heads."""
    norms: QkNorms | None
    rotation: Rotation | None
    kv_scales: Any


def run(
    pages: Array,
    qkv: Qkv,
    norms: QkNorms | None,
    rotation: Rotation | None,
    rows: Rows,
    table: BlockTable,
    *,
    gpu: Gpu,
    interpret: bool,
    query_tokens: int = TILES["query_tokens"][0],
) -> Written:
    _, kv_heads, page_size, _ = pages.shape
    num_tokens = len(qkv.values)
    # Each height has a layout of its own, and the start-up check runs these two.
    tile = 1 if num_tokens % query_tokens else query_tokens
    items = num_tokens + num_tokens // tile * qkv.heads
    blocks = mosaic_gpu.grid_size(min(items, _MAX_BLOCKS), interpret)
    pages_ref = jax.new_ref(pages)

    def page_write(refs: _Inputs, *queries_ref: Ref) -> None:
        @pl.loop(lax.axis_index("block"), items, step=blocks)
        def write(item: Array) -> None:
            pl.when(item < num_tokens)(lambda: _write_entry(refs, pages_ref, item, gpu))
            if qkv.heads:
                pl.when(item >= num_tokens)(
                    lambda: _write_queries(refs, queries_ref[0], item - num_tokens, tile, qkv.gated)
                )

    shape = kv_heads, Queries.padded(num_tokens), qkv.heads // kv_heads, qkv.head_dim
    by_head = qkv.values.reshape(num_tokens, -1, qkv.head_dim)
    queries = plgpu.kernel(
        page_write,
        out_type=(jax.ShapeDtypeStruct(shape, by_head.dtype),) if qkv.heads else (),
        grid=(blocks,),
        grid_names=("block",),
        # Nothing that is written is read again, so stores need no barriers.
        compiler_params=mosaic_gpu.compiler_params(unsafe_no_auto_barriers=True),
        interpret=mosaic_gpu.interpret_params(interpret),
    )(_Inputs(_slots(rows, table, num_tokens, page_size), by_head, norms, rotation, qkv.kv_scales))
    return jax.freeze(pages_ref), Queries(queries[0], num_tokens) if qkv.heads else None


def _slots(rows: Rows, table: BlockTable, num_tokens: int, page_size: int) -> Int[Array, "T"]:
    """Each token's `page * page_size + offset`. It depends on no layer, so XLA computes it once per step."""
    tokens = locate_tokens(rows, num_tokens)
    index, offset = jnp.divmod(table.contexts[tokens.row] + tokens.offset, page_size)
    return jnp.where(tokens.live, table.pages[table.owners[tokens.row], index] * page_size + offset, _DEAD)


def _write_entry(refs: _Inputs, pages_ref: Ref, token: Array, gpu: Gpu) -> None:
    (_, kv_heads, page_size, _), (_, all_heads, dim) = pages_ref.shape, refs.qkv.shape
    keys_ref, values_ref = (refs.qkv.at[token, pl.ds(all_heads - n * kv_heads, kv_heads)] for n in (2, 1))
    slot = refs.slots[token]

    @pl.when(slot != _DEAD)
    def write() -> None:
        values = load(values_ref, heads_layout(kv_heads, dim))
        keys = _prepared(refs, keys_ref, refs.norms and refs.norms.k_scale, token)
        if refs.kv_scales is not None:
            keys, values = (x.astype(jnp.float32) / refs.kv_scales[n] for n, x in enumerate((keys, values)))
        entry_ref = pages_ref.at[lax.div(slot, page_size), :, lax.rem(slot, page_size)]
        for start, half in ((0, keys), (dim, values)):
            store(entry_ref.at[:, pl.ds(start, dim)], _in_type(half, pages_ref.dtype, gpu))


def _write_queries(refs: _Inputs, queries_ref: Ref, item: Array, tile: int, gated: bool) -> None:
    kv_heads, _, group, _ = queries_ref.shape
    index, kv_head, member = mosaic_gpu.unravel(item, (kv_heads, group))
    tokens = pl.ds(index * tile, tile)
    heads_ref = refs.qkv.at[tokens, (kv_head * group + member) * (1 + gated)]
    queries = _prepared(refs, heads_ref, refs.norms and refs.norms.q_scale, tokens)
    if refs.kv_scales is not None:
        queries = (queries.astype(jnp.float32) * refs.kv_scales[0]).astype(queries.dtype)
    store(queries_ref.at[kv_head, tokens, member], queries)


def _prepared(refs: _Inputs, heads_ref: Ref, scale_ref: Ref, tokens: Array | pl.Slice) -> _Heads:
    """Heads, normed and rotated. They are one token's, or one for each of several tokens."""
    (heads, dim), norms, rotation = heads_ref.shape, refs.norms, refs.rotation
    layout = heads_layout(heads, math.gcd(dim, rotation.cos.shape[1]) if rotation else dim)
    x = load(heads_ref, layout).astype(jnp.float32)
    if norms:
        x = _normed(x, _load_across(scale_ref, heads, layout) + norms.offset, norms.eps, layout)
    if rotation:
        x = _rotated(x, *(_load_across(ref.at[tokens], heads, layout) for ref in rotation))
    return x.astype(heads_ref.dtype)


def _load_across(ref: Ref, heads: int, layout: Any) -> Array:
    """A row for each head, from a row each or from one that all share."""
    if len(ref.shape) == 2:
        return load(ref, layout)
    return plgpu.layout_cast(
        lax.broadcast_in_dim(load(ref, layout.reduce(0)), (heads, *ref.shape), [1]), layout
    )


def _normed(x: _Heads, scale: _Heads, eps: float, layout: Any) -> _Heads:
    factor = lax.rsqrt(jnp.sum(x * x, axis=1) * (1 / x.shape[1]) + eps)
    return x * plgpu.layout_cast(lax.broadcast_in_dim(factor, x.shape, [0]), layout) * scale


def _rotated(x: _Heads, cos: Array, sin: Array) -> _Heads:
    pairs = cos.shape[1]
    first, second = x[:, :pairs], x[:, pairs : 2 * pairs]
    rest = [x[:, 2 * pairs :]] if 2 * pairs < x.shape[1] else []
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, *rest], axis=1)


def _in_type(x: _Heads, dtype: jnp.dtype, gpu: Gpu) -> _Heads:
    """Through float32, since a GPU cannot convert between all narrower types."""
    if dtype == gpu_fp8.FP8 and not gpu.converts_fp8:
        return gpu_fp8.narrowed(x.astype(jnp.float32))
    return x if x.dtype == dtype else saturated(x.astype(jnp.float32), dtype)
