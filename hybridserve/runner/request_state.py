"""What the device knows of each request, so that the host can plan a step before the last has ended."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from hybridserve.pallas_kernels.common.xla_support import overwrite
from hybridserve.runner import settings
from hybridserve.runner.batch import Seating
from hybridserve.runner.packing import NO_SEAT


class Seats(NamedTuple):
    """Everything here is indexed by seat, never by a batch's row, which changes from step to step."""

    computed: Int[Array, "seats"]
    window: Int[Array, "seats W"]
    """The last token, and then its drafts."""
    num_drafts: Int[Array, "seats"]
    accepted: Int[Array, "seats"]
    """How many tokens of the window before stand, counting its first. It is 0 after a prefill."""
    slot: Int[Array, "seats"]
    """The slot that the latest row wrote."""
    shift: Int[Array, "seats"]
    """What its images add to the rotary positions of its reply."""
    ended: Bool[Array, "seats"]
    settings: Int[Array, "seats width"]

    def put(self, seat: Array, **values: Array | int) -> "Seats":
        """Seats out of range are skipped."""
        return self._replace(
            **{name: getattr(self, name).at[seat].set(x, mode="drop") for name, x in values.items()}
        )

    def table_rows(self, seat: Array, group: Array | int) -> Array:
        """The page table has a row for each seat in each paged group."""
        return group * len(self.computed) + seat


def seating_size(groups: int, max_pages: int) -> int:
    return 2 + settings.WIDTH + groups * (2 + max_pages)


def pack_seating(seating: Seating, max_pages: int) -> np.ndarray:
    groups = np.zeros((len(seating.pages), 2 + max_pages), np.int32)
    for row, copy, pages in zip(groups, seating.copies, seating.pages, strict=True):
        row[: 2 + len(pages)] = *(copy or (0, 0)), *pages
    parts = [seating.seat, seating.shift], settings.encode(seating.sampling), groups.ravel()
    return np.concatenate(parts, dtype=np.int32)


def for_no_seat(packed: np.ndarray) -> np.ndarray:
    """What a rank uploads while another seats a request. It changes nothing."""
    return np.insert(np.zeros_like(packed[1:]), 0, NO_SEAT)


def take_seat(
    pages: list[Array], table: Array, seats: Seats, packed: Array, *, groups: tuple[int, ...]
) -> tuple[list[Array], Array, Seats]:
    """`groups` says to which paged group each of `pages` belongs."""
    (seat, shift), row, rest = jnp.split(packed, [2, 2 + settings.WIDTH])
    copy, own_pages = jnp.split(rest.reshape(-1, 2 + table.shape[1]), [2], axis=1)
    # The barrier ends each read before the write, which could otherwise cost a copy of the pool.
    sources = jax.lax.optimization_barrier([pool[copy[g, 0]] for pool, g in zip(pages, groups, strict=True)])
    pages = [
        overwrite(pool, source[None], (copy[g, 1], *[0] * source.ndim))
        for pool, source, g in zip(pages, sources, groups, strict=True)
    ]
    for group, own in enumerate(own_pages):
        table = table.at[seats.table_rows(seat, group)].set(own, mode="drop")
    return pages, table, seats.put(seat, computed=0, num_drafts=0, shift=shift, ended=False, settings=row)


def pack_seen(seating: Seating, vocab_size: int) -> np.ndarray:
    """A seat, and its row of `seen`, as `sampling.adjust` reads it."""
    split = seating.sampling.prompt_length
    seen = 2 * np.bincount(np.array(seating.tokens[split:], np.int32), minlength=vocab_size).astype(np.int32)
    seen[seating.tokens[:split]] += 1
    return np.insert(seen, 0, seating.seat)


def set_seen(seen: Array, packed: Array) -> tuple[Array]:
    return (seen.at[packed[0]].set(packed[1:], mode="drop"),)
