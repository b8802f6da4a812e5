"""A cache group of pages (vLLM's KV blocks). Each token has an entry, so a hit can end at any token."""

import dataclasses
from collections.abc import Collection
from typing import NamedTuple

from hybridserve.cache.allocation import Allocation, PageGrant
from hybridserve.cache.pool import Pool, ensure
from hybridserve.cache.transfers import Offer
from hybridserve.cache.tree import Node, Path


class PagedSpec(NamedTuple):
    """A group of pages, as the model's layers declare it."""

    name: str
    lookahead: int = 0
    """How many entries past a hit's end must be cached too, since a layer cannot compute them itself."""


@dataclasses.dataclass(slots=True)
class _Holding:
    """A running request's pages."""

    pages: list[int]
    source: int | None = None
    """The cached page that its first step copies."""
    announced: int = 0
    """How many of them the device knows."""


class PagedGroup:
    """Tracks which pages each tree node and each running request holds.

    A node holds every page that its tokens touch, each filled up to the node's end. So where nodes meet
    inside a page, the deepest node's page serves them all.
    """

    def __init__(self, spec: PagedSpec, num_pages: int, page_size: int) -> None:
        self.name, self.page_size, self.lookahead = spec.name, page_size, spec.lookahead
        self.pool = Pool(num_pages)
        self._pages: dict[Node, list[int]] = {}
        self._held: dict[Allocation, _Holding] = {}

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def latest_resumable(self, path: Path, position: int) -> int:
        """The longest hit, up to `position`, that this group's pages on the device allow."""
        held = next((node.start for node in path.nodes if node not in self._pages), path.length)
        return min(max(held - self.lookahead, 0), position)

    def latest_offered(self, offer: Offer, path: Path, position: int) -> int:
        return min(max(offer.end - self.lookahead, 0), position) if offer.start <= path.length else 0

    def cached(self, path: Path, position: int) -> tuple[list[int], int]:
        """The cached pages that a hit of `position` tokens uses, and how many tokens they really cover."""
        table: list[int] = []
        lookahead, covers = self._lookahead_at(position), 0
        for node in path.nodes:
            if node.start >= position + lookahead or node not in self._pages:
                break
            table[node.start // self.page_size :] = self._pages[node]
            ensure(len(table) == self.pages_for(node.end), "a node's pages do not span its tokens")
            covers = min(node.end, position + lookahead)
        return table[: self.pages_for(covers)], covers - lookahead

    def demand(self, cached: list[int], position: int, length: int) -> int:
        """How many available pages a request of `length` tokens takes, if it resumes on these."""
        newly_held = sum(page not in self.pool.users for page in cached)
        return newly_held + self.pages_for(length) - position // self.page_size

    def open(self, allocation: Allocation, cached: list[int]) -> None:
        self.pool.use(cached)
        held = self._held[allocation] = _Holding(list(cached))
        if len(cached) > allocation.written // self.page_size:
            held.source = held.pages.pop()

    def missing(self, allocation: Allocation, length: int) -> int:
        return self.pages_for(length) - len(self._held[allocation].pages)

    def extend(self, allocation: Allocation, length: int) -> None:
        self._held[allocation].pages += [self.pool.take() for _ in range(self.missing(allocation, length))]

    def grant(self, allocation: Allocation, covers: int) -> PageGrant:
        held = self._held[allocation]
        held.announced = len(held.pages)
        copy = None if held.source is None else (held.source, held.pages[covers // self.page_size])
        return PageGrant(covers, tuple(held.pages), copy, self._lookahead_at(covers))

    def announce(self, allocation: Allocation) -> list[tuple[int, int]]:
        """The pages gained since the device was last told, each after its index in the table."""
        held = self._held[allocation]
        known, held.announced = held.announced, len(held.pages)
        return list(enumerate(held.pages[known:], known)) if known < held.announced else []

    def release_source(self, allocation: Allocation) -> None:
        if (held := self._held[allocation]).source is not None:
            self.pool.release([held.source])
            held.source = None

    def close(self, allocation: Allocation) -> None:
        self.release_source(allocation)
        self.pool.release(self._held.pop(allocation).pages)

    def written(self, allocation: Allocation) -> list[int]:
        """The pages that hold the allocation's written tokens, and perhaps further ones."""
        held = self._held[allocation]
        if held.source is None:
            return held.pages
        # The source stands in for its copy, which has yet to be made.
        return [*held.pages[: allocation.written // self.page_size], held.source]

    def publish(self, allocation: Allocation, since: int) -> None:
        """Gives the allocation's pages to the nodes on its path that reach the page of `since`.

        Pages that those nodes had before hold the same tokens, and are let go.
        """
        assert allocation.tip is not None
        written = self.written(allocation)
        for node in allocation.tip.lineage():
            if node.end <= since - since % self.page_size:
                break
            pages = written[node.start // self.page_size : self.pages_for(node.end)]
            self.pool.cache(pages)
            self.forget(node)
            self._pages[node] = pages

    def split(self, upper: Node, lower: Node) -> None:
        if (pages := self._pages.get(lower)) is None:
            return
        first = upper.start // self.page_size
        self._pages[upper] = pages[: self.pages_for(upper.end) - first]
        del pages[: lower.start // self.page_size - first]
        if upper.end % self.page_size:
            self.pool.cache(pages[:1])

    def join(self, upper: Node, lower: Node) -> None:
        pages = self._pages.pop(upper)
        if upper.end % self.page_size:
            self.pool.uncache([pages.pop()])
        pages += self._pages[lower]
        self._pages[lower] = pages

    def trim(self, leaf: Node) -> None:
        """Lets go of the pages that a leaf's tokens, now fewer, do not reach."""
        pages = self._pages.get(leaf, [])
        kept = self.pages_for(leaf.end) - leaf.start // self.page_size
        self.pool.uncache(pages[kept:])
        del pages[kept:]

    def forget(self, node: Node) -> None:
        self.pool.uncache(self._pages.pop(node, ()))

    def check(self, nodes: set[Node], allocations: Collection[Allocation]) -> None:
        ensure(self._pages.keys() == nodes, "a node lacks pages, or pages outlive their node")
        ensure(self._held.keys() == set(allocations), "pages outlive their request")
        for node, pages in self._pages.items():
            expected = self.pages_for(node.end) - node.start // self.page_size
            ensure(len(pages) == expected, "a node's pages do not span its tokens")
        used = [
            page for held in self._held.values() for page in (*held.pages, held.source) if page is not None
        ]
        self.pool.check(used, (page for pages in self._pages.values() for page in pages))

    def _lookahead_at(self, position: int) -> int:
        return self.lookahead if position else 0
