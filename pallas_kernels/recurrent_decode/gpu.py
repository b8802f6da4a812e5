"""Streams each decode row's state through registers: one read and one write, four numbers at a time.

In a small batch a launch costs more than the state does. A block then takes a whole head, and applies the
output's norm too. In a large one, small blocks hide each other's latency, and the norm is left to XLA.
"""

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array

from hybridserve.pallas_kernels.common.gates import GatedNorm, Gates
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.common.rows import Rows, StateSlots
from hybridserve.pallas_kernels.common.states import StatePool
from hybridserve.pallas_kernels.recurrent_decode import gpu_state
from hybridserve.pallas_kernels.recurrent_decode.gpu_state import Part, Tokens, stream_states, unsupported

__all__ = ["TILES", "run", "unsupported"]

TILES = gpu_state.TILES | {"whole_head_rows": (4, 0, 1024)}
"""The largest bucket whose blocks take whole heads. Four rows of 32 heads give each core a block."""
_MAX_HEAD_FLOATS = 128 * 128
"""A larger head would not fit in a block's registers."""


def run(
    pool: StatePool,
    q: Array,
    k: Array,
    v: Array,
    gates: Gates,
    norm: GatedNorm | None,
    rows: Rows,
    slots: StateSlots,
    *,
    interpret: bool,
    block_floats: int = TILES["block_floats"][0],
    whole_head_rows: int = TILES["whole_head_rows"][0],
) -> tuple[StatePool, Array]:
    num_rows, head_floats = len(rows.starts), pool.shape[1] * pool.shape[2]
    fused = norm is not None and num_rows <= whole_head_rows and head_floats <= _MAX_HEAD_FLOATS
    pool, out = stream_states(
        _decode,
        pool,
        Tokens(q, k, v, gates),
        (rows.lengths, norm if fused else None),
        read=slots.read,
        write=slots.write,
        count=rows.num_decodes,
        out_tokens=(num_rows,),
        name="recurrent_decode",
        interpret=interpret,
        block_floats=None if fused else block_floats,
    )
    return pool, norm(out) if norm and not fused else out


def _decode(
    part: Part, row: Array, is_live: Array | bool, table: tuple[Ref, GatedNorm | None], out_ref: Ref
) -> None:
    lengths, norm = table
    length, stored = lengths[row], part.read()  # first, so that the small loads' latency hides behind its own

    @pl.when(part.is_needed(is_live & (length > 0)))
    def _() -> None:
        head, query, update = part.fetch_head(), part.fetch_query(row), part.fetch_update(row)
        normed = part.fetch_norm(norm, row) if norm else lambda out: out
        state = part.advance(stored.astype(jnp.float32), update, head)
        part.write(state)
        part.store(out_ref.at[row], normed(part.answer(state, query, update, head)))
