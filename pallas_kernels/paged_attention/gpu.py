"""Paged attention in Mosaic GPU: packs the queries, plans the work, and merges the kernel's results.

Decodes and prefills are two launches of one kernel, with tiles of different heights.
"""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from hybridserve.pallas_kernels.mosaic_gpu import needs_hopper
from hybridserve.pallas_kernels.paged_attention.gpu_kernel import WARPGROUP_LINES, attend
from hybridserve.pallas_kernels.paged_attention.gpu_plan import LINE_ALIGNMENT, Plan, Tiling, make_plan
from hybridserve.pallas_kernels.rows import PageTable, Rows, locate_tokens
from hybridserve.pallas_kernels.shapes import AttentionShape

_H100_CORES = 132
_MAX_SPLITS = 64
_MERGED_TOKENS = 2048
"""The merge reads every split that a token could have, so tokens times splits is held to this."""


def unsupported(shape: AttentionShape, device: jax.Device) -> str | None:
    if reason := needs_hopper(device):
        return reason
    if shape.dtype not in ("bfloat16", "float16"):
        return f"needs bfloat16 or float16, since the matrix unit would round {shape.dtype}"
    if shape.kv_dtype != shape.dtype:
        return f"needs the cache in the model's type, {shape.dtype}, not {shape.kv_dtype}"
    if shape.head_dim % 16 or shape.head_dim > 256:
        return f"needs a head size that is a multiple of 16 up to 256, not {shape.head_dim}"
    if (group := shape.heads // shape.kv_heads) > WARPGROUP_LINES:
        return f"needs at most {WARPGROUP_LINES} heads per KV head, not {group}"
    return None


def run(
    pages: Array, q: Array, rows: Rows, table: PageTable, *, interpret: bool, splits: int | None = None
) -> Array:
    """`splits` is the most pieces into which a long context is cut, to be read by several cores at once.

    By default the count follows the batch, with just enough pieces to fill the device. Given a number,
    a decode's pieces, and so its rounding, depend on its own length alone.
    """
    if interpret:
        pages = pages.astype(q.dtype)
    num_tokens, num_rows = len(q), len(rows.starts)
    grouped = q.reshape(num_tokens, pages.shape[1], -1, q.shape[-1]).swapaxes(0, 1)
    out = _attend_decodes(pages, grouped[:, :num_rows], rows, table, splits, interpret)
    out = jnp.pad(out, ((0, 0), (0, num_tokens - num_rows), (0, 0), (0, 0)))
    if not rows.decode_only:
        is_decode = (jnp.arange(num_tokens) < rows.num_decodes)[:, None, None]
        out = jnp.where(is_decode, out, _attend_prefills(pages, grouped, rows, table, splits, interpret))
    return out.swapaxes(0, 1).reshape(q.shape)


def _attend_decodes(
    pages: Array,
    q: Float[Array, "kv_heads R group head_dim"],
    rows: Rows,
    table: PageTable,
    splits: int | None,
    interpret: bool,
) -> Float[Array, "kv_heads R group head_dim"]:
    """Each row is one tile, its group padded so that the tile starts on an aligned line."""
    _, num_rows, group, _ = q.shape
    q = _pad_lines(q, axis=2)
    tiling = _tiling(q, q.shape[2], splits, interpret)
    row = jnp.arange(num_rows, dtype=jnp.int32)
    plan = make_plan(row, jnp.where(row < rows.num_decodes, rows.lengths, 0), table, tiling, num_rows)
    out, log_weights = _launch(pages, q, table, plan, tiling, interpret)
    return _merge(out, log_weights, plan, tiling, plan.row_first_tile[:, None], jnp.arange(group)[None, :])


def _attend_prefills(
    pages: Array,
    q: Float[Array, "kv_heads T group head_dim"],
    rows: Rows,
    table: PageTable,
    splits: int | None,
    interpret: bool,
) -> Float[Array, "kv_heads T group head_dim"]:
    """Tiles cut through tokens where they must, so no group size wastes any of the matrix unit."""
    _, num_tokens, group, _ = q.shape
    num_rows, lines = len(rows.starts), num_tokens * group
    tiling = _tiling(q, WARPGROUP_LINES * (2 if lines > WARPGROUP_LINES else 1), splits, interpret)
    most_waste_per_row = LINE_ALIGNMENT - 1 + tiling.lines - 1
    max_tiles = (lines + num_rows * most_waste_per_row) // tiling.lines
    lengths = jnp.where(jnp.arange(num_rows) >= rows.num_decodes, rows.lengths, 0)
    plan = make_plan(rows.starts, lengths, table, tiling, max_tiles)
    out, log_weights = _launch(pages, q, table, plan, tiling, interpret)

    row = locate_tokens(rows, num_tokens).row[:, None]
    line_in_row = jnp.arange(lines).reshape(num_tokens, group) - plan.row_first_line[row]
    tile_in_row, line = jnp.divmod(line_in_row, tiling.lines)
    return _merge(out, log_weights, plan, tiling, plan.row_first_tile[row] + tile_in_row, line)


def _tiling(q: Array, lines: int, splits: int | None, interpret: bool) -> Tiling:
    kv_heads, num_tokens, group, head_dim = q.shape
    # Wider heads leave no registers for 128 scores. Narrower ones are toys, with short contexts.
    keys = 128 if 64 <= head_dim <= 128 else 64
    if splits is not None:
        return Tiling(group, lines, keys, splits, fill=None)
    splits = max(1, min(_MERGED_TOKENS // num_tokens, _MAX_SPLITS))
    return Tiling(group, lines, keys, splits, fill=pl.cdiv(_cores(interpret), kv_heads))


def _cores(interpret: bool) -> int:
    """The interpreter runs blocks one after another, so more would only cost time."""
    return 1 if interpret else getattr(jax.local_devices()[0], "core_count", _H100_CORES)


def _launch(
    pages: Array, q: Array, table: PageTable, plan: Plan, tiling: Tiling, interpret: bool
) -> tuple[Array, Array]:
    queries = _pad_lines(q.reshape(len(q), -1, q.shape[-1]), axis=1)
    return attend(pages, queries, table.pages, plan, tiling, cores=_cores(interpret), interpret=interpret)


def _pad_lines(x: Array, axis: int) -> Array:
    return jnp.pad(x, [(0, -size % LINE_ALIGNMENT if i == axis else 0) for i, size in enumerate(x.shape)])


def _merge(
    out: Array,
    log_weights: Array,
    plan: Plan,
    tiling: Tiling,
    tile: Int[Array, "#tokens #group"],
    line: Int[Array, "#tokens #group"],
) -> Float[Array, "kv_heads tokens group head_dim"]:
    """Picks each line out of its tile's results, and averages them by their share of the softmax."""
    first = plan.tile_first_result[tile]
    if tiling.splits == 1:
        return out[:, first, line]
    split = jnp.arange(tiling.splits)
    exists = split < plan.tile_splits[tile][..., None]
    # Missing splits reread the first, with no weight: it is in cache, and no other row's NaN is in it.
    result, line = first[..., None] + jnp.where(exists, split, 0), line[..., None]
    log_weights = jnp.where(exists, log_weights[:, result, line], -jnp.inf)
    weights = jnp.exp2(log_weights - log_weights.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    return jnp.sum(weights[..., None] * out[:, result, line], axis=-2).astype(out.dtype)
