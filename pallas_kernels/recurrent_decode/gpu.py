"""Streams each decode row's state through registers: one read and one write, four numbers at a time."""

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array

from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.common.rows import Rows, StateSlots
from hybridserve.pallas_kernels.common.states import StatePool
from hybridserve.pallas_kernels.recurrent_decode.gpu_state import (
    TILES,
    Part,
    Update,
    stream_states,
    unsupported,
)

__all__ = ["TILES", "run", "unsupported"]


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
    **tiles: int,
) -> tuple[StatePool, Array]:
    return stream_states(
        _decode,
        pool,
        q,
        Update(k, v, g, beta),
        rows.lengths,
        read=slots.read,
        write=slots.write,
        count=rows.num_decodes,
        out_tokens=(len(rows.starts),),
        name="recurrent_decode",
        interpret=interpret,
        **tiles,
    )


def _decode(part: Part, row: Array, lengths: Ref, q_ref: Ref, refs: Update, out_ref: Ref) -> None:
    @pl.when(lengths[row] > 0)
    def _() -> None:
        state = part.read()  # first, so that the small loads' latency hides behind its own
        query, update = part.fetch_query(q_ref, row), part.fetch_update(refs, row)
        state = part.advance(state.astype(jnp.float32), update)
        part.write(state)
        part.answer(out_ref.at[row], state, query)
