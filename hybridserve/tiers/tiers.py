"""The host tier and a store, as one engine uses them. All of its ranks share both."""

import functools
import math
import os
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, Protocol

from hybridserve.cache.allocation import NULL_SLOT
from hybridserve.cache.transfers import CHUNK, Load, Save
from hybridserve.cache.tree import Namespace
from hybridserve.tiers.host import FLAG, HostEntry, HostTier
from hybridserve.tiers.keys import STRIDES, Item, Prefix
from hybridserve.tiers.reader import StoreReader
from hybridserve.tiers.search import Offered, Search
from hybridserve.tiers.stores import Store
from hybridserve.tiers.writer import StoreWriter
from hybridserve.utils.buffers import Arrays, Form, size_of

type Pages = Sequence[Sequence[int]]

_IDLE_SECONDS = 0.01
"""An idle engine looks for new requests this often while it waits for storage."""


class Mover(Protocol):
    """Copies pages and states to and from the devices. `runner.transfers.DeviceMover` is the real one."""

    def prepare_to_keep(self, nbytes: int) -> None: ...
    def forms(self, tokens: int, *, state: bool) -> list[list[Form]]: ...
    def read(self, rank: int, pages: Pages, tokens: int, slot: int | None) -> list[Future[Arrays]]: ...
    def write(self, rank: int, pages: Pages, slot: int | None, parts: Sequence[Arrays]) -> None: ...
    def keep(self, array: Any) -> Any: ...
    def flush(self) -> None: ...
    def close(self) -> None: ...


class Tiers:
    def __init__(
        self,
        mover: Mover,
        owners: Sequence[bytes],
        store: Store | None,
        *,
        host_bytes: int,
        page_size: int,
        stateless: bool,
        tokens_per_step: int,
        timeout: float,
    ) -> None:
        """`owners` are the identities of the target and of the drafter, if there is one."""
        self._mover, self._owners, self._page_size = mover, owners, page_size
        self._stateless, self._timeout, self.tokens_per_step = stateless, timeout, tokens_per_step
        self._forms = functools.cache(mover.forms)
        mover.prepare_to_keep(host_bytes)
        self.host, self.store = HostTier(host_bytes), store
        self.writer = self.reader = None
        if store is not None:
            self.writer = StoreWriter(store, self.host.entries)
            self.reader = StoreReader(
                store,
                self.host.entries,
                self.writer,
                forms=self._forms_of,
                keep=mover.keep,
                stateless=stateless,
            )

    @property
    def names(self) -> list[str]:
        return ["host"] * bool(self.host.budget) + ["storage"] * (self.store is not None)

    def start_afresh(self) -> None:
        """When idle: nothing saved so far will hit. Others' entries stay in the store."""
        self.host.clear()
        self._owners = [os.urandom(32) for _ in self._owners]

    def search(self, namespace: Namespace, tokens: list[int]) -> Search:
        prefix = Prefix(self._owners, namespace, tokens)
        return Search(prefix, self.host, self.reader, timeout=self._timeout, stateless=self._stateless)

    def transfer(self, rank: int, saves: list[Save], loads: list[Load]) -> None:
        """Starts the copies, which the device makes before whatever it is given next."""
        for save in saves:
            self._save(rank, save)
        for load in loads:
            self._load(rank, load)

    def await_storage(self) -> None:
        if self.reader and self.reader.finished.wait(_IDLE_SECONDS):
            self.reader.finished.clear()

    def flush(self, patience: float = math.inf) -> None:
        """Waits for the copies from the device, and up to `patience` seconds for the store."""
        self._mover.flush()
        if self.writer:
            self.writer.flush(patience)

    def close(self) -> None:
        self.flush()
        for part in self._mover, self.reader, self.writer, self.store:
            if part is not None:
                part.close()
        self.host.clear()

    def _save(self, rank: int, save: Save) -> None:
        prefix, end = Prefix(self._owners, save.namespace, save.tokens), len(save.tokens)
        pieces, chain = self._chain(prefix, end)
        is_new = [item.key for item in pieces[-1] if item.key not in self.host.entries]
        keeps = self.host.make_room(chain)
        lacking = {key for key in chain if key not in self.host.entries}
        if self.writer and not keeps:
            lacking = {key for key in lacking if not self.writer.probably_has(key)}
        queued_bytes = 0 if keeps else sum(chain[key] for key in lacking)
        writer = self.writer if self.writer and self.writer.accepts(queued_bytes) else None
        if not (keeps or writer):
            return

        fresh = {key: FLAG for key in lacking if not chain[key]}
        for start, items in zip(range(0, end + 1, CHUNK), pieces, strict=True):
            if any(item.key in lacking for item in items):
                slot = save.slot if items[0].state and save.slot != NULL_SLOT else None
                tokens = min(CHUNK, end - start)
                copies = self._mover.read(rank, self._pages(save.pages, start, start + tokens), tokens, slot)
                fresh |= {item.key: HostEntry(chain[item.key], copies[item.owner].result) for item in items}
        if keeps:
            self._keep(chain, fresh)
            self.host.demote(is_new if save.spare else [])
        if writer:
            writer.submit(list(chain), {} if keeps else fresh)

    def _load(self, rank: int, load: Load) -> None:
        offered: Offered = load.offer.entries
        (prefix, entries), end = offered, load.offer.end
        slot = None if load.slot == NULL_SLOT else load.slot
        for start in range(load.start, load.end - CHUNK + 1, CHUNK):
            parts = [entries[item.key].arrays() for item in prefix.chunk(start)]
            self._mover.write(
                rank, self._pages(load.pages, start - load.start, start - load.start + CHUNK), None, parts
            )
        tail = max(load.end - load.end % CHUNK, load.start)
        if slot is not None or tail < load.end:
            parts = [entries[item.key].arrays() for item in prefix.snapshot(end)]
            self._mover.write(
                rank, self._pages(load.pages, tail - load.start, load.end - load.start), slot, parts
            )
        if self.host.make_room(chain := self._chain(prefix, end)[1]):
            self._keep(chain, {key: FLAG for key, nbytes in chain.items() if not nbytes} | entries)

    def _chain(self, prefix: Prefix, end: int) -> tuple[list[list[Item]], dict[str, int]]:
        """The chunks and then the snapshot that resume at `end`; and the sizes of those and of its flags."""
        pieces = [*map(prefix.chunk, range(0, end - CHUNK + 1, CHUNK)), prefix.snapshot(end)]
        flags = [prefix.marker(stride, end) for stride in STRIDES[:-1]]
        ordered = (item for items in (*pieces[:-1], *flags, pieces[-1]) for item in items)
        return pieces, {item.key: size_of(self._forms_of(item)) for item in ordered}

    def _keep(self, chain: dict[str, int], entries: dict[str, HostEntry]) -> None:
        for key, entry in entries.items():
            self.host.add(key, entry)
        self.host.touch(list(chain))

    def _forms_of(self, item: Item) -> list[Form]:
        return [] if item.tokens is None else self._forms(item.tokens, state=item.state)[item.owner]

    def _pages(self, tables: Pages, start: int, end: int) -> Pages:
        return [table[start // self._page_size : -(-end // self._page_size)] for table in tables]
