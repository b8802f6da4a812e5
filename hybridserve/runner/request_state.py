"""What the device knows of each request, so that the host can plan a step before the last has ended."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from hybridserve.pallas_kernels.common.xla_support import overwrite
from hybridserve.runner import sampling
from hybridserve.runner.batch import NewRequest
from hybridserve.runner.packing import NO_REQUEST


class RequestSlots(NamedTuple):
    """Everything here is indexed by request slot, never by a batch's row, which changes from step to step."""

    computed: Int[Array, "request_slots"]
    window: Int[Array, "request_slots W"]
    """The last token, and then its drafts."""
    num_drafts: Int[Array, "request_slots"]
    accepted: Int[Array, "request_slots"]
    """How many tokens of the window before stand, counting its first. It is 0 after a prefill."""
    slot: Int[Array, "request_slots"]
    """The slot that the latest row wrote."""
    shift: Int[Array, "request_slots"]
    """What its images add to the rotary positions of its reply."""
    ended: Bool[Array, "request_slots"]
    settings: Int[Array, "request_slots width"]

    def put(self, request_slot: Array, **values: Array | int) -> "RequestSlots":
        """Request slots out of range are skipped."""
        return self._replace(
            **{name: getattr(self, name).at[request_slot].set(x, mode="drop") for name, x in values.items()}
        )

    def table_rows(self, request_slot: Array, group: Array | int) -> Array:
        """The page table has a row for each request slot in each paged group."""
        return group * len(self.computed) + request_slot


def new_request_size(groups: int, max_pages: int) -> int:
    return 2 + sampling.WIDTH + groups * (2 + max_pages)


def pack_new_request(new_request: NewRequest, max_pages: int) -> np.ndarray:
    groups = np.zeros((len(new_request.pages), 2 + max_pages), np.int32)
    for row, copy, pages in zip(groups, new_request.copies, new_request.pages, strict=True):
        row[: 2 + len(pages)] = *(copy or (0, 0)), *pages
    parts = (
        [new_request.request_slot, new_request.shift],
        sampling.encode(new_request.sampling),
        groups.ravel(),
    )
    return np.concatenate(parts, dtype=np.int32)


def for_no_request(packed: np.ndarray) -> np.ndarray:
    """What a rank uploads while another request slots a request. It changes nothing."""
    return np.insert(np.zeros_like(packed[1:]), 0, NO_REQUEST)


def add_request(
    pages: list[Array], table: Array, request_slots: RequestSlots, packed: Array, *, groups: tuple[int, ...]
) -> tuple[list[Array], Array, RequestSlots]:
    """`groups` says to which paged group each of `pages` belongs."""
    (request_slot, shift), row, rest = jnp.split(packed, [2, 2 + sampling.WIDTH])
    copy, own_pages = jnp.split(rest.reshape(-1, 2 + table.shape[1]), [2], axis=1)
    # The barrier ends each read before the write, which could otherwise cost a copy of the pool.
    sources = jax.lax.optimization_barrier([pool[copy[g, 0]] for pool, g in zip(pages, groups, strict=True)])
    pages = [
        overwrite(pool, source[None], (copy[g, 1], *[0] * source.ndim))
        for pool, source, g in zip(pages, sources, groups, strict=True)
    ]
    for group, own in enumerate(own_pages):
        table = table.at[request_slots.table_rows(request_slot, group)].set(own, mode="drop")
    return (
        pages,
        table,
        request_slots.put(request_slot, computed=0, num_drafts=0, shift=shift, ended=False, settings=row),
    )


def pack_seen(new_request: NewRequest, vocab_size: int) -> np.ndarray:
    """A request slot, and its row of `seen`, as `sampling.adjust` reads it."""
    split = new_request.sampling.prompt_length
    seen = 2 * np.bincount(np.array(new_request.tokens[split:], np.int32), minlength=vocab_size).astype(
        np.int32
    )
    seen[new_request.tokens[:split]] += 1
    return np.insert(seen, 0, new_request.request_slot)


def set_seen(seen: Array, packed: Array) -> tuple[Array]:
    return (seen.at[packed[0]].set(packed[1:], mode="drop"),)
