"""Paged attention in Mosaic GPU: plans the work, launches the kernel, and merges its results.

Decodes and prefills are two launches of one kernel, with tiles of different heights. Hopper's kernel
multiplies with `wgmma`, and that of the other generations with `mma`.
"""

import dataclasses
import math
from typing import Protocol

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Float, Int

from hybridserve.pallas_kernels.common.gpus import Gpu
from hybridserve.pallas_kernels.common.qkv import Qkv, Queries
from hybridserve.pallas_kernels.common.rows import BlockTable, Rows, locate_tokens
from hybridserve.pallas_kernels.common.shapes import AttentionShape
from hybridserve.pallas_kernels.paged_attention import gpu_wgmma_consumers
from hybridserve.pallas_kernels.paged_attention.gpu_merge import Partials, bundle_lines, merge
from hybridserve.pallas_kernels.paged_attention.gpu_mma import MmaKernel
from hybridserve.pallas_kernels.paged_attention.gpu_mma_tiles import Entries, uncopiable
from hybridserve.pallas_kernels.paged_attention.gpu_plan import (
    FEWEST_KEYS,
    LINE_ALIGNMENT,
    Results,
    Tile,
    Tiling,
    WorkPlan,
    locate_bundles,
    make_plan,
)
from hybridserve.pallas_kernels.paged_attention.gpu_wgmma import WgmmaKernel

_MAX_SPLITS = 64
_FEWEST_PREFILL_LINES = 64
_INTERPRETED_BLOCKS = 1
"""The interpreter runs blocks one after another, so more would only cost time."""
TILES = {"decode_pieces": (4, 1, 2, 8), "prefill_pieces": (2, 1, 4), "blocks_per_core": (2, 1)}
"""Several short pieces for each block share out more evenly than one long one, but cost more to merge.

The `mma` kernel can give a core two blocks where they fit, or one with a longer ring.
"""


class Kernel(Protocol):
    """What differs between generations: the copies and the products."""

    def tile(self, lines: int) -> Tile:
        """For runs of up to `lines` lines."""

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
    ) -> Results: ...


def unsupported(shape: AttentionShape, gpu: Gpu) -> str | None:
    if reason := unsupported_types(shape):
        return reason
    if shape.head_dim % 32 or shape.head_dim > 256:
        return f"needs a head size that is a multiple of 32 up to 256, not {shape.head_dim}"
    return None if gpu.wgmma else uncopiable(_entries(shape.head_dim, shape.page_size, shape.kv_dtype), gpu)


def unsupported_types(shape: AttentionShape) -> str | None:
    if shape.dtype not in ("bfloat16", "float16"):
        return f"needs bfloat16 or float16, since the matrix unit would round {shape.dtype}"
    if shape.kv_dtype == "float32":
        return 'has no room in shared memory for float32 keys; set kv_cache_dtype="auto"'
    return None


def run(
    pages: Array,
    queries: Queries,
    gates: Qkv,
    rows: Rows,
    table: BlockTable,
    *,
    gpu: Gpu,
    interpret: bool,
    splits: int | None = None,
    blocks_per_core: int = TILES["blocks_per_core"][0],
    **tiles: int,
) -> Array:
    """`splits` is the most pieces into which a long context is cut, to be read by several cores at once.

    By default the count follows the batch, with just enough pieces to fill the device. Given a number,
    a decode's pieces, and so its rounding, depend on its own length alone.
    """
    head_dim, page_size = gates.head_dim, pages.shape[2]
    entries = _entries(head_dim, page_size, pages.dtype)
    kernel: Kernel = (
        WgmmaKernel(gpu_wgmma_consumers.method(head_dim, page_size))
        if gpu.wgmma
        else MmaKernel("paged_attention", entries, math.sqrt(head_dim), gpu, blocks_per_core)
    )
    return attend(
        kernel, pages, queries, gates, rows, table, gpu=gpu, interpret=interpret, splits=splits, **tiles
    )


def _entries(head_dim: int, page_size: int, dtype: jax.typing.DTypeLike) -> Entries:
    return Entries(head_dim, head_dim, head_dim, page_size, dtype)


def attend(
    kernel: Kernel,
    pages: Array,
    queries: Queries,
    gates: Qkv | None,
    rows: Rows,
    table: BlockTable,
    *,
    gpu: Gpu,
    interpret: bool,
    splits: int | None,
    decode_pieces: int = TILES["decode_pieces"][0],
    prefill_pieces: int = TILES["prefill_pieces"][0],
) -> Float[Array, "T heads value_dim"]:
    launcher = _Launcher(kernel, pages, queries, table, splits, gpu, interpret)
    launches = [_attend_decodes(launcher, rows, decode_pieces)]
    if not rows.decode_only:
        launches.append(_attend_prefills(launcher, rows, prefill_pieces))
    return merge(launches, gates, queries.tokens, launcher.group, interpret=interpret)


@dataclasses.dataclass(frozen=True)
class _Launcher:
    kernel: Kernel
    pages: Array
    queries: Queries
    table: BlockTable
    splits: int | None
    gpu: Gpu
    interpret: bool

    @property
    def group(self) -> int:
        return self.queries.values.shape[2]

    def blocks(self, lines: int) -> int:
        """As many as the device runs at once."""
        return (
            _INTERPRETED_BLOCKS
            if self.interpret
            else self.gpu.cores * self.kernel.tile(lines).blocks_per_core
        )

    def tiling(self, lines: int, pieces_per_block: int) -> Tiling:
        """For runs of up to `lines` lines."""
        (_, kv_heads, page_size, _), tile = self.pages.shape, self.kernel.tile(lines)
        all_lines, blocks = self.queries.values.shape[1] * self.group, self.blocks(lines)
        if self.splits is not None:
            return Tiling(self.group, tile.lines, tile.keys, self.splits, None, all_lines)
        longest_context = self.table.pages.shape[1] * page_size
        splits = min(pl.cdiv(longest_context, FEWEST_KEYS), _MAX_SPLITS)
        if not self.gpu.wgmma:
            # A lone row gives each block one piece, since this kernel's copies stop between pieces.
            splits = min(splits, max(blocks // kv_heads, pieces_per_block))
        fill = pl.cdiv(pieces_per_block * blocks, kv_heads)
        return Tiling(self.group, tile.lines, tile.keys, splits, fill, all_lines)

    def __call__(
        self, plan: WorkPlan, tiling: Tiling, row: Int[Array, "tokens"], live: Bool[Array, "tokens"]
    ) -> Partials:
        """Runs the plan, which covers the `live` ones among the step's first tokens."""
        kv_heads, _, _, head_dim = self.queries.values.shape
        results, log_weights = self.kernel.launch(
            self.pages,
            self.queries.values.reshape(kv_heads, -1, head_dim),
            self.table,
            plan,
            tiling,
            blocks=min(self.blocks(tiling.lines), kv_heads * len(plan.pieces.result)),
            interpret=self.interpret,
        )
        lines = bundle_lines(self.group, results.shape[-1])
        return Partials(results, log_weights, locate_bundles(plan, tiling, row, live, lines))


def _attend_decodes(launcher: _Launcher, rows: Rows, pieces_per_block: int) -> Partials:
    """A row's window lies in one tile, and so reads its keys once. A very tall one takes several."""
    num_rows, lines = rows.max_decodes(launcher.queries.tokens), rows.window * launcher.group
    most_lines = lines + LINE_ALIGNMENT - math.gcd(lines, LINE_ALIGNMENT)  # a tile may start before its row
    tiling = launcher.tiling(most_lines, pieces_per_block)
    row = jnp.arange(num_rows, dtype=jnp.int32)
    lengths = jnp.where(row < rows.num_decodes, rows.lengths[:num_rows], 0)
    plan = make_plan(
        row * lines, lengths, launcher.table, tiling, num_rows * pl.cdiv(most_lines, tiling.lines)
    )
    live = jnp.arange(rows.window) < lengths[:, None]
    return launcher(plan, tiling, jnp.repeat(row, rows.window), live.ravel())


def _attend_prefills(launcher: _Launcher, rows: Rows, pieces_per_block: int) -> Partials:
    """Tiles cut through tokens where they must, so no group size wastes any of the matrix unit."""
    num_rows, lines = len(rows.starts), launcher.queries.tokens * launcher.group
    tiling = launcher.tiling(max(lines, _FEWEST_PREFILL_LINES), pieces_per_block)
    most_waste_per_row = (LINE_ALIGNMENT - 1) + (tiling.lines - 1)
    max_tiles = (lines + num_rows * most_waste_per_row) // tiling.lines
    lengths = jnp.where(jnp.arange(num_rows) >= rows.num_decodes, rows.lengths, 0)
    plan = make_plan(rows.starts * launcher.group, lengths, launcher.table, tiling, max_tiles)
    tokens = locate_tokens(rows, launcher.queries.tokens)
    return launcher(plan, tiling, tokens.row, tokens.live & (tokens.row >= rows.num_decodes))
