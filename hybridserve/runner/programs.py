"""The pure functions that make a step. Each takes its state as donated arguments and returns it first.

Each is written for one device of one rank.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from hybridserve.models.drafters.base import Drafts, Tips
from hybridserve.models.interface import Batch, ImageTokens, Pools
from hybridserve.models.model import Model
from hybridserve.pallas_kernels.common.dispatch import Kernels
from hybridserve.pallas_kernels.common.rows import (
    NULL_SLOT,
    PageTable,
    Rows,
    StateSlots,
    Windows,
    locate_tokens,
)
from hybridserve.runner import sampling, settings
from hybridserve.runner.packing import NO_SEAT, Bucket, unpack
from hybridserve.runner.request_state import Seats
from hybridserve.runner.sampling import Effort

NOTHING = -1
"""Pads a row's tokens and its drafts."""

SCORED_AT_ONCE = 64
"""Prompt tokens whose logits exist at one time."""


class Hidden(NamedTuple):
    """A forward pass's result. Its size is the same for every bucket, so one sampler serves them all."""

    vectors: Float[Array, "max_tokens hidden"]
    sampled_seats: Int[Array, "seats"]
    sampled_tokens: Int[Array, "seats"]


def forward(
    model: Model,
    pools: Pools,
    table: Array,
    seats: Seats,
    hidden: Hidden,
    packed: Array,
    *,
    bucket: Bucket,
    kernels: Kernels,
) -> tuple[Pools, Array, Seats, Hidden, Array]:
    """Its last result is only something to wait on: no later program consumes it."""
    step = unpack(packed, bucket)
    group, owner, place, page = step.new_pages
    table = table.at[seats.table_rows(owner, group), place].set(page, mode="drop")

    (num_decodes, num_rows), seat = step.counts, step.seats
    decodes, computed = jnp.arange(bucket.rows) < num_decodes, seats.computed[seat]
    contexts = jnp.where(decodes, computed, step.contexts)
    # A request's last token is sampled, but never computed.
    room = settings.decode(seats.settings[seat]).max_length[:, 0] - 1 - computed
    windows = jnp.where(seats.ended[seat], 0, jnp.minimum(1 + seats.num_drafts[seat], room))
    lengths = jnp.where(decodes, windows, step.lengths)
    read, write = step.read, step.write
    if model.has_cache("seat"):  # what a seat holds is of use only to a row that goes on from it
        read, write = jnp.where((contexts == computed) & (contexts > 0), seat, NULL_SLOT), seat
    read, write = (jnp.where(lengths > 0, slots, NULL_SLOT) for slots in (read, write))

    rows = Rows(num_decodes, num_rows, step.starts, lengths, bucket.decode_only, bucket.window)
    located = locate_tokens(rows, bucket.tokens)
    batch = Batch(
        tokens=jnp.where(decodes[located.row], seats.window[seat[located.row], located.offset], step.tokens),
        positions=contexts[located.row] + located.offset,
        rows=rows,
        table=PageTable(table, seat, contexts),
        slots=StateSlots(read, write, step.snapshot),
        kernels=kernels,
        accepted=seats.accepted[seat],
    )
    if model.vision:
        shifts = jnp.where(decodes, seats.shift[seat], 0)[located.row]
        batch = dataclasses.replace(batch, rotary=batch.positions + shifts)
    if bucket.images:
        batch = _with_images(model, batch, step.images, hidden.vectors[: bucket.tokens])
    vectors, pools = model(pools, batch, seats.table_rows(seat, model.draft_group))

    # So far only a window's first token stands. `sample` adds the drafts that it accepts.
    seats = seats.put(
        jnp.where(lengths > 0, seat, NO_SEAT),
        computed=contexts + jnp.where(decodes, 1, lengths),
        accepted=decodes.astype(jnp.int32),
        slot=write,
    )
    hidden = Hidden(
        hidden.vectors.at[: bucket.tokens].set(vectors),
        jnp.full_like(hidden.sampled_seats, NO_SEAT).at[: bucket.rows].set(step.sampled_seats),
        hidden.sampled_tokens.at[: bucket.rows].set(step.sampled_tokens),
    )
    return pools, table, seats, hidden, vectors[:1, 0]


def sample(
    model: Model,
    seats: Seats,
    seen: Array,
    hidden: Hidden,
    masks: Int[Array, "W rows words"],
    *,
    rows: int,
    effort: Effort,
) -> tuple[Seats, Array, Int[Array, "2 rows W"], sampling.ScoreArrays | None]:
    """Draws along each window as if there were no drafts, for as long as the drafts foretold the draws.

    Returns the tokens and the drafts as one array, and scores that are [W, rows, ...].
    """
    seat, window = _live_seats(seats, hidden, rows), 1 + model.drafts
    own, offsets = settings.decode(seats.settings[seat]), jnp.arange(window)
    drafts = jnp.where(
        offsets < seats.num_drafts[seat][:, None], jnp.roll(seats.window[seat], -1, axis=1), NOTHING
    )
    vectors = hidden.vectors[offsets[:, None] + hidden.sampled_tokens[:rows]]
    logits = model.target.logits(vectors.reshape(window * rows, -1)).reshape(window, rows, -1)
    computed = seats.computed[seat]

    def draw(carry: Any, place: Any) -> tuple[Any, Any]:
        (seen, goes_on, ended), (offset, logits, draft, mask) = carry, place
        lengths, scores = (computed + offset)[:, None], None
        tokens = sampling.choose(logits, own, seen[seat], lengths, effort, mask)
        if effort is not Effort.ARGMAX:
            scores = sampling.score(logits, tokens)
            seen = seen.at[jnp.where(goes_on, seat, NO_SEAT), tokens].add(2, mode="drop")
        ended |= goes_on & jnp.any(
            (own.stop_tokens == tokens[:, None]) | (lengths + 1 >= own.max_length), axis=1
        )
        return (seen, goes_on & ~ended & (tokens == draft), ended), (
            jnp.where(goes_on, tokens, NOTHING),
            scores,
        )

    start = seen, seat != NO_SEAT, jnp.zeros(rows, bool)
    unroll = window == 1 or effort is Effort.ARGMAX
    places = offsets, logits, drafts.T, masks
    (seen, _, ended), (tokens, scores) = jax.lax.scan(draw, start, places, unroll=unroll)
    further = jnp.sum(tokens[1:] != NOTHING, axis=0)
    seats = seats.put(
        seat,
        computed=computed + further,
        accepted=seats.accepted[seat] + further,
        window=tokens[further, jnp.arange(rows), None],
        ended=ended,
    )
    return seats, seen, jnp.stack([tokens.T, drafts]), scores


def propose(
    model: Model,
    pools: Pools,
    seats: Seats,
    table: Array,
    seen: Array,
    hidden: Hidden,
    *,
    rows: int,
    effort: Effort,
    kernels: Kernels,
) -> tuple[Pools, Seats, Int[Array, "rows drafts"]]:
    """Drafts for the requests that `sample` has just served. The host reads them only to make masks."""
    seat = _live_seats(seats, hidden, rows)
    own, computed, live = settings.decode(seats.settings[seat]), seats.computed[seat], seat != NO_SEAT

    def choose(logits: Array, index: Array, drafts: Drafts) -> Array:
        earlier = jnp.where(jnp.arange(model.drafts) < index, drafts, settings.NO_TOKEN)
        counts = seen[seat].at[jnp.arange(rows)[:, None], earlier].add(2, mode="drop")
        return sampling.choose(logits, own, counts, (computed + 1 + index)[:, None], effort)

    tips = Tips(
        tokens=seats.window[seat, 0],
        table=PageTable(table, seats.table_rows(jnp.where(live, seat, 0), model.draft_group), computed),
        slots=jnp.where(live, seats.slot[seat], NULL_SLOT),
        accepted=seats.accepted[seat],
        wanted=jnp.where(live, jnp.minimum(own.max_length[:, 0] - 1 - computed, model.drafts), 0),
        most=model.drafts,
        kernels=kernels,
        choose=choose,
    )
    drafts, counts, pools = model.propose(pools, tips)
    window = jnp.concatenate([tips.tokens[:, None], drafts], axis=1)
    padded = jnp.where(jnp.arange(model.drafts) < counts[:, None], drafts, NOTHING)
    return pools, seats.put(seat, window=window, num_drafts=counts), padded


def commit(model: Model, pools: Pools, packed: Int[Array, "3 commits"], *, kernels: Kernels) -> tuple[Pools]:
    """Windows that only fold."""
    read, write, tokens = packed
    count = jnp.sum(write != NULL_SLOT, dtype=jnp.int32)
    return (model.commit(pools, Windows(count, tokens, jnp.zeros_like(tokens), read, write), kernels),)


def score_prompt(model: Model, hidden: Hidden, pairs: Int[Array, "2 scored"]) -> tuple[sampling.ScoreArrays]:
    """`pairs` holds indices on the step's token axis, and the token that follows each."""
    return (sampling.score(model.target.logits(hidden.vectors[pairs[0]]), pairs[1]),)


def _with_images(model: Model, batch: Batch, marks: Int[Array, "4 T"], placed: Array) -> Batch:
    """`images.place` has left the tower's vectors where this step's results will go."""
    assert model.vision and batch.rotary is not None
    (time, row, column), axes = (batch.rotary + marks[1:])[..., None], np.array(model.vision.text_axes)
    rotary = jnp.where(axes == 0, time, jnp.where(axes == 1, row, column))
    return dataclasses.replace(batch, rotary=rotary, images=ImageTokens(marks[0] > 0, placed))


def _live_seats(seats: Seats, hidden: Hidden, rows: int) -> Int[Array, "rows"]:
    seat = hidden.sampled_seats[:rows]
    return jnp.where(seats.ended[seat], NO_SEAT, seat)
