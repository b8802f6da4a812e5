"""The pure functions that make a step, each written for one device of one rank.

Each returns the arguments that it updates, and then its results. `program_table.py` says how to compile it.
`slots` are the rows' request slots, which index the per-request state in `requests`.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from hybridserve.models import lora
from hybridserve.models.drafters.base import Drafts, Tips
from hybridserve.models.interface import ForwardBatch, ImageTokens
from hybridserve.models.model import Model
from hybridserve.models.pools import Pools
from hybridserve.pallas_kernels.common.dispatch import Kernels
from hybridserve.pallas_kernels.common.rows import (
    NULL_SLOT,
    BlockTable,
    Rows,
    StateSlots,
    Windows,
    locate_tokens,
)
from hybridserve.pallas_kernels.common.xla_support import overwrite
from hybridserve.runner import sampling
from hybridserve.runner.batch import SamplerKind
from hybridserve.runner.packing import NO_REQUEST, NO_TOKEN, SETTINGS_WIDTH, Bucket, unpack
from hybridserve.runner.state import Adapters, Hidden, RequestSlots

NOTHING = -1
"""Pads a row's tokens and its drafts."""

SCORED_AT_ONCE = 64
"""Prompt tokens whose logits exist at one time."""


def add_request(
    pages: list[Array],
    table: Array,
    requests: RequestSlots,
    seen: Array,
    packed: Array,
    counts: Int[Array, "vocab"],
    *,
    groups: tuple[int, ...],
) -> tuple[list[Array], Array, RequestSlots, Array]:
    """Fills a request slot, and copies the page inside which the request resumes.

    `groups` says to which paged group each of `pages` belongs. `counts` are -1 unless it has penalties.
    """
    (slot, shift), settings, rest = jnp.split(packed, [2, 2 + SETTINGS_WIDTH])
    copy, tables = jnp.split(rest.reshape(-1, 2 + table.shape[1]), [2], axis=1)
    # The barrier ends each read before the write, which could otherwise cost a copy of the pool.
    sources = jax.lax.optimization_barrier([pool[copy[g, 0]] for pool, g in zip(pages, groups, strict=True)])
    pages = [
        overwrite(pool, source[None], (copy[g, 1], *[0] * source.ndim))
        for pool, source, g in zip(pages, sources, groups, strict=True)
    ]
    for group, row in enumerate(tables):
        table = table.at[requests.table_rows(slot, group)].set(row, mode="drop")
    requests = requests.put(slot, computed=0, num_drafts=0, shift=shift, ended=False, settings=settings)
    return pages, table, requests, seen.at[slot].set(jnp.maximum(counts, 0), mode="drop")


def place_states(slot_pages: Array, packed: Int[Array, "placements 1+state_pages"]) -> tuple[Array]:
    """Gives some state slots new pages."""
    return (slot_pages.at[packed[:, 0]].set(packed[:, 1:], mode="drop"),)


def load_adapter(
    adapters: Adapters, slot: Int[Array, "1"], arrays: tuple[Array], *, layout: lora.LoraLayout
) -> tuple[Adapters]:
    return (adapters._replace(factors=layout.written(adapters.factors, slot[0], *arrays)),)


def assign_adapter(request_adapters: Array, packed: Int[Array, "2"]) -> tuple[Array]:
    """Gives a request slot its adapter slot."""
    return (request_adapters.at[packed[0]].set(packed[1], mode="drop"),)


def forward(
    model: Model,
    pools: Pools,
    table: Array,
    requests: RequestSlots,
    hidden: Hidden,
    adapters: Adapters | None,
    packed: Array,
    *,
    bucket: Bucket,
    kernels: Kernels,
) -> tuple[Pools, Array, RequestSlots, Hidden, Array]:
    """Runs the model on a step's rows. The last result is only for the host to wait on."""
    step = unpack(packed, bucket)
    group, grown, place, page = step.new_pages
    table = table.at[requests.table_rows(grown, group), place].set(page, mode="drop")

    (num_decodes, num_rows), slots = step.counts, step.request_slots
    decodes, computed = jnp.arange(bucket.rows) < num_decodes, requests.computed[slots]
    contexts = jnp.where(decodes, computed, step.contexts)
    # A request's last token is sampled, but never computed.
    room = sampling.unpack_settings(requests.settings[slots]).max_length[:, 0] - 1 - computed
    windows = jnp.where(requests.ended[slots], 0, jnp.minimum(1 + requests.num_drafts[slots], room))
    lengths = jnp.where(decodes, windows, step.lengths)
    read, write = step.read, step.write
    if model.has_cache("request_slot"):  # such a cache serves only a row that continues from it
        read, write = jnp.where((contexts == computed) & (contexts > 0), slots, NULL_SLOT), slots
    read, write = (jnp.where(lengths > 0, state, NULL_SLOT) for state in (read, write))

    rows = Rows(num_decodes, num_rows, step.starts, lengths, bucket.decode_only, bucket.verify_window)
    located = locate_tokens(rows, bucket.tokens)
    batch = ForwardBatch(
        tokens=jnp.where(
            decodes[located.row], requests.verify_window[slots[located.row], located.offset], step.tokens
        ),
        positions=contexts[located.row] + located.offset,
        rows=rows,
        table=BlockTable(table, slots, contexts),
        slots=StateSlots(read, write, step.snapshot),
        kernels=kernels,
        accepted=requests.accepted[slots],
    )
    if model.vision:
        shifts = jnp.where(decodes, requests.shift[slots], 0)[located.row]
        batch = dataclasses.replace(batch, rotary=batch.positions + shifts)
    if bucket.images:
        batch = _with_images(model, batch, step.images, hidden.vectors[: bucket.tokens])
    if adapters:
        lora.bind(model.target, adapters.factors, adapters.slots[slots[located.row]])
    vectors, pools = model(pools, batch, requests.table_rows(slots, model.draft_group))

    # So far only a verify window's first token is kept. `sample` adds the drafts that it accepts.
    requests = requests.put(
        jnp.where(lengths > 0, slots, NO_REQUEST),
        computed=contexts + jnp.where(decodes, 1, lengths),
        accepted=decodes.astype(jnp.int32),
        state_slot=write,
    )
    # Not `.at[:n].set`: on several GPUs, jax 0.11.2's compiler crashes if that covers the whole array.
    old = hidden._replace(sampled_requests=jnp.full_like(hidden.sampled_requests, NO_REQUEST))
    new = Hidden(vectors, step.sampled_requests, step.sampled_tokens)
    hidden = jax.tree.map(lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, 0, 0), old, new)
    return pools, table, requests, hidden, vectors[:1, 0]


def sample(
    model: Model,
    requests: RequestSlots,
    seen: Array,
    hidden: Hidden,
    masks: Int[Array, "W rows words"],
    *,
    rows: int,
    sampler_kind: SamplerKind,
    kernels: Kernels,
    processed_logprobs: bool,
) -> tuple[RequestSlots, Array, Int[Array, "2 rows W"], sampling.ScoreArrays | None]:
    """Samples each row's next token, and verifies its drafts.

    It draws along the verify window as if there were no drafts, and stops at the first draw that differs
    from its draft. Returns the tokens and the drafts as one array, and scores that are [W, rows, ...].
    """
    slots, window = _live_slots(requests, hidden, rows), 1 + model.drafts
    settings, offsets = sampling.unpack_settings(requests.settings[slots]), jnp.arange(window)
    drafts = jnp.where(
        offsets < requests.num_drafts[slots][:, None],
        jnp.roll(requests.verify_window[slots], -1, axis=1),
        NOTHING,
    )
    vectors = hidden.vectors[offsets[:, None] + hidden.sampled_tokens[:rows]]
    logits = model.target.logits(vectors.reshape(window * rows, -1), kernels).reshape(window, rows, -1)
    computed = requests.computed[slots]

    def draw(carry: Any, place: Any) -> tuple[Any, Any]:
        (seen, goes_on, ended), (offset, logits, draft, mask) = carry, place
        lengths, scores = (computed + offset)[:, None], None
        tokens = sampling.choose(logits, settings, seen[slots], lengths, sampler_kind, mask)
        if sampler_kind is not SamplerKind.ARGMAX:
            if processed_logprobs:
                adjusted = sampling.adjust(logits, settings, seen[slots], lengths, mask)
                logits = sampling.processed(adjusted, settings, sampler_kind)
            scores = sampling.score(logits, tokens, settings.logprob_tokens)
            seen = seen.at[jnp.where(goes_on, slots, NO_REQUEST), tokens].add(2, mode="drop")
        ended |= goes_on & jnp.any(
            (settings.stop_tokens == tokens[:, None]) | (lengths + 1 >= settings.max_length), axis=1
        )
        carry = seen, goes_on & ~ended & (tokens == draft), ended
        return carry, (jnp.where(goes_on, tokens, NOTHING), scores)

    start = seen, slots != NO_REQUEST, jnp.zeros(rows, bool)
    unroll = window == 1 or sampler_kind is SamplerKind.ARGMAX
    places = offsets, logits, drafts.T, masks
    (seen, _, ended), (tokens, scores) = jax.lax.scan(draw, start, places, unroll=unroll)
    further = jnp.sum(tokens[1:] != NOTHING, axis=0)
    requests = requests.put(
        slots,
        computed=computed + further,
        accepted=requests.accepted[slots] + further,
        verify_window=tokens[further, jnp.arange(rows), None],
        ended=ended,
    )
    return requests, seen, jnp.stack([tokens.T, drafts]), scores


def propose(
    model: Model,
    pools: Pools,
    requests: RequestSlots,
    table: Array,
    seen: Array,
    hidden: Hidden,
    *,
    rows: int,
    sampler_kind: SamplerKind,
    kernels: Kernels,
) -> tuple[Pools, RequestSlots, Int[Array, "rows drafts"]]:
    """Drafts tokens for the requests that were just sampled. The host reads them only for grammars."""
    slots = _live_slots(requests, hidden, rows)
    settings = sampling.unpack_settings(requests.settings[slots])
    computed, live = requests.computed[slots], slots != NO_REQUEST

    def choose(logits: Array, index: Array, drafts: Drafts) -> Array:
        earlier = jnp.where(jnp.arange(model.drafts) < index, drafts, NO_TOKEN)
        # Compared, since a scatter would need a copy of the counts.
        counts = seen[slots] + sum(2 * (draft[:, None] == jnp.arange(seen.shape[1])) for draft in earlier.T)
        return sampling.choose(logits, settings, counts, (computed + 1 + index)[:, None], sampler_kind)

    tips = Tips(
        tokens=requests.verify_window[slots, 0],
        table=BlockTable(table, requests.table_rows(jnp.where(live, slots, 0), model.draft_group), computed),
        slots=jnp.where(live, requests.state_slot[slots], NULL_SLOT),
        accepted=requests.accepted[slots],
        wanted=jnp.where(live, jnp.minimum(settings.max_length[:, 0] - 1 - computed, model.drafts), 0),
        most=model.drafts,
        kernels=kernels,
        choose=choose,
    )
    drafts, counts, pools = model.propose(pools, tips)
    window = jnp.concatenate([tips.tokens[:, None], drafts], axis=1)
    padded = jnp.where(jnp.arange(model.drafts) < counts[:, None], drafts, NOTHING)
    return pools, requests.put(slots, verify_window=window, num_drafts=counts), padded


def commit(model: Model, pools: Pools, packed: Int[Array, "3 commits"], *, kernels: Kernels) -> tuple[Pools]:
    """Applies the accepted tokens of earlier verify windows to recurrent states, with no forward pass."""
    read, write, tokens = packed
    count = jnp.sum(write != NULL_SLOT, dtype=jnp.int32)
    return (model.commit(pools, Windows(count, tokens, jnp.zeros_like(tokens), read, write), kernels),)


def score_prompt(
    model: Model, hidden: Hidden, pairs: Int[Array, "2 scored"], *, kernels: Kernels
) -> tuple[sampling.ScoreArrays]:
    """Logprobs of prompt tokens. `pairs` has indices on the step's token axis, and the token after each."""
    return (sampling.score(model.target.logits(hidden.vectors[pairs[0]], kernels), pairs[1]),)


def _with_images(model: Model, batch: ForwardBatch, marks: Int[Array, "4 T"], placed: Array) -> ForwardBatch:
    """Adds the images' rotary positions, and the vectors that `images.place` has left in `placed`."""
    assert model.vision and batch.rotary is not None
    (time, row, column), axes = (batch.rotary + marks[1:])[..., None], np.array(model.vision.text_axes)
    rotary = jnp.where(axes == 0, time, jnp.where(axes == 1, row, column))
    return dataclasses.replace(batch, rotary=rotary, images=ImageTokens(marks[0] > 0, placed))


def _live_slots(requests: RequestSlots, hidden: Hidden, rows: int) -> Int[Array, "rows"]:
    slots = hidden.sampled_requests[:rows]
    return jnp.where(requests.ended[slots], NO_REQUEST, slots)
