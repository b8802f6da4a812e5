"""How a step's flat token axis is divided among requests, and where their cached data lives.

Axes: T tokens, R rows. Both are padded to a bucket, so every array here has dead entries at its
end. Kernels loop over the live counts, never over the padded sizes.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

NULL_SLOT = -1
"""Reading this state slot gives zeros, and writing it does nothing."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    """A ragged batch: decode rows first, then prefill rows, packed in order.

    Decode row `i` has the `window` tokens from `i * window` to itself, and uses the first `length` of
    them. That is 0 if its request has ended, and then it touches no pool. A prefill row has any length
    from 1 up. Rows from `num_rows` on have length 0 and start at T. R is at most T.
    """

    num_decodes: Int[Array, ""]
    num_rows: Int[Array, ""]
    starts: Int[Array, "R"]
    lengths: Int[Array, "R"]
    decode_only: bool = dataclasses.field(metadata={"static": True})
    """A promise that `num_rows == num_decodes`, so the program needs no prefill code."""
    window: int = dataclasses.field(default=1, metadata={"static": True})
    """A request's last token and its drafts. It is 1 with no speculation."""

    def max_decodes(self, num_tokens: int) -> int:
        return min(len(self.starts), num_tokens // self.window)


class StateSlots(NamedTuple):
    """Which recurrent state each row starts from, and which slots receive its new states.

    Rows may share a read slot, and a row may write the slot that it reads. No slot is written twice
    in a step, and none is written by one row and read by another. Rows of length 0 have null slots.
    """

    read: Int[Array, "R"]
    write: Int[Array, "R"]
    snapshot: Int[Array, "T"]
    """The slot that receives the state just after each token. Null for all but a few prefill tokens."""


class Windows(NamedTuple):
    """The decode rows of a speculating step, as a recurrence sees them.

    A state cannot step back, so a window's tokens stay out of it until the next step knows how many
    were accepted. Inputs are [R, 2W, ...]: a row's previous window, and then its new one. The row reads
    its state, folds in the first `accepted` tokens of the previous window, and writes that. From there
    it computes outputs for the first `length` tokens of the new window. With `length` 0 it only folds.

    Slots are as in `StateSlots`, and null from `num_rows` on. Inputs at every other token may be NaN, and
    outputs there are arbitrary.
    """

    num_rows: Int[Array, ""]
    accepted: Int[Array, "R"]
    lengths: Int[Array, "R"]
    read: Int[Array, "R"]
    write: Int[Array, "R"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BlockTable:
    """Where each row's keys and values lie.

    Position `p` of row `r` is entry `p % page_size` of page `pages[owners[r], p // page_size]`.
    Entries of `pages` past a row's last token are arbitrary and must not be followed.
    """

    pages: Int[Array, "requests max_pages"]
    owners: Int[Array, "R"]
    contexts: Int[Array, "R"]
    """How many tokens precede each row's first, which is also that token's position."""
    first: int = dataclasses.field(default=0, metadata={"static": True})
    """The first position that is attended to: 0 or 1. An entry before it holds numbers, but wrong ones."""


class Tokens(NamedTuple):
    """For each token of a batch: its row, and its place in that row."""

    row: Int[Array, "T"]
    offset: Int[Array, "T"]
    live: Bool[Array, "T"]


class Chunks(NamedTuple):
    """The prefill rows cut into runs of tokens, in order. Entries from `count` on are dead."""

    count: Int[Array, ""]  # type: ignore[assignment]  # hides tuple.count
    row_bounds: Int[Array, "R+1"]
    """Row `r` owns chunks `row_bounds[r]` up to `row_bounds[r + 1]`. Decode rows own none."""
    rows: Int[Array, "T"]
    starts: Int[Array, "T"]
    lengths: Int[Array, "T"]
    snapshot: Int[Array, "T"]
    """The slot that receives the state at each chunk's end."""


def locate_tokens(rows: Rows, num_tokens: int) -> Tokens:
    token = jnp.arange(num_tokens, dtype=jnp.int32)
    row = jnp.maximum(jnp.sum(rows.starts[None, :] <= token[:, None], axis=1, dtype=jnp.int32) - 1, 0)
    offset = token - rows.starts[row]
    return Tokens(row, offset, (offset >= 0) & (offset < rows.lengths[row]))


def split_into_chunks(rows: Rows, snapshot: Int[Array, "T"], size: int) -> Chunks:
    """Cuts each prefill row at its snapshots, and each piece into chunks of at most `size` tokens.

    The result depends on no layer, so XLA computes it once per step.
    """
    num_tokens = len(snapshot)
    token = jnp.arange(num_tokens, dtype=jnp.int32)
    tokens = locate_tokens(rows, num_tokens)
    in_prefill = tokens.live & (tokens.row >= rows.num_decodes)
    opens_piece = (tokens.offset == 0) | (jnp.roll(snapshot, 1) != NULL_SLOT)
    piece_start = jax.lax.cummax(jnp.where(opens_piece, token, 0))
    opens_chunk = in_prefill & ((token - piece_start) % size == 0)
    opened = jnp.cumsum(opens_chunk, dtype=jnp.int32)
    chunk = jnp.where(in_prefill, opened - 1, num_tokens)
    empty = jnp.zeros(num_tokens, jnp.int32)
    starts = empty.at[jnp.where(opens_chunk, chunk, num_tokens)].set(token, mode="drop")
    lengths = empty.at[chunk].add(1, mode="drop")
    opened_before = jnp.concatenate([empty[:1], opened])
    return Chunks(
        count=opened[-1],
        row_bounds=jnp.append(opened_before[rows.starts], opened[-1]),
        rows=tokens.row[starts],
        starts=starts,
        lengths=lengths,
        snapshot=jnp.where(lengths > 0, snapshot[starts + lengths - 1], NULL_SLOT),
    )
