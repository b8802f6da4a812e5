"""The chunked gated delta rule on Hopper's matrix units, in two passes.

With S the state before a chunk and G the running sum of g within it, the chunk computes

    E    = V - exp(G) K S'       the errors of the old state
    out  = exp(G) Q S' + M_out E
    S   <- exp(G_last) S + (M_state E)' K

M_out and M_state hold the triangular inverse and depend on no state, so `gpu_solve` finds them for
all chunks in parallel. `gpu_scan` then walks each row with its state in registers.

Chunks never cross a multiple of `chunk_size` on the token axis, so each lies within one *tile*.
That is needed: a copy into tiled shared memory is silently wrong on a chip, though not interpreted,
unless it starts at a multiple of 8 rows. It also lets a tile's short chunks share one inverse.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from hybridserve.pallas_kernels import mosaic_gpu
from hybridserve.pallas_kernels.recurrent_prefill.gpu_scan import scan_rows
from hybridserve.pallas_kernels.recurrent_prefill.gpu_solve import solve_tiles
from hybridserve.pallas_kernels.recurrent_prefill.gpu_tiles import WGMMA_ROWS
from hybridserve.pallas_kernels.rows import NULL_SLOT, Chunks, Rows, StateSlots, split_into_chunks
from hybridserve.pallas_kernels.shapes import RecurrentShape

_TOKEN_ALIGNMENT = 16
"""Tiled copies see the token axis as groups of 8, and need more than one group."""


def unsupported(shape: RecurrentShape, device: jax.Device) -> str | None:
    if shape.dtype == "float32":
        return "the matrix units would round float32 to tf32"
    if shape.key_dim not in (64, 128) or shape.value_dim % WGMMA_ROWS:
        return f"needs key_dim to be 64 or 128, and value_dim a multiple of {WGMMA_ROWS}"
    return mosaic_gpu.needs_hopper(device)


def run(
    pool: Array,
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    rows: Rows,
    slots: StateSlots,
    *,
    interpret: bool,
    chunk_size: int = WGMMA_ROWS,
) -> tuple[Array, Array]:
    """`chunk_size` is a power of two from 64 up. Only 64 fits a chip's registers."""
    num_tokens, (value_dim, key_dim) = len(v), pool.shape[2:]
    chunks = _split_at_tiles(rows, slots.snapshot, chunk_size)
    # Real heads and buckets are multiples already, so only tiny models pay for padding.
    pool = _pad(pool, 1, 1, WGMMA_ROWS, WGMMA_ROWS)
    q, k, v = (_pad(x, _TOKEN_ALIGNMENT, 1, WGMMA_ROWS) for x in (q, k, v))
    gates = _pad(jnp.concatenate([g, beta], axis=1), chunk_size, 1).T.reshape(2, g.shape[1], -1)
    solved = solve_tiles(q, k, gates, chunks, chunk_size, interpret)
    pool, out = scan_rows(pool, q, k, v, solved, rows, slots, chunks, interpret)
    return pool[:, :, :value_dim, :key_dim], out[:num_tokens, :, :value_dim]


def _split_at_tiles(rows: Rows, snapshot: Array, size: int) -> Chunks:
    ends_tile = jnp.arange(len(snapshot)) % size == size - 1
    chunks = split_into_chunks(rows, jnp.where(ends_tile, 0, snapshot), size)
    last_token = chunks.starts + chunks.lengths - 1
    return chunks._replace(snapshot=jnp.where(chunks.lengths > 0, snapshot[last_token], NULL_SLOT))


def _pad(x: Array, *multiples: int) -> Array:
    return jnp.pad(x, [(0, -size % multiple) for size, multiple in zip(x.shape, multiples, strict=True)])
