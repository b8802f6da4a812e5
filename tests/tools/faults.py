"""Faults that other engines shipped, put into this one from outside. None needs a program compiled anew."""

import jax.numpy as jnp
import numpy as np

from hybridserve.cache.allocation import Resume
from hybridserve.cache.pages import PagedGroup
from hybridserve.runner.executor import Runner
from hybridserve.runner.transfers import Mover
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
    def early(runner, plan):
        for index, row in enumerate(plan.prefills):
            snapshots = tuple((max(position - 1, row.start + 1), slot) for position, slot in row.snapshots)
            plan.prefills[index] = row._replace(snapshots=snapshots)

    _before_each_step(monkeypatch, early)


def rejected_token_folded(monkeypatch):
    def one_too_many(runner, plan):
        accepted = np.array(runner.executor.state.seats.accepted)
        for row in plan.decodes:
            accepted[row.seat] += 0 < accepted[row.seat] < runner.sizes.buckets.window
        _set_accepted(runner, accepted)

    _before_each_step(monkeypatch, one_too_many)


def accepted_counts_by_row(monkeypatch):
    """A row gets the count of whichever request had that row a step before. Alone, that is its own."""
    earlier_seats = []

    def by_row(runner, plan):
        by_seat = np.asarray(runner.executor.state.seats.accepted)
        accepted = by_seat.copy()
        for row, earlier in zip(plan.decodes, earlier_seats, strict=False):
            accepted[row.seat] = by_seat[earlier]
        _set_accepted(runner, accepted)
        earlier_seats[:] = [row.seat for row in (*plan.decodes, *plan.prefills)]

    _before_each_step(monkeypatch, by_row)


def state_not_restored(monkeypatch):
    write = Mover.write
    monkeypatch.setattr(
        Mover, "write", lambda mover, rank, pages, _, parts: write(mover, rank, pages, None, parts)
    )


def first_chunk_restored_everywhere(monkeypatch):
    chunk = Prefix.chunk
    monkeypatch.setattr(Prefix, "chunk", lambda prefix, _: chunk(prefix, 0))


def _before_each_step(monkeypatch, tamper):
    """Spares the cold engine, which has no drafts."""
    launch = Runner.launch

    def tampered(runner, plans):
        (plan,) = plans
        if runner.sizes.buckets.window > 1 and (plan.decodes or plan.prefills):
            tamper(runner, plan)
        return launch(runner, plans)

    monkeypatch.setattr(Runner, "launch", tampered)


def _set_accepted(runner, accepted):
    runner.executor.state = runner.executor.state._replace(
        seats=runner.executor.state.seats._replace(accepted=jnp.array(accepted))
    )
