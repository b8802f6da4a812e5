"""Faults that other engines shipped, put into this one from outside. None needs a program compiled anew."""

import jax.numpy as jnp
import numpy as np

from hybridserve.cache.allocation import Resume
from hybridserve.cache.pages import PagedGroup
from hybridserve.runner.executor import Executor
from hybridserve.runner.transfers import DeviceMover
from hybridserve.tiers.keys import Prefix


def groups_not_aligned(monkeypatch):
    """The state resumes after N pages, attention has N-1 of them, and nothing checks."""
    cached = PagedGroup.cached

    def a_page_short(group, path, position):
        whole_pages = position and position % group.page_size == 0
        return cached(group, path, position - group.page_size if whole_pages else position)

    monkeypatch.setattr(PagedGroup, "cached", a_page_short)
    monkeypatch.setattr(Resume, "__post_init__", lambda _: None)


def snapshot_one_token_off(monkeypatch):
    def early(executor, plan):
        for index, row in enumerate(plan.prefills):
            snapshots = tuple((max(position - 1, row.start + 1), slot) for position, slot in row.snapshots)
            plan.prefills[index] = row._replace(snapshots=snapshots)

    _before_each_step(monkeypatch, early)


def rejected_token_folded(monkeypatch):
    def one_too_many(executor, plan):
        accepted = np.array(executor.runner.state.request_slots.accepted)
        for row in plan.decodes:
            accepted[row.request_slot] += 0 < accepted[row.request_slot] < executor.sizes.buckets.window
        _set_accepted(executor, accepted)

    _before_each_step(monkeypatch, one_too_many)


def accepted_counts_by_row(monkeypatch):
    """A row gets the count of whichever request had that row a step before. Alone, that is its own."""
    earlier_request_slots = []

    def by_row(executor, plan):
        by_request_slot = np.asarray(executor.runner.state.request_slots.accepted)
        accepted = by_request_slot.copy()
        for row, earlier in zip(plan.decodes, earlier_request_slots, strict=False):
            accepted[row.request_slot] = by_request_slot[earlier]
        _set_accepted(executor, accepted)
        earlier_request_slots[:] = [row.request_slot for row in (*plan.decodes, *plan.prefills)]

    _before_each_step(monkeypatch, by_row)


def state_not_restored(monkeypatch):
    write = DeviceMover.write
    monkeypatch.setattr(
        DeviceMover, "write", lambda mover, rank, pages, _, parts: write(mover, rank, pages, None, parts)
    )


def first_chunk_restored_everywhere(monkeypatch):
    chunk = Prefix.chunk
    monkeypatch.setattr(Prefix, "chunk", lambda prefix, _: chunk(prefix, 0))


def _before_each_step(monkeypatch, tamper):
    """Spares the cold engine, which has no drafts."""
    launch = Executor.launch

    def tampered(executor, plans):
        (plan,) = plans
        if executor.sizes.buckets.window > 1 and (plan.decodes or plan.prefills):
            tamper(executor, plan)
        return launch(executor, plans)

    monkeypatch.setattr(Executor, "launch", tampered)


def _set_accepted(executor, accepted):
    state = executor.runner.state
    state.request_slots = state.request_slots._replace(accepted=jnp.array(accepted))
