"""One rank's prefix cache: it finds hits, allocates pages and state slots, and evicts.

It is vLLM's KV cache manager and coordinator in one. A request's life is `lookup`, `admit`, then
`plan_prefill` or `plan_decode` and `settle` for each step, and `release`. To *publish* tokens is to enter
them in the prefix tree, where later requests can hit them.
"""

import dataclasses
import itertools
from collections import Counter
from typing import Literal, NamedTuple

from hybridserve.cache.allocation import (
    NULL_SLOT,
    Advance,
    Allocation,
    Commit,
    Mark,
    Marks,
    Resume,
    SnapshotHints,
)
from hybridserve.cache.pages import PagedGroup, PagedSpec
from hybridserve.cache.pool import Ranking, ensure
from hybridserve.cache.states import StateGroup
from hybridserve.cache.transfers import CHUNK, Load, Need, Offer, Save
from hybridserve.cache.tree import Namespace, Node, Path, PrefixTree
from hybridserve.outputs import CacheReport

type SnapshotMode = Literal["none", "align", "all"]


@dataclasses.dataclass(frozen=True)
class CacheLayout:
    """The cache groups, and the sizes of their pools."""

    num_pages: int
    """In each paged group."""
    page_size: int
    num_slots: int
    """0 for a model with no recurrent layers."""
    drafts: int = 0
    """Draft tokens in a decode row."""
    paged: tuple[PagedSpec, ...] = (PagedSpec("attention"),)
    """The first is the main one. A rank's free room is counted in its pages."""

    @property
    def lookahead(self) -> int:
        return max(group.lookahead for group in self.paged)

    @property
    def longest_sequence(self) -> int:
        """One page is held back, since a hit that ends inside a page copies that page."""
        return (self.num_pages - 1) * self.page_size


class Limit(NamedTuple):
    """The longest hit allowed: usually the prompt's length minus 1, since a reused token has no logits."""

    position: int
    reason: str = "everything was reused but the last token, which is computed for its logits"


class Match(NamedTuple):
    """A lookup's result, whose `position` is the hit's length. It is valid until the cache next changes."""

    path: Path
    position: int
    report: CacheReport


class Coordinator:
    def __init__(
        self, layout: CacheLayout, *, enabled: bool = True, mode: SnapshotMode = "align", tiered: bool = False
    ) -> None:
        """With `tiered`, each newly cached prefix is also queued for the tiers to save."""
        self._tiered = tiered
        self.saves: list[Save] = []
        self.layout = layout
        self.paged = [PagedGroup(spec, layout.num_pages, layout.page_size) for spec in layout.paged]
        self.attention = self.paged[0]
        self.recurrent = StateGroup(layout.num_slots, self._rank_leaf) if layout.num_slots else None
        self.groups = [group for group in (*self.paged, self.recurrent) if group is not None]
        self.off_because: str | None = None
        if not enabled:
            self.off_because = "prefix caching is off"
        elif self.recurrent and mode == "none":
            self.off_because = 'mamba_cache_mode="none" keeps no recurrent states, so nothing is reused'
        self.tree = PrefixTree(on_split=self._split)
        self._spare_every = layout.page_size if mode == "all" else None
        self._allocations: dict[Allocation, None] = {}  # an ordered set, so that runs repeat
        self._leaves: Ranking[Node] = Ranking()
        self._clock = 0

    def marks_for(self, prompt_length: int, hints: SnapshotHints) -> Marks:
        """The positions at which a request wants snapshots."""
        return Marks(prompt_length, hints, self._spare_every)

    def lookup(self, namespace: Namespace, tokens: list[int], limit: Limit) -> Match:
        """Finds a prompt's cache hit, and says what limited its length. It allocates nothing."""
        path = self.tree.match(namespace, tokens, limit.position + self.layout.lookahead)
        hits = {group.name: group.latest_resumable(path, limit.position) for group in self.groups}
        position = self.find_longest_cache_hit(path, limit.position)
        reason = self.off_because or (
            limit.reason if position == limit.position else self._explain(position, path, hits)
        )
        return Match(path, position, CacheReport(hits, "device" if position else None, reason))

    def find_longest_cache_hit(self, path: Path, max_length: int, offer: Offer | None = None) -> int:
        """Decides a hit's length: the largest position, up to `max_length`, at which every group can resume.

        Pages can resume at any cached token, but a recurrent state only at a snapshot. So this takes the
        shortest of the groups' hits, and asks again until all agree. With an `offer`, the tiers count too.
        """
        hit = max_length

        def latest(group: PagedGroup | StateGroup) -> int:
            offered = group.latest_offered(offer, path, hit) if offer else 0
            return max(group.latest_resumable(path, hit), offered)

        while (agreed := min(map(latest, self.groups))) < hit:
            hit = agreed
        return hit

    def need(self, match: Match, limit: Limit) -> Need | None:
        """What to ask the tiers for, or None if they could not lengthen the hit."""
        if self.off_because or match.position == limit.position:
            return None
        lookahead = self.layout.lookahead
        return Need(match.position + lookahead, match.path.length, limit.position + lookahead)

    def restore(
        self,
        namespace: Namespace,
        tokens: list[int],
        path: Path,
        offer: Offer,
        *,
        length: int,
        headroom: int,
        most: int,
    ) -> Load | None:
        """Puts up to `most` tokens of an offer in the tree, where the next lookup finds them like any others.

        It does nothing unless the request could then be admitted, with `length` and `headroom` as in `admit`.
        """
        page_size, held = self.layout.page_size, min(path.length, offer.end)
        start = held - held % CHUNK
        kept = {group: group.cached(path, start)[0][: start // page_size] for group in self.paged}
        if not all(group.has_room(pages, start, length, headroom + 1) for group, pages in kept.items()):
            return None
        if self.recurrent and not self.recurrent.make_room(self._allocations):
            return None

        if held == offer.end:  # only the state is missing
            start = end = held
            node = self.tree.node_at(self.tree.base(namespace), tokens, end)
            pages: tuple[list[int], ...] = ()
        else:
            end = min(offer.end, start + most)
            allocation = Allocation(
                namespace, tokens, self.marks_for(0, SnapshotHints()), planned=start, written=start
            )
            node, pages = self._graft(allocation, kept, end)
        slot = self.recurrent.receive(node) if self.recurrent and end == offer.end else NULL_SLOT
        return Load(offer, start, end, pages, slot)

    def admit(
        self,
        namespace: Namespace,
        tokens: list[int],
        match: Match,
        marks: Marks,
        *,
        length: int,
        headroom: int,
    ) -> tuple[Allocation, Resume] | None:
        """Allocates a slot, and pages for `length` tokens. None if that leaves under `headroom` pages."""
        position, page_size = match.position, self.layout.page_size
        hits = {group: group.cached(match.path, position) for group in self.paged}
        if not all(group.has_room(cached, position, length, headroom) for group, (cached, _) in hits.items()):
            return None
        if self.recurrent and not self.recurrent.make_room(self._allocations):
            return None

        allocation = Allocation(namespace, tokens, marks, planned=position, written=position)
        self._allocations[allocation] = None
        if (fork := match.report.group_hits[self.attention.name]) > position:
            marks.add_fork(fork, position, page_size)
        for group, (cached, _) in hits.items():
            group.open(allocation, cached)
        state = self.recurrent.open(allocation, match.path) if self.recurrent else None
        if not self.off_because:
            self._move_tip(allocation, self.tree.node_at(self.tree.base(namespace), tokens, position))
        self.reserve(allocation, length)
        grants = tuple(group.grant(allocation, covers) for group, (_, covers) in hits.items())
        return allocation, Resume(position, grants, state, page_size)

    def will_publish(self, leader: Allocation, fork: int, beyond: int) -> bool:
        """Whether `leader`, a running prefill, will leave a hit near `fork` that is worth waiting for.

        If it has yet to reach `fork`, this asks it for a snapshot there. `beyond` is the hit that exists now.
        """
        page_size = self.layout.page_size
        if leader.tip is None:
            return False
        if not self.recurrent:
            return leader.written < fork
        if leader.planned < fork:
            leader.marks.add_fork(fork, beyond, page_size)
            return True
        return any(beyond + page_size <= position <= fork for position in leader.kept)

    def reserve(self, allocation: Allocation, length: int) -> bool:
        """Allocates pages for `length` tokens, evicting as needed. On False, the scheduler must preempt."""
        if any(group.missing(allocation, length) > group.pool.available for group in self.paged):
            return False
        for group in self.paged:
            while (lacking := group.missing(allocation, length) - group.pool.free) > 0:
                self._evict(lacking)
            group.extend(allocation, length)
        allocation.capacity = max(allocation.capacity, length + -length % self.layout.page_size)
        return True

    def plan_prefill(self, allocation: Allocation, end: int) -> Advance:
        """The row that prefills up to `end`. It follows all admissions, so snapshots take what is left."""
        advance = (
            self.recurrent.prefill(allocation, end) if self.recurrent else Advance(allocation.planned, end)
        )
        allocation.planned = end
        return advance

    def plan_decode(self, allocation: Allocation, *, may_have_ended: bool) -> Advance:
        """The row that decodes one token or one verify window.

        `may_have_ended` says that a token in flight could end the request in a way that only the host
        sees, such as a stop string. The state before this row is then kept.
        """
        window = 1 + self.layout.drafts
        if not self.recurrent:
            advance = Advance(allocation.planned, allocation.planned + window, verifies=window > 1)
        elif window > 1:
            advance = self.recurrent.verify(allocation, window, may_have_ended=may_have_ended)
        else:
            advance = self.recurrent.decode(allocation, may_have_ended=may_have_ended)
        allocation.planned = advance.end
        allocation.windows_in_flight += advance.verifies
        return advance

    def take_commits(self) -> list[Commit]:
        """The pending commits. Their snapshots can be hit already, so they precede the next step's rows."""
        if not self.recurrent:
            return []
        commits, self.recurrent.commits = self.recurrent.commits, []
        return commits

    def take_saves(self) -> list[Save]:
        """The pending copies to the tiers. They run after the commits, and before any later load or row."""
        if self.recurrent:
            self.recurrent.release_saved()
        saves, self.saves = self.saves, []
        return saves

    def settle(
        self, allocation: Allocation, advance: Advance, *, publish: bool, ended: bool, accepted: int = 1
    ) -> None:
        """Records that the device has run a row. Its snapshots become visible, and its pages if asked.

        `accepted` is how many tokens of a verify window were kept, counting the first, which is no draft.
        """
        if advance.verifies:
            allocation.planned -= advance.end - advance.start - accepted
            allocation.windows_in_flight, allocation.unfolded = allocation.windows_in_flight - 1, accepted
            advance = advance._replace(start=allocation.written, end=allocation.written + accepted)
            if self.recurrent:
                self.recurrent.keep_from_window(allocation, advance, ended=ended)
        allocation.written, allocation.written_slot = advance.end, advance.write
        if not allocation.has_run:
            allocation.has_run = True
            for group in self.groups:
                group.release_source(allocation)
        for position in sorted(allocation.kept) if allocation.kept else ():
            if position <= advance.end:
                self._resolve_kept(allocation, position, ended=ended and position == advance.end)
        if publish:
            self._publish(allocation, advance.end)

    def settle_overrun(self, allocation: Allocation, advance: Advance) -> None:
        """Records a row that ran past a stop string. It matters only if it overwrote the ending's state."""
        if advance.write != advance.read:
            return
        if advance.verifies:  # it may have started from tokens that were cut off
            allocation.written_slot = NULL_SLOT
        else:
            self.settle(allocation, advance, publish=False, ended=False)

    def release(self, allocation: Allocation, *, preempted: bool = False) -> None:
        """Caches all that a request computed, and frees the rest. No row in flight may overwrite it."""
        self._publish(allocation, allocation.written)
        if self.recurrent and allocation.tip and allocation.written_slot == allocation.slot:
            mark = Mark.TURN if preempted else allocation.marks.reply_end
            self.recurrent.leave_state(allocation, mark)
            self._save(allocation, allocation.written, mark)
        elif self._tiered and not self.recurrent and allocation.tip:
            self._save_marked(allocation)
        self._close(allocation)

    def reset(self) -> None:
        """Forgets every prefix. Running requests go on, and publish nothing more."""
        for allocation in self._allocations:
            self._move_tip(allocation, None)
        for node in self.tree.nodes():
            for group in self.groups:
                group.forget(node)
        self.tree.root.children.clear()
        self._leaves = Ranking()

    def check_invariants(self) -> None:
        """Raises `InvariantError` if anything has leaked, or is held twice, or lacks its data."""
        nodes = set(self.tree.nodes())
        for group in self.groups:
            group.check({node for node in nodes if node.tokens}, self._allocations)
        tips = Counter(allocation.tip for allocation in self._allocations if allocation.tip)
        ensure(tips == Counter({node: node.pins for node in nodes}), "a node's pins are miscounted")
        for node in nodes:
            ensure(node.children or node.pins or node in self._leaves, "a leaf can never be evicted")

    def _explain(self, position: int, path: Path, hits: dict[str, int]) -> str:
        if self.layout.lookahead and position == path.length - self.layout.lookahead:
            return f"{path.length} tokens were cached, and the last is computed again for the draft head"
        furthest, shortest = max(hits, key=hits.__getitem__), min(hits, key=hits.__getitem__)
        if hits[furthest] > position:
            return f"{furthest} could resume at {hits[furthest]}, but {shortest} has no data there"
        return f"no cached sequence shares more than {position} tokens with this prompt"

    def _resolve_kept(self, allocation: Allocation, position: int, *, ended: bool) -> None:
        """Turns a pending snapshot that the device has now written into a real one, or frees its slot."""
        assert self.recurrent is not None
        slot, mark = allocation.kept.pop(position)
        if allocation.tip and (ended or mark is not None):
            self._publish(allocation, position)
            if mark is not None:
                self.recurrent.snapshots.add(
                    allocation.tip, slot, mark, starts_turn=position == allocation.marks.turn_start
                )
            if ended:
                self.recurrent.add_ending(allocation, slot, allocation.marks.reply_end)
            mark = self.recurrent.snapshots.at[allocation.tip].mark
            if ended or mark is not Mark.SPARE or position in allocation.marks.placed:  # not every page's end
                self._save(allocation, position, mark)
        self.recurrent.pool.release([slot])

    def _save(self, allocation: Allocation, end: int, mark: Mark) -> None:
        """Queues the prefix up to `end` for the tiers. For a hybrid, `end` is the allocation's tip."""
        if self._tiered and allocation.tip and end:
            slot = self.recurrent.hold_for_saving(allocation.tip) if self.recurrent else NULL_SLOT
            pages = tuple(group.written(allocation)[: group.pages_for(end)] for group in self.paged)
            self.saves.append(
                Save(allocation.namespace, allocation.tokens[:end], pages, slot, mark is Mark.SPARE)
            )

    def _save_marked(self, allocation: Allocation) -> None:
        """Pages alone resume anywhere, but a tier can be asked only about the places that were saved."""
        ends = {allocation.written: Mark.TURN}
        for position, mark in allocation.marks.placed.items():
            ends = dict.fromkeys((position, position + self.layout.lookahead), mark) | ends
        for end, mark in sorted(ends.items()):
            if end <= allocation.written:
                self._save(allocation, end, mark)

    def _graft(
        self, allocation: Allocation, kept: dict[PagedGroup, list[int]], end: int
    ) -> tuple[Node, tuple[list[int], ...]]:
        """Publishes new pages up to `end`, as if they had been computed. Returns their node, and them."""
        self._allocations[allocation] = None
        for group, pages in kept.items():
            group.open(allocation, pages)
        base = self.tree.base(allocation.namespace)
        self._move_tip(allocation, self.tree.node_at(base, allocation.tokens, allocation.written))
        self.reserve(allocation, end)
        allocation.written = end
        self._publish(allocation, end)
        assert allocation.tip is not None
        node = allocation.tip
        new_pages = tuple(group.written(allocation)[len(pages) :] for group, pages in kept.items())
        self._close(allocation)
        return node, new_pages

    def _close(self, allocation: Allocation) -> None:
        for group in self.groups:
            group.close(allocation)
        self._move_tip(allocation, None)
        del self._allocations[allocation]

    def _publish(self, allocation: Allocation, end: int) -> None:
        if allocation.tip and (since := allocation.tip.end) < end:
            self._move_tip(allocation, self.tree.node_at(allocation.tip, allocation.tokens, end))
            for group in self.paged:
                group.publish(allocation, since)

    def _split(self, upper: Node, lower: Node) -> None:
        for group in self.paged:
            group.split(upper, lower)

    def _move_tip(self, allocation: Allocation, tip: Node | None) -> None:
        self._clock += 1
        old, allocation.tip = allocation.tip, tip
        for node, change in (tip, 1), (old, -1):
            if node:
                node.pins += change
                node.last_used = self._clock
                self._rank_leaf(node)

    def _rank_leaf(self, node: Node) -> None:
        """Orders leaves for eviction: first those with no snapshot to resume from, then the least recent."""
        if node.children or node.pins or node.parent is None:
            self._leaves.discard(node)
        elif not node.tokens:  # an empty namespace
            self._leaves.discard(node)
            self.tree.remove(node)
        else:
            self._leaves.put(node, (self._leaf_is_wanted(node), node.last_used))

    def _leaf_is_wanted(self, node: Node) -> bool:
        snapshot = self.recurrent.snapshots.at.get(node) if self.recurrent else None
        return not self.recurrent or (snapshot is not None and not snapshot.superseded)

    def _evict(self, pages: int) -> None:
        """Evicts up to `pages` from the end of the least valuable leaf."""
        lowest = self._leaves.lowest()
        if lowest is None:
            self._drop_duplicates()
            return
        leaf = lowest[0]
        if not leaf.children:  # it may have gained one since it was ranked
            if self.recurrent:
                self.recurrent.forget(leaf)
            end = (self.attention.pages_for(leaf.end) - pages) * self.layout.page_size
            del leaf.tokens[max(end - leaf.start, 0) :]
        if leaf.tokens:
            for group in self.paged:
                group.trim(leaf)
            self._rank_leaf(leaf)
        else:
            for group in self.paged:
                group.forget(leaf)
            self._leaves.discard(leaf)
            self._rank_leaf(self.tree.remove(leaf))

    def _drop_duplicates(self) -> None:
        """Frees the tree's second copies of running requests' pages, for when no leaf can be evicted."""
        before = sum(group.pool.free for group in self.paged)
        for allocation, group in itertools.product(self._allocations, self.paged):
            if allocation.tip:
                group.publish(allocation, since=0)
        freed = sum(group.pool.free for group in self.paged) - before
        ensure(freed > 0, "pages counted as available cannot be freed")
