"""The chunked recurrences on a GPU's matrix units. `gpu_hardware` has what differs between generations.

With S the state before a chunk and G the running sum of g within it, the chunk computes

    E    = V - exp(G) K S'       the errors of the old state
    out  = exp(G) Q S' + M_out E
    S   <- exp(G_last) S + (M_state E)' K

M_out and M_state hold the triangular inverse and depend on no state, so `gpu_solve` finds them for
all chunks in parallel. `gpu_scan` then walks each row with its state in registers.

KDA's G differs by key channel, so the first pass also multiplies Q and K by their decays. Mamba-2's E is V
itself, and its mixers hold no inverse, so it needs only the second pass.

Chunks never cross a multiple of `chunk_size` on the token axis, so each lies within one *tile*.
That is needed: a copy into tiled shared memory is silently wrong on a chip, though not interpreted,
unless it starts at a multiple of 8 rows. It also lets a tile's short chunks share one inverse.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from hybridserve.pallas_kernels.common.gpu_states import unsupported_page
from hybridserve.pallas_kernels.common.gpus import Gpu
from hybridserve.pallas_kernels.common.rows import NULL_SLOT, Chunks, Rows, StateSlots, split_into_chunks
from hybridserve.pallas_kernels.common.shapes import RecurrentShape
from hybridserve.pallas_kernels.common.states import StatePool
from hybridserve.pallas_kernels.recurrent_prefill.gpu_chunk import Operands
from hybridserve.pallas_kernels.recurrent_prefill.gpu_hardware import hardware_of
from hybridserve.pallas_kernels.recurrent_prefill.gpu_scan import scan_rows
from hybridserve.pallas_kernels.recurrent_prefill.gpu_solve import Places, solve_tiles
from hybridserve.pallas_kernels.recurrent_prefill.gpu_tiles import WGMMA_ROWS

_TOKEN_ALIGNMENT = 16
"""TMA sees the token axis as groups of 8, and needs more than one group."""


def unsupported(shape: RecurrentShape, gpu: Gpu) -> str | None:
    if shape.dtype == "float32":
        return "the matrix units would round float32 to tf32"
    key_dims = (64, 128, 256) if shape.rule == "mamba2" else (64, 128)
    if shape.key_dim not in key_dims or shape.value_dim % WGMMA_ROWS:
        return f"needs key_dim to be one of {key_dims}, and value_dim a multiple of {WGMMA_ROWS}"
    piece = WGMMA_ROWS * shape.key_dim
    return unsupported_page(shape.page, piece, shape.state_dtype)


def run(
    pool: StatePool,
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array | None,
    rows: Rows,
    slots: StateSlots,
    *,
    interpret: bool,
    gpu: Gpu,
    chunk_size: int = WGMMA_ROWS,
) -> tuple[StatePool, Array]:
    """`chunk_size` is a power of two from 64 up. Only 64 fits a chip's registers."""
    num_tokens, (value_heads, value_dim, key_dim) = len(v), pool.shape
    chunks = _split_at_tiles(rows, slots.snapshot, chunk_size)
    # Real heads and buckets are multiples already, so only tiny models pay for padding.
    alignment = _TOKEN_ALIGNMENT if gpu.wgmma else chunk_size  # only TMA stops at an array's end
    padded = (_pad(x, alignment, 1, WGMMA_ROWS) for x in (q, k, v))
    operands = Operands(*(x.reshape(len(x), -1) for x in padded))
    per_head = jnp.concatenate([x for x in (beta, g) if x is not None and x.ndim == 2], axis=1)
    gates = _pad(per_head, chunk_size, 1).T.reshape(-1, g.shape[1], num_tokens + -num_tokens % chunk_size)
    places = _locate_chunks(chunks, gates.shape[2], chunk_size)
    if beta is None:
        operands = operands._replace(log_decay=_sum_within_chunks(gates[0], places))
    else:
        channel_g = _pad(g, chunk_size, 1, WGMMA_ROWS) if g.ndim == 3 else None
        padded_key_dim = key_dim + -key_dim % WGMMA_ROWS
        operands = solve_tiles(
            operands, gates, channel_g, places, padded_key_dim, hardware_of(gpu), interpret
        )
    pool, out = scan_rows(pool, operands, rows, slots, chunks, chunk_size, gpu, interpret)
    return pool, out.reshape(len(out), value_heads, -1)[:num_tokens, :, :value_dim]


def _split_at_tiles(rows: Rows, snapshot: Array, size: int) -> Chunks:
    ends_tile = jnp.arange(len(snapshot)) % size == size - 1
    chunks = split_into_chunks(rows, jnp.where(ends_tile, 0, snapshot), size)
    last_token = chunks.starts + chunks.lengths - 1
    return chunks._replace(snapshot=jnp.where(chunks.lengths > 0, snapshot[last_token], NULL_SLOT))


def _locate_chunks(chunks: Chunks, num_tokens: int, size: int) -> Places:
    first, end = chunks.starts[0], jnp.max(chunks.starts + chunks.lengths)
    token = jnp.arange(num_tokens, dtype=jnp.int32)
    lengths = jnp.zeros_like(token).at[chunks.starts].add(chunks.lengths)
    starts = lax.cummax(jnp.where((lengths > 0) | (token < first) | (token >= end), token, 0))
    bounds = jnp.stack([starts % size, starts % size + jnp.maximum(lengths[starts], 1)])
    return Places(size, jnp.stack([first, end]), bounds)


def _sum_within_chunks(g: Float[Array, "heads T"], places: Places) -> Float[Array, "heads T"]:
    """G. Terms are selected, where a difference of running sums would let in a neighbour's NaN."""
    token = jnp.arange(places.size)
    counts = (token >= places.bounds[0].reshape(-1, places.size, 1)) & (token <= token[:, None])
    return jnp.where(counts, g.reshape(len(g), -1, 1, places.size), 0).sum(axis=-1).reshape(g.shape)


def _pad(x: Array, *multiples: int) -> Array:
    return jnp.pad(x, [(0, -size % multiple) for size, multiple in zip(x.shape, multiples, strict=True)])
