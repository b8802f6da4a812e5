"""Holds each row's state in registers through both windows, and writes it once, between them.

A token costs a few multiply-adds for each number of the state, which is less than moving it. Waiting
for the token's inputs would cost more, so they are fetched while the one before it is computed.
"""

import functools

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from hybridserve.pallas_kernels.common.gates import Gates
from hybridserve.pallas_kernels.common.op import Ref
from hybridserve.pallas_kernels.common.rows import Windows
from hybridserve.pallas_kernels.common.states import StatePool
from hybridserve.pallas_kernels.recurrent_decode.gpu_state import (
    TILES,
    Head,
    Part,
    Tokens,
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
    gates: Gates,
    windows: Windows,
    *,
    interpret: bool,
    **tiles: int,
) -> tuple[StatePool, Array]:
    num_rows, span = q.shape[:2]
    return stream_states(
        _verify,
        pool,
        Tokens(q, k, v, gates),
        (windows.accepted, windows.lengths),
        read=windows.read,
        write=windows.write,
        count=windows.num_rows,
        out_tokens=(num_rows, span // 2),
        name="recurrent_verify",
        interpret=interpret,
        **tiles,
    )


def _verify(part: Part, row: Array, is_live: Array | bool, table: tuple[Ref, ...], out_ref: Ref) -> None:
    accepted, length = (ref[row] for ref in table)
    window, stored = out_ref.shape[1], part.read()  # first, so that the small loads hide behind it

    def fetch_kept(token: Array | int) -> Update:
        """After the last accepted token comes the new window's first."""
        return part.fetch_update(row, jnp.where(token < accepted, token, window))

    def fold(head: Head, token: Array, carry: tuple[Array, Update]) -> tuple[Array, Update]:
        following = fetch_kept(token + 1)
        return part.advance(*carry, head), following

    def try_out(head: Head, token: Array, carry: tuple[Array, Update, Array]) -> tuple[Array, Update, Array]:
        state, update, query = carry
        ahead = window + jnp.minimum(token + 1, length - 1)
        following = part.fetch_update(row, ahead), part.fetch_query(row, ahead)
        state = part.advance(state, update, head)
        part.store(out_ref.at[row, token], part.answer(state, query, update, head))
        return state, *following

    @pl.when(part.is_needed(is_live & (length > 0)))
    def _() -> None:
        head, update, query = part.fetch_head(), fetch_kept(0), part.fetch_query(row, window)
        state, update = lax.fori_loop(
            0, accepted, functools.partial(fold, head), (stored.astype(jnp.float32), update)
        )
        part.write(state)
        lax.fori_loop(0, length, functools.partial(try_out, head), (state, update, query))
