"""The pure functions that run on the device. Each takes its state as donated arguments and returns it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from hybridserve.models.decoder import Decoder
from hybridserve.models.interface import Batch, Pools
from hybridserve.pallas_kernels.dispatch import Kernels
from hybridserve.pallas_kernels.rows import NULL_SLOT, PageTable, Rows, StateSlots, locate_tokens
from hybridserve.runner import sampling, settings
from hybridserve.runner.packing import NO_SEAT, Bucket, unpack
from hybridserve.runner.plan import Seating

ENDED = -1
"""Stands for the token of a row whose request had already ended."""

SCORED_AT_ONCE = 64
"""Prompt tokens whose logits exist at one time."""


class Seats(NamedTuple):
    """What the device knows of each request, so that the host can plan a step before the last has ended."""

    computed: Int[Array, "seats"]
    last_token: Int[Array, "seats"]
    ended: Bool[Array, "seats"]
    settings: Int[Array, "seats width"]


class Hidden(NamedTuple):
    """A forward pass's result. Its size is the same for every bucket, so one sampler serves them all."""

    vectors: Float[Array, "max_tokens hidden"]
    sampled_seats: Int[Array, "seats"]
    sampled_tokens: Int[Array, "seats"]


def pack_seating(seating: Seating, max_pages: int) -> np.ndarray:
    pages = np.zeros(max_pages, np.int32)
    pages[: len(seating.pages)] = seating.pages
    header = seating.seat, *(seating.copy or (0, 0))
    return np.concatenate([header, settings.encode(seating.sampling), pages], dtype=np.int32)


def take_seat(
    pages: list[Array], table: Array, seats: Seats, packed: Array
) -> tuple[list[Array], Array, Seats]:
    (seat, source, target), row, own_pages = jnp.split(packed, [3, 3 + settings.WIDTH])
    # The barrier ends each read before the write, which could otherwise cost a copy of the pool.
    copies = jax.lax.optimization_barrier([pool[source] for pool in pages])
    pages = [
        jax.lax.dynamic_update_index_in_dim(p, copy, target, 0) for p, copy in zip(pages, copies, strict=True)
    ]
    seats = seats._replace(ended=seats.ended.at[seat].set(False), settings=seats.settings.at[seat].set(row))
    return pages, table.at[seat].set(own_pages), seats


def count_seen(seating: Seating, vocab_size: int) -> np.ndarray:
    """A seat's row of `seen`, as `sampling.adjust` reads it."""
    split = seating.sampling.prompt_length
    seen = 2 * np.bincount(np.array(seating.tokens[split:], np.int32), minlength=vocab_size).astype(np.int32)
    seen[seating.tokens[:split]] += 1
    return seen


def set_seen(seen: Array, seat: Array, row: Array) -> Array:
    return seen.at[seat].set(row)


def forward(
    model: Decoder,
    pools: Pools,
    table: Array,
    seats: Seats,
    hidden: Hidden,
    packed: Array,
    *,
    bucket: Bucket,
    kernels: Kernels,
    page_size: int,
) -> tuple[Pools, Array, Seats, Hidden, Array]:
    """Its last result is only something to wait on: no later program consumes it."""
    step = unpack(packed, bucket)
    num_decodes, num_rows = step.counts
    decodes = jnp.arange(bucket.rows) < num_decodes
    ended = decodes & seats.ended[step.seats]
    lengths = jnp.where(ended, 0, step.lengths)
    contexts = jnp.where(decodes, seats.computed[step.seats], step.contexts)
    live_seats = jnp.where(lengths > 0, step.seats, NO_SEAT)
    table = table.at[jnp.where(decodes, live_seats, NO_SEAT), contexts // page_size].set(
        step.pages, mode="drop"
    )

    rows = Rows(num_decodes, num_rows, step.starts, lengths, bucket.decode_only)
    located = locate_tokens(rows, bucket.tokens)
    first_tokens = jnp.where(decodes, seats.last_token[step.seats], step.tokens[: bucket.rows])
    read, write = (jnp.where(ended, NULL_SLOT, slots) for slots in (step.read, step.write))
    batch = Batch(
        tokens=step.tokens.at[: bucket.rows].set(first_tokens),
        positions=contexts[located.row] + located.offset,
        rows=rows,
        table=PageTable(table, step.seats, contexts),
        slots=StateSlots(read, write, step.snapshot),
        kernels=kernels,
    )
    vectors, pools = model(pools, batch)

    seats = seats._replace(computed=seats.computed.at[live_seats].set(contexts + lengths, mode="drop"))
    hidden = Hidden(
        hidden.vectors.at[: bucket.tokens].set(vectors),
        jnp.full_like(hidden.sampled_seats, NO_SEAT).at[: bucket.rows].set(step.sampled_seats),
        hidden.sampled_tokens.at[: bucket.rows].set(step.sampled_tokens),
    )
    return pools, table, seats, hidden, vectors[:1, 0]


def sample(
    model: Decoder, seats: Seats, seen: Array, hidden: Hidden, *, rows: int, effort: sampling.Effort
) -> tuple[Seats, Array, Array, sampling.ScoreArrays | None]:
    seat = hidden.sampled_seats[:rows]
    seat = jnp.where(seats.ended[seat], NO_SEAT, seat)
    own = settings.decode(seats.settings[seat])
    lengths = seats.computed[seat][:, None]
    logits = model.logits(hidden.vectors[hidden.sampled_tokens[:rows]])

    scores = None
    if effort is sampling.Effort.ARGMAX:
        tokens = jnp.argmax(logits, axis=1)
    else:
        tokens = sampling.draw(sampling.adjust(logits, own, seen[seat], lengths), own, lengths, effort)
        scores = sampling.score(logits, tokens)
        seen = seen.at[seat, tokens].add(2, mode="drop")

    ends = jnp.any((own.stop_tokens == tokens[:, None]) | (lengths + 1 >= own.max_length), axis=1)
    seats = seats._replace(
        last_token=seats.last_token.at[seat].set(tokens, mode="drop"),
        ended=seats.ended.at[seat].set(ends, mode="drop"),
    )
    return seats, seen, jnp.where(seat == NO_SEAT, ENDED, tokens), scores


def score_prompt(model: Decoder, hidden: Hidden, pairs: Int[Array, "2 scored"]) -> sampling.ScoreArrays:
    """`pairs` holds indices on the step's token axis, and the token that follows each."""
    return sampling.score(model.logits(hidden.vectors[pairs[0]]), pairs[1])
