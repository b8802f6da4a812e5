"""Flash attention over pages with `mma`, for Ampere, Ada and Blackwell. It serves both attention ops.

A persistent block of four warps works through planned pieces. It copies whole entries with `cp.async` into a
ring of buffers, a few steps ahead of the one that it multiplies.

In a tall tile each warp has lines of its own. In a decode's short tile the warps divide the keys for the
scores, exchange these through shared memory, and divide the channels for the output.

FP8 stays FP8 in shared memory. It is read as 16-bit *words* of two channels, which `ldmatrix` can transpose.
In registers they widen to two *planes*, the even channels and the odd ones, which are multiplied apart.
So the queries are split into planes too, and the output's planes are joined again.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from hybridserve.pallas_kernels.common.gpu_copies import AsyncCopies
from hybridserve.pallas_kernels.common.gpu_fp8 import widened_pairs
from hybridserve.pallas_kernels.common.gpu_mma import as_lhs, mma
from hybridserve.pallas_kernels.common.gpus import Gpu
from hybridserve.pallas_kernels.common.mosaic_gpu import compiler_params, interpret_params, load, store
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.common.rows import BlockTable
from hybridserve.pallas_kernels.common.xla_support import as_type
from hybridserve.pallas_kernels.paged_attention.gpu_mma_tiles import (
    MOST_BLOCKS,
    Entries,
    MmaTile,
    choose_tile,
)
from hybridserve.pallas_kernels.paged_attention.gpu_plan import (
    Results,
    Tile,
    Tiling,
    WorkPieces,
    WorkPlan,
    for_each_piece,
)
from hybridserve.pallas_kernels.paged_attention.gpu_softmax import Softmax, mask, zero_from

_STRIP = 64
"""The most words of a key or value that are in registers at once."""

type _Queries = Callable[[int], Sequence[Array]]
"""Gives the planes of the strip that starts at a word."""


@dataclasses.dataclass(frozen=True)
class MmaKernel:
    name: str
    entries: Entries
    divisor: float
    """Of the scores."""
    gpu: Gpu
    most_blocks: int = MOST_BLOCKS

    def tile(self, lines: int) -> Tile:
        tile = choose_tile(self.entries, lines, self.gpu, self.most_blocks)
        return Tile(tile.lines, tile.keys, tile.blocks_per_core)

    def launch(
        self,
        pages: Array,
        queries: Float[Array, "kv_heads lines key_dim"],
        table: BlockTable,
        plan: WorkPlan,
        tiling: Tiling,
        *,
        blocks: int,
        interpret: bool,
    ) -> Results:
        tile, dtype = choose_tile(self.entries, tiling.lines, self.gpu, self.most_blocks), queries.dtype
        config = _Config(tile, tiling, self.divisor, len(queries), table.first, dtype, interpret)
        pool = pages.reshape(-1, pages.shape[-1])
        if (missing := tile.lines - queries.shape[1]) > 0:  # plain loads must stay in bounds
            queries = jnp.pad(queries, [(0, 0), (0, missing), (0, 0)])
        if self.entries.planes > 1:
            pool, queries = as_type(pool, "uint16"), _paired(queries)

        def body(total_ref: Ref, pieces_ref: Ref, *others: Ref) -> None:
            refs = _Refs(*others)
            attend = functools.partial(_attend_piece, config, refs, AsyncCopies(refs.copies), pieces_ref)
            for_each_piece(total_ref, config.kv_heads, blocks, attend, None)

        body.__name__ = self.name  # what a profile shows
        shape = config.kv_heads, len(plan.pieces.result), tile.lines
        out, log_weights = plgpu.kernel(
            body,
            out_type=(
                jax.ShapeDtypeStruct((*shape, self.entries.value_words, *queries.shape[3:]), queries.dtype),
                jax.ShapeDtypeStruct(shape, jnp.float32),
            ),
            scratch_types=_scratch(config, pool.dtype),
            grid=(blocks,),
            grid_names=("block",),
            compiler_params=compiler_params(reduction_scratch_bytes=0),
            interpret=interpret_params(interpret),
        )(plan.total, jnp.stack(plan.pieces), table.pages, pool, queries)
        return lax.bitcast_convert_type(out, dtype).reshape(*shape, -1), log_weights


@dataclasses.dataclass(frozen=True)
class _Config:
    tile: MmaTile
    tiling: Tiling
    divisor: float
    kv_heads: int
    first_position: int
    dtype: Any
    interpret: bool


class _Refs(NamedTuple):
    table: Ref
    pool: Ref
    queries: Ref
    out: Ref
    log_weights: Ref
    ring: Ref
    staged_queries: Ref
    """Each plane's, unless registers hold them."""
    scores: Ref
    copies: Any


def _scratch(config: _Config, pool_dtype: Any) -> tuple[Any, ...]:
    tile, entries = config.tile, config.tile.entries
    planes = entries.planes, tile.lines, entries.key_words
    return (
        _swizzled((tile.stages, tile.keys, entries.words), pool_dtype, tile.swizzled_words),
        None if tile.holds_queries else _swizzled(planes, config.dtype, math.gcd(entries.key_words, _STRIP)),
        _swizzled((tile.lines, tile.keys), jnp.float32, 8) if tile.exchanges_scores else None,
        AsyncCopies.scratch(config.interpret),
    )


def _swizzled(shape: tuple[int, ...], dtype: Any, width: int | None) -> Any:
    if width is None or width < 8:  # only in the interpreter's tiny models
        return plgpu.SMEM(shape, dtype)
    itemsize = jnp.dtype(dtype).itemsize
    swizzle = min(width * itemsize, 128)
    tiling = plgpu.TilingTransform((8, swizzle // itemsize))  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(swizzle)))  # type: ignore[abstract]


def _attend_piece(
    config: _Config, refs: _Refs, copies: AsyncCopies, pieces_ref: Ref, index: Array, head: Array, _: None
) -> None:
    tile, entries = config.tile, config.tile.entries
    piece = WorkPieces._make(pieces_ref[field, index] for field in range(len(WorkPieces._fields)))
    ring, ahead = _Ring(config, refs, copies, piece, head), tile.stages - 1
    first_pages = lax.fori_loop(
        piece.first_step, piece.first_step + ahead, ring.fetch, ring.pages(piece.first_step)
    )
    queries = _load_queries(config, refs, head, piece.first_line)

    def attend_step(step: Array, carry: tuple[Softmax, list[Array]]) -> tuple[Softmax, list[Array]]:
        softmax, pages = carry
        pages = ring.fetch(step + ahead, pages)
        buffer = ring.wait_for(step)
        values_ref = buffer.at[:, pl.ds(entries.value_start // entries.planes, entries.value_words)]

        scores, layout = _whole_lines(config, refs, _multiply_keys(config, queries, buffer))
        scores = mask(scores, config.tiling, config.first_position, step, piece.diagonal, layout)
        softmax, weights = softmax.weigh(scores, config.divisor, layout)
        live = piece.row_end - step * tile.keys
        pl.when(live < tile.keys)(lambda: zero_from(values_ref, live, tile.by_key))
        out = _add_values(config, softmax.out, weights.astype(config.dtype), values_ref)
        return softmax.replace(out=out), pages

    start = Softmax.empty(tile.lines, entries.value_dim, tile.layouts.acc), first_pages
    softmax, _ = lax.fori_loop(piece.first_step, piece.end_step, attend_step, start)
    copies.wait()
    _store_planes(refs.out.at[head, piece.result], softmax.normalized().astype(config.dtype), entries)
    if config.tiling.splits > 1:
        store(refs.log_weights.at[head, piece.result], softmax.log_weight())


@dataclasses.dataclass(frozen=True)
class _Ring:
    """The copies of one piece's entries."""

    config: _Config
    refs: _Refs
    copies: AsyncCopies
    piece: WorkPieces
    head: Array

    def pages(self, step: Array) -> list[Array]:
        page_size = self.config.tile.entries.page_size
        return [self.refs.table[self.piece.owner, lax.div(at, page_size)] for at in self._positions(step)]

    def fetch(self, step: Array, pages: Sequence[Array]) -> list[Array]:
        """Starts a step's copies. It returns the next step's pages, whose lookup has a step's time to end."""
        tile, buffer = self.config.tile, self._buffer(step)
        size, page_size = tile.keys_per_copy, tile.entries.page_size
        copies = []
        for index, (page, position) in enumerate(zip(pages, self._positions(step), strict=True)):
            offset = (page * self.config.kv_heads + self.head) * page_size + lax.rem(position, page_size)
            source = self.refs.pool.at[pl.ds(offset, size), pl.ds(0, tile.entries.words)]
            copies.append((source, buffer.at[pl.ds(index * size, size)]))
        live = step < self.piece.end_step
        lax.cond(live, lambda: self.copies.start(*copies), lambda: self.copies.skip(len(copies)))
        return self.pages(step + 1)

    def wait_for(self, step: Array) -> Ref:
        """The step's buffer. The rest of the ring must have been fetched."""
        tile = self.config.tile
        self.copies.wait(pending=(tile.stages - 1) * (tile.keys // tile.keys_per_copy))
        return self._buffer(step)

    def _buffer(self, step: Array) -> Ref:
        return self.refs.ring.at[lax.rem(step, self.config.tile.stages)]

    def _positions(self, step: Array) -> list[Array]:
        """Of each copy's first key. Those past the row's end repeat its last copy."""
        keys, size = self.config.tile.keys, self.config.tile.keys_per_copy
        last = lax.div(self.piece.row_end - 1, size) * size
        return [jnp.minimum(step * keys + key, last) for key in range(0, keys, size)]


def _load_queries(config: _Config, refs: _Refs, head: Array, first_line: Array) -> _Queries:
    """Lines of other rows, or of none, come along. Each line's result depends on that line alone."""
    tile, words, layout = config.tile, config.tile.entries.key_words, config.tile.layouts.lhs
    width = math.gcd(words, _STRIP)

    def from_global(word: int) -> Sequence[Array]:
        return _load_planes(config, refs.queries.at[head, pl.ds(first_line, tile.lines), pl.ds(word, width)])

    def staged(word: int) -> list[Ref]:
        return [refs.staged_queries.at[plane, :, pl.ds(word, width)] for plane in range(tile.entries.planes)]

    strips = {word: from_global(word) for word in range(0, words, width)}
    if tile.holds_queries:
        return strips.__getitem__
    for word, planes in strips.items():
        for ref, plane in zip(staged(word), planes, strict=True):
            store(ref, plane, swizzled=True)
    return lambda word: [plgpu.load(ref, layout=layout) for ref in staged(word)]


def _multiply_keys(config: _Config, queries: _Queries, buffer: Ref) -> Float[Array, "lines keys"]:
    tile, words = config.tile, config.tile.entries.key_words
    width = math.gcd(words, _STRIP)
    # If a warp's scores are one `mma` wide, two sums keep each product from waiting for the one before.
    sums = [plgpu.layout_cast(jnp.zeros((tile.lines, tile.keys), jnp.float32), tile.layouts.acc)]
    sums *= 2 if tile.keys == tile.columns else 1
    for word in range(0, words, width):
        keys = _widened(config, buffer.at[:, pl.ds(word, width)].transpose((1, 0)))
        for query, key in zip(queries(word), keys, strict=True):
            sums = [*sums[1:], mma(sums[0], query, key, config.interpret)]
    return functools.reduce(jnp.add, sums)


def _whole_lines(config: _Config, refs: _Refs, scores: Array) -> tuple[Array, Any]:
    """The scores in a layout where each warp has all the keys of its lines, and that layout."""
    layouts = config.tile.layouts
    if not config.tile.exchanges_scores:
        return scores, layouts.acc
    store(refs.scores, scores, swizzled=True)
    return plgpu.load(refs.scores, layout=layouts.lhs), layouts.lhs


def _add_values(config: _Config, out: Array, weights: Array, values_ref: Ref) -> Array:
    """`out` has its planes side by side."""
    if not config.tile.exchanges_scores:
        weights = as_lhs(weights, config.interpret)
    words = config.tile.entries.value_words
    width, strips = math.gcd(words, _STRIP), {}
    for word in range(0, words, width):
        for plane, values in enumerate(_widened(config, values_ref.at[:, pl.ds(word, width)])):
            first = plane * words + word
            strips[first] = mma(out[:, first : first + width], weights, values, config.interpret)
    return jnp.concatenate([strips[first] for first in sorted(strips)], axis=1)


def _widened(config: _Config, words_ref: Ref) -> Sequence[Array]:
    """The planes of some keys or values, in the queries' type."""
    layout = config.tile.layouts.rhs
    words = plgpu.load(words_ref, layout=layout)
    if config.tile.entries.planes > 1:
        return widened_pairs(words, config.dtype, layout, config.interpret)
    return [words if words.dtype == config.dtype else words.astype(jnp.float32).astype(config.dtype)]


def _paired(x: Array) -> Array:
    """Each two channels as one number. The interpreter's float32 has an axis for them instead."""
    return as_type(x, "uint32") if x.dtype.itemsize == 2 else x.reshape(*x.shape[:-1], -1, 2)


def _load_planes(config: _Config, ref: Ref) -> list[Array]:
    x = load(ref, config.tile.layouts.lhs)
    if x.dtype == jnp.uint32:
        return [lax.bitcast_convert_type(half.astype(jnp.uint16), config.dtype) for half in (x, x >> 16)]
    return [x] if x.ndim == 2 else [x[..., 0], x[..., 1]]


def _store_planes(ref: Ref, out: Array, entries: Entries) -> None:
    if entries.planes > 1:
        planes = out[:, : entries.value_words], out[:, entries.value_words :]
        if ref.dtype == jnp.uint32:
            even, odd = (lax.bitcast_convert_type(x, jnp.uint16).astype(jnp.uint32) for x in planes)
            out = even | odd << 16
        else:
            out = jnp.stack(planes, axis=-1)
    store(ref, out)
