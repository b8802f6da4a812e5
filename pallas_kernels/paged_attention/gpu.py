"""Paged attention in Mosaic GPU: packs the queries, plans the work, and merges the kernel's results.

Decodes and prefills are two launches of one kernel, with tiles of different heights.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from hybridserve.pallas_kernels.common.mosaic_gpu import needs_hopper
from hybridserve.pallas_kernels.common.rows import BlockTable, Rows, locate_tokens
from hybridserve.pallas_kernels.common.shapes import AttentionShape
from hybridserve.pallas_kernels.paged_attention import gpu_consumers
from hybridserve.pallas_kernels.paged_attention.gpu_kernel import WARPGROUP_LINES, Method, launch
from hybridserve.pallas_kernels.paged_attention.gpu_merge import merge
from hybridserve.pallas_kernels.paged_attention.gpu_plan import (
    FEWEST_KEYS,
    LINE_ALIGNMENT,
    Tiling,
    WorkPlan,
    make_plan,
)

type _Grouped = Float[Array, "tokens kv_heads group head_dim"]
type _PerLine = Int[Array, "#tokens #group"]

_H100_CORES = 132
_MAX_SPLITS = 64
TILES = {"decode_pieces": (4, 1, 2, 8), "prefill_pieces": (2, 1, 4)}
"""For each core. Several short pieces share out more evenly than one long one, but cost more to merge."""


def unsupported(shape: AttentionShape, device: jax.Device) -> str | None:
    if reason := unsupported_types(shape, device):
        return reason
    if shape.head_dim % 32 or shape.head_dim > 256:
        return f"needs a head size that is a multiple of 32 up to 256, not {shape.head_dim}"
    return None


def unsupported_types(shape: AttentionShape, device: jax.Device) -> str | None:
    if reason := needs_hopper(device):
        return reason
    if shape.dtype not in ("bfloat16", "float16"):
        return f"needs bfloat16 or float16, since the matrix unit would round {shape.dtype}"
    if shape.kv_dtype == "float32":
        return 'has no room in shared memory for float32 keys; set kv_cache_dtype="auto"'
    return None


def run(
    pages: Array,
    q: Array,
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
    method = gpu_consumers.method(q.shape[-1], pages.shape[2])
    return attend(method, pages, q, rows, table, interpret=interpret, splits=splits, **tiles)


def attend(
    method: Method,
    pages: Array,
    q: Float[Array, "T heads dim"],
    rows: Rows,
    table: BlockTable,
    *,
    interpret: bool,
    splits: int | None,
    decode_pieces: int = TILES["decode_pieces"][0],
    prefill_pieces: int = TILES["prefill_pieces"][0],
) -> Float[Array, "T heads value_dim"]:
    launcher = _Launcher(method, pages, table, splits, interpret)
    num_tokens = len(q)
    grouped = q.reshape(num_tokens, pages.shape[1], -1, q.shape[-1])
    out = _pad(_attend_decodes(launcher, grouped, rows, decode_pieces), axis=0, multiple=num_tokens)
    if not rows.decode_only:
        is_decode = (jnp.arange(num_tokens) < rows.num_decodes * rows.window)[:, None, None, None]
        out = jnp.where(is_decode, out, _attend_prefills(launcher, grouped, rows, prefill_pieces))
    return out.reshape(*q.shape[:2], method.value_dim)


@dataclasses.dataclass(frozen=True)
class _Launcher:
    method: Method
    pages: Array
    table: BlockTable
    splits: int | None
    interpret: bool

    @property
    def cores(self) -> int:
        """The interpreter runs blocks one after another, so more would only cost time."""
        return 1 if self.interpret else getattr(jax.local_devices()[0], "core_count", _H100_CORES)

    def tiling(self, q: _Grouped, lines: int, pieces_per_core: int) -> Tiling:
        """For runs of up to `lines` lines. If one band cannot hold them all, tiles are as tall as can be."""
        _, kv_heads, group, _ = q.shape
        page_size, keys = self.pages.shape[2], self.method.keys
        lines = self.method.max_lines if lines > WARPGROUP_LINES else lines + -lines % LINE_ALIGNMENT
        if self.splits is not None:
            return Tiling(group, lines, keys, self.splits, fill=None)
        fill = pl.cdiv(pieces_per_core * self.cores, kv_heads)
        longest_context = self.table.pages.shape[1] * page_size
        splits = min(pl.cdiv(longest_context, FEWEST_KEYS), _MAX_SPLITS)
        return Tiling(group, lines, keys, splits, fill)

    def __call__(
        self, q: _Grouped, plan: WorkPlan, tiling: Tiling, tile: _PerLine, line: _PerLine
    ) -> _Grouped:
        """Runs the plan, and picks the given line of the given tile for each head of each token."""
        _, kv_heads, _, head_dim = q.shape
        queries = _pad(q.swapaxes(0, 1).reshape(kv_heads, -1, head_dim), axis=1, multiple=LINE_ALIGNMENT)
        results, log_weights = launch(
            self.method,
            self.pages,
            queries,
            self.table,
            plan,
            tiling,
            cores=self.cores,
            interpret=self.interpret,
        )
        if tiling.splits > 1:
            results = merge(results, log_weights, plan.merges, interpret=self.interpret)
        return results[jnp.arange(kv_heads)[:, None], plan.tile_first_result[tile][:, None], line[:, None]]


def _attend_decodes(launcher: _Launcher, q: _Grouped, rows: Rows, pieces_per_core: int) -> _Grouped:
    """A row's window is padded to one tile, and so reads its keys once. A very tall one takes several."""
    num_tokens, kv_heads, group, head_dim = q.shape
    num_rows, lines = rows.max_decodes(num_tokens), rows.window * group
    tiling = launcher.tiling(q, lines, pieces_per_core)
    tiles_per_row = pl.cdiv(lines, tiling.lines)
    windows = q[: num_rows * rows.window].reshape(num_rows, rows.window, kv_heads, group, head_dim)
    windows = _pad(windows.swapaxes(1, 2).reshape(num_rows, kv_heads, lines, head_dim), 2, tiling.lines)
    row = jnp.arange(num_rows, dtype=jnp.int32)
    lengths = jnp.where(row < rows.num_decodes, rows.lengths[:num_rows], 0)
    plan = make_plan(row * windows.shape[2], lengths, launcher.table, tiling, num_rows * tiles_per_row)

    line = jnp.tile(jnp.arange(lines).reshape(rows.window, group), (num_rows, 1))
    tile = jnp.repeat(plan.row_first_tile, rows.window)[:, None]
    if tiles_per_row > 1:
        tile, line = tile + line // tiling.lines, line % tiling.lines
    return launcher(windows, plan, tiling, tile, line)


def _attend_prefills(launcher: _Launcher, q: _Grouped, rows: Rows, pieces_per_core: int) -> _Grouped:
    """Tiles cut through tokens where they must, so no group size wastes any of the matrix unit."""
    num_tokens, _, group, _ = q.shape
    num_rows, lines = len(rows.starts), num_tokens * group
    tiling = launcher.tiling(q, max(lines, WARPGROUP_LINES), pieces_per_core)
    most_waste_per_row = (LINE_ALIGNMENT - 1) + (tiling.lines - 1)
    max_tiles = (lines + num_rows * most_waste_per_row) // tiling.lines
    lengths = jnp.where(jnp.arange(num_rows) >= rows.num_decodes, rows.lengths, 0)
    plan = make_plan(rows.starts * group, lengths, launcher.table, tiling, max_tiles)

    row = locate_tokens(rows, num_tokens).row[:, None]
    line_in_row = jnp.arange(lines).reshape(num_tokens, group) - plan.row_first_line[row]
    tile_in_row, line = jnp.divmod(line_in_row, tiling.lines)
    return launcher(q, plan, tiling, plan.row_first_tile[row] + tile_in_row, line)


def _pad(x: Array, axis: int, multiple: int) -> Array:
    return jnp.pad(x, [(0, -size % multiple if i == axis else 0) for i, size in enumerate(x.shape)])
