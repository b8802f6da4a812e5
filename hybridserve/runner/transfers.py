"""Copies chunks of pages, and states, between the devices' pools and host memory."""

import functools
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from hybridserve.cache.transfers import CHUNK
from hybridserve.models.weights import weight_bytes
from hybridserve.runner.model_runner import ModelRunner, ProgramCall
from hybridserve.runner.portable import KINDS, NO_UNIT, PoolKind
from hybridserve.utils import host_memory
from hybridserve.utils.buffers import Arrays, Form, size_of
from hybridserve.utils.console import log
from hybridserve.utils.workers import Workers

STAGING_BYTES = 256 << 20
"""The most device memory that copies to the tiers hold at once, and the most that one step restores."""


class DeviceMover:
    """Copies between the pools and host memory, for the tiers.

    The data has one part for each owner: the target, and the drafter if any. A part is the owner's pages'
    arrays, and then its state's.
    """

    def __init__(self, runner: ModelRunner) -> None:
        self._runner, self._fields = runner, runner.shapes.fields
        self._owners = (False, True) if runner.model.drafter else (False,)
        self._pinned: jax.sharding.Sharding | None = None
        self._copier = Workers("copy")
        self._staged: deque[tuple[Future[Any], int]] = deque()

    def prepare_to_keep(self, nbytes: int) -> None:
        """Chooses the kind of memory for a host tier of this size."""
        device = self._runner.mesh.local_devices[0]
        if device.platform == "cpu":  # its arrays are in host memory already
            return
        table_bytes = weight_bytes(self._runner.model, on_host=True)
        if device.platform != "gpu" or host_memory.can_pin_tier(nbytes, table_bytes):
            self._pinned = jax.sharding.make_single_device_sharding(device).with_memory_kind("pinned_host")

    def forms(self, tokens: int, *, state: bool) -> list[list[Form]]:
        """The shapes and dtypes of each owner's arrays."""
        fields = [*self._fields["paged"], *self._fields["state"] * state]
        return [
            [(f.shape(tokens), f.cache.dtype) for f in fields if f.drafts == owner] for owner in self._owners
        ]

    def read(
        self, rank: int, pages: Sequence[Sequence[int]], tokens: int, slot: int | None
    ) -> list[Future[Arrays]]:
        """Starts copying up to a chunk of tokens to the host. It waits only above `STAGING_BYTES`."""
        nbytes = sum(map(size_of, self.forms(CHUNK, state=slot is not None)))
        while self._staged and (
            self._staged[0][0].done() or nbytes + sum(n for _, n in self._staged) > STAGING_BYTES
        ):
            self._staged.popleft()[0].result()
        paged = self._run("read", "paged", rank, pages)
        states = self._run("read", "state", rank, [[slot]]) if slot is not None else ()
        copies = [
            self._copier.submit(functools.partial(self._to_host, owner, paged, tokens, states))
            for owner in self._owners
        ]
        self._staged.append((self._copier.submit(functools.partial(_raise_if_failed, copies)), nbytes))
        return copies

    def write(
        self, rank: int, pages: Sequence[Sequence[int]], slot: int | None, parts: Sequence[Arrays]
    ) -> None:
        """The inverse of `read`. With no pages it writes only the state."""
        counts = [len(forms) for forms in self.forms(CHUNK, state=False)]
        if any(pages):
            paged = tuple(_padded(x) for part, n in zip(parts, counts, strict=True) for x in part[:n])
            self._run("write", "paged", rank, pages, paged)
        if slot is not None:
            states = tuple(x for part, n in zip(parts, counts, strict=True) for x in part[n:])
            self._run("write", "state", rank, [[slot]], states)

    def keep(self, array: Any) -> Any:
        """Copies an array to host memory, pinned if possible so that it can go back by DMA."""
        if (place := self._pinned) is not None and array.size:
            try:
                return jax.device_put(array, place).block_until_ready()
            except (jax.errors.JaxRuntimeError, ValueError) as error:  # JAX raises either
                if "RESOURCE_EXHAUSTED" not in str(error):
                    raise
            self._pinned = None  # others in this process draw on the same pool
            log.warning(
                "Pinned host memory has run out, so the host tier goes on in ordinary memory, from which "
                "prefixes come back more slowly. "
                f"On a GPU, {host_memory.PINNED_CAP_VARIABLE} sets how much there is."
            )
        return np.array(array)

    def flush(self) -> None:
        self._copier.wait()

    def close(self) -> None:
        self._copier.close()

    def _run(
        self, program: str, kind: PoolKind, rank: int, units: Sequence[Sequence[int]], arrays: Arrays = ()
    ) -> Any:
        packed = np.full(self._runner.shapes.units_shape(kind), NO_UNIT, np.int32)
        for row, of_group in zip(packed, units, strict=True):
            row[: 1 + len(of_group)] = rank, *of_group
        for_every_rank = np.tile(packed, (self._runner.model.layout.data, 1))
        return self._runner.run(ProgramCall(program, (KINDS.index(kind),), for_every_rank, arrays))

    def _to_host(self, owner: bool, paged: Arrays, tokens: int, states: Arrays) -> Arrays:
        """Runs on the copier's thread. A partial chunk is cut on the host, which compiles nothing."""
        kept = []
        for field, array in zip(self._fields["paged"] + self._fields["state"], paged + states, strict=False):
            if field.drafts == owner:
                local = array.addressable_data(0)
                is_tail = field.cache.kind == "paged" and tokens < CHUNK
                kept.append(self.keep(np.asarray(local)[:tokens] if is_tail else local))
        return tuple(kept)


def _raise_if_failed(copies: list[Future[Arrays]]) -> None:
    """Waits for the copies. Its future, unlike theirs, does not keep their data alive."""
    for copy in copies:
        copy.result()


def _padded(array: Any) -> Any:
    if len(array) == CHUNK:
        return array
    return np.pad(np.asarray(array), [(0, CHUNK - len(array))] + [(0, 0)] * (array.ndim - 1))
