"""Paged attention in Mosaic GPU: plans the work, launches the kernel, and merges its results.

Decodes and prefills are two launches of one kernel, with tiles of different heights.
"""

import dataclasses
import math

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Float, Int

from hybridserve.pallas_kernels.common.gpus import Gpu
from hybridserve.pallas_kernels.common.mosaic_gpu import core_count, needs_hopper
from hybridserve.pallas_kernels.common.qkv import Qkv, Queries
from hybridserve.pallas_kernels.common.rows import BlockTable, Rows, locate_tokens
from hybridserve.pallas_kernels.common.shapes import AttentionShape
from hybridserve.pallas_kernels.paged_attention import gpu_consumers
from hybridserve.pallas_kernels.paged_attention.gpu_kernel import WARPGROUP_LINES, Method, launch
from hybridserve.pallas_kernels.paged_attention.gpu_merge import Partials, bundle_lines, merge
from hybridserve.pallas_kernels.paged_attention.gpu_plan import (
    FEWEST_KEYS,
    LINE_ALIGNMENT,
    Tiling,
    WorkPlan,
    locate_bundles,
    make_plan,
)

_MAX_SPLITS = 64
TILES = {"decode_pieces": (4, 1, 2, 8), "prefill_pieces": (2, 1, 4)}
"""For each core. Several short pieces share out more evenly than one long one, but cost more to merge."""


def unsupported(shape: AttentionShape, gpu: Gpu) -> str | None:
    if reason := unsupported_types(shape, gpu):
        return reason
    if shape.head_dim % 32 or shape.head_dim > 256:
        return f"needs a head size that is a multiple of 32 up to 256, not {shape.head_dim}"
    return None


def unsupported_types(shape: AttentionShape, gpu: Gpu) -> str | None:
    if reason := needs_hopper(gpu):
        return reason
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
    interpret: bool,
    splits: int | None = None,
    **tiles: int,
) -> Array:
    """`splits` is the most pieces into which a long context is cut, to be read by several cores at once.

    By default the count follows the batch, with just enough pieces to fill the device. Given a number,
    a decode's pieces, and so its rounding, depend on its own length alone.
    """
    method = gpu_consumers.method(gates.head_dim, pages.shape[2])
    return attend(method, pages, queries, gates, rows, table, interpret=interpret, splits=splits, **tiles)


def attend(
    method: Method,
    pages: Array,
    queries: Queries,
    gates: Qkv | None,
    rows: Rows,
    table: BlockTable,
    *,
    interpret: bool,
    splits: int | None,
    decode_pieces: int = TILES["decode_pieces"][0],
    prefill_pieces: int = TILES["prefill_pieces"][0],
) -> Float[Array, "T heads value_dim"]:
    launcher = _Launcher(method, pages, queries, table, splits, interpret)
    launches = [_attend_decodes(launcher, rows, decode_pieces)]
    if not rows.decode_only:
        launches.append(_attend_prefills(launcher, rows, prefill_pieces))
    return merge(launches, gates, queries.tokens, launcher.group, interpret=interpret)


@dataclasses.dataclass(frozen=True)
class _Launcher:
    method: Method
    pages: Array
    queries: Queries
    table: BlockTable
    splits: int | None
    interpret: bool

    @property
    def group(self) -> int:
        return self.queries.values.shape[2]

    @property
    def cores(self) -> int:
        """The interpreter runs blocks one after another, so more would only cost time."""
        return 1 if self.interpret else core_count()

    def tiling(self, lines: int, pieces_per_core: int) -> Tiling:
        """For runs of up to `lines` lines. If one band cannot hold them all, tiles are as tall as can be."""
        (_, kv_heads, page_size, _), keys = self.pages.shape, self.method.keys
        lines = self.method.max_lines if lines > WARPGROUP_LINES else lines + -lines % LINE_ALIGNMENT
        if self.splits is not None:
            return Tiling(self.group, lines, keys, self.splits, fill=None)
        fill = pl.cdiv(pieces_per_core * self.cores, kv_heads)
        longest_context = self.table.pages.shape[1] * page_size
        splits = min(pl.cdiv(longest_context, FEWEST_KEYS), _MAX_SPLITS)
        return Tiling(self.group, lines, keys, splits, fill)

    def __call__(
        self, plan: WorkPlan, tiling: Tiling, row: Int[Array, "tokens"], live: Bool[Array, "tokens"]
    ) -> Partials:
        """Runs the plan, which covers the `live` ones among the step's first tokens."""
        kv_heads, _, _, head_dim = self.queries.values.shape
        results, log_weights = launch(
            self.method,
            self.pages,
            self.queries.values.reshape(kv_heads, -1, head_dim),
            self.table,
            plan,
            tiling,
            cores=self.cores,
            interpret=self.interpret,
        )
        lines = bundle_lines(self.group, self.method.value_dim)
        return Partials(results, log_weights, locate_bundles(plan, tiling, row, live, lines))


def _attend_decodes(launcher: _Launcher, rows: Rows, pieces_per_core: int) -> Partials:
    """A row's window lies in one tile, and so reads its keys once. A very tall one takes several."""
    num_rows, lines = rows.max_decodes(launcher.queries.tokens), rows.window * launcher.group
    most_lines = lines + LINE_ALIGNMENT - math.gcd(lines, LINE_ALIGNMENT)  # a tile may start before its row
    tiling = launcher.tiling(most_lines, pieces_per_core)
    row = jnp.arange(num_rows, dtype=jnp.int32)
    lengths = jnp.where(row < rows.num_decodes, rows.lengths[:num_rows], 0)
    plan = make_plan(
        row * lines, lengths, launcher.table, tiling, num_rows * pl.cdiv(most_lines, tiling.lines)
    )
    live = jnp.arange(rows.window) < lengths[:, None]
    return launcher(plan, tiling, jnp.repeat(row, rows.window), live.ravel())


def _attend_prefills(launcher: _Launcher, rows: Rows, pieces_per_core: int) -> Partials:
    """Tiles cut through tokens where they must, so no group size wastes any of the matrix unit."""
    num_rows, lines = len(rows.starts), launcher.queries.tokens * launcher.group
    tiling = launcher.tiling(max(lines, WARPGROUP_LINES), pieces_per_core)
    most_waste_per_row = (LINE_ALIGNMENT - 1) + (tiling.lines - 1)
    max_tiles = (lines + num_rows * most_waste_per_row) // tiling.lines
    lengths = jnp.where(jnp.arange(num_rows) >= rows.num_decodes, rows.lengths, 0)
    plan = make_plan(rows.starts * launcher.group, lengths, launcher.table, tiling, max_tiles)
    tokens = locate_tokens(rows, launcher.queries.tokens)
    return launcher(plan, tiling, tokens.row, tokens.live & (tokens.row >= rows.num_decodes))
