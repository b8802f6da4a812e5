"""The attention group: one entry per token, in pages, so it can resume anywhere it has data."""

from collections.abc import Iterable

from hybridserve.cache.lease import Lease, PageGrant
from hybridserve.cache.pool import Pool, ensure
from hybridserve.cache.tree import Node, Path


class PagedGroup:
    """A node holds each page that its tokens touch, and each of those is whole up to the node's end.

    So where nodes meet inside a page, the deepest one's serves for all of them.
    """

    name = "attention"

    def __init__(self, num_pages: int, page_size: int) -> None:
        self.pool = Pool(num_pages)
        self.page_size = page_size
        self._pages: dict[Node, list[int]] = {}

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def latest_resumable(self, path: Path, position: int) -> int:
        held = next((node.start for node in path.nodes if node not in self._pages), path.length)
        return min(held, position)

    def cached(self, path: Path, position: int) -> tuple[list[int], int]:
        """The pages along `path` up to `position`, and how many tokens they cover."""
        table: list[int] = []
        covers = 0
        for node in path.nodes:
            if node.start >= position or node not in self._pages:
                break
            table[node.start // self.page_size :] = self._pages[node]
            ensure(len(table) == self.pages_for(node.end), "a node's pages do not span its tokens")
            covers = min(node.end, position)
        return table[: self.pages_for(covers)], covers

    def demand(self, cached: list[int], position: int, length: int) -> int:
        """How much of `pool.available` a request of `length` tokens takes if it resumes on these pages."""
        newly_held = sum(page not in self.pool.users for page in cached)
        return newly_held + self.pages_for(length) - position // self.page_size

    def open(self, lease: Lease, cached: list[int]) -> None:
        self.pool.use(cached)
        lease.pages = list(cached)
        if lease.written % self.page_size and cached:
            lease.source_page = lease.pages.pop()

    def grant(self, lease: Lease, covers: int) -> PageGrant:
        source = lease.source_page
        copy = None if source is None else (source, lease.pages[covers // self.page_size])
        return PageGrant(covers, tuple(lease.pages), copy)

    def release_source(self, lease: Lease) -> None:
        if lease.source_page is not None:
            self.pool.release([lease.source_page])
            lease.source_page = None

    def close(self, lease: Lease) -> None:
        self.release_source(lease)
        self.pool.release(lease.pages)

    def publish(self, lease: Lease, since: int) -> None:
        """Gives the lease's pages to the nodes on its path that reach the page of `since`.

        Pages that those nodes had before hold the same tokens, and are let go.
        """
        assert lease.tip is not None
        written = lease.pages
        if lease.source_page is not None:  # its copy has not been made yet, and may have no page
            written = [*written[: lease.written // self.page_size], lease.source_page]
        for node in lease.tip.lineage():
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

    def trim(self, leaf: Node, count: int) -> None:
        """Shortens a leaf by its last `count` pages, or to nothing."""
        pages = self._pages.get(leaf, [])
        kept = max(len(pages) - count, 0)
        self.pool.uncache(pages[kept:])
        del pages[kept:]
        end = (leaf.start // self.page_size + kept) * self.page_size
        del leaf.tokens[max(end - leaf.start, 0) :]

    def forget(self, node: Node) -> None:
        self.pool.uncache(self._pages.pop(node, ()))

    def check(self, nodes: set[Node], leases: Iterable[Lease]) -> None:
        ensure(self._pages.keys() == nodes, "a node lacks pages, or pages outlive their node")
        for node, pages in self._pages.items():
            expected = self.pages_for(node.end) - node.start // self.page_size
            ensure(len(pages) == expected, "a node's pages do not span its tokens")
        used = [page for lease in leases for page in (*lease.pages, lease.source_page) if page is not None]
        self.pool.check(used, (page for pages in self._pages.values() for page in pages))
