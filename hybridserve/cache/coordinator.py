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
    StateGrant,
)
from hybridserve.cache.pages import PagedGroup, PagedSpec
from hybridserve.cache.pool import Placement, Ranking, SlotPool, ensure
from hybridserve.cache.states import Snapshot, StateGroup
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
    state_pages: int = 0
    """How many pages of the main group store one state. With 0, the slots have memory of their own."""

    @property
    def lookahead(self) -> int:
        return max(group.lookahead for group in self.paged)

    @property
    def longest_sequence(self) -> int:
        """What fits beside one state, and one spare page: a hit that ends inside a page copies that page."""
        return (self.num_pages - self.state_pages - 1) * self.page_size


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
        self._slots = SlotPool(layout.num_slots, self.attention.pool, layout.state_pages)
        self.recurrent = (
            StateGroup(self._slots, self._rank_leaf, self._evict_for) if layout.num_slots else None
        )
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
        shared = {group: group.cached(path, start)[0][: start // page_size] for group in self.paged}
        if self._room(shared, start, length, headroom + 1) < 1:
            return None

        if held == offer.end:  # only the state is missing
            start = held
            shared = {group: group.cached(path, held)[0][: group.pages_for(held)] for group in self.paged}
        end = min(offer.end, start + most)
        # It is published as if a request had computed it.
        allocation = self._open(namespace, tokens, self.marks_for(0, SnapshotHints()), shared, start)
        self.reserve(allocation, end)
        allocation.written = end
        self._publish(allocation, end)
        pages = tuple(group.written(allocation)[len(old) :] for group, old in shared.items())
        if self.recurrent and allocation.tip and end == offer.end:
            allocation.slot = self._take_slot()
            self.recurrent.snapshots.add(allocation.tip, allocation.slot, Mark.TURN)
        self._close(allocation)
        return Load(offer, start, end, pages, allocation.slot)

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
        cached = {group: pages for group, (pages, _) in hits.items()}
        room = self._room(cached, position, length, headroom)
        if room < 1:
            return None

        if (fork := match.report.group_hits[self.attention.name]) > position:
            marks.add_fork(fork, position, page_size)
        allocation = self._open(namespace, tokens, marks, cached, position)
        state = self._open_state(allocation, match.path, room)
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
        if not all(self._can_free(group, group.missing(allocation, length)) for group in self.paged):
            return False
        for group in self.paged:
            while (lacking := group.missing(allocation, length) - group.pool.free) > 0:
                self._free_pages(group, lacking)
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
        saves, self.saves = self.saves, []
        return saves

    def take_placements(self) -> list[Placement]:
        """The slots that got new pages, once a step's rows are planned.

        They take effect after the step's commits and saves, which mean the old pages, and before its loads.
        """
        placements = list(self._slots.placements.items())
        self._slots.placements.clear()
        return placements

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
        while self._slots.free_idle():
            pass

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
            slot = self.recurrent.snapshots.at[allocation.tip].slot if self.recurrent else NULL_SLOT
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

    def _room(self, cached: dict[PagedGroup, list[int]], position: int, length: int, headroom: int) -> int:
        """How many more states would fit, if a request of `length` tokens resumed on these pages."""
        main, *others = (
            group.pool.available - group.demand(pages, position, length) - headroom
            for group, pages in cached.items()
        )
        if min([main, *others]) < 0:
            return 0
        if not self.recurrent:
            return 1  # its state takes nothing
        slots, needed = self.layout.num_slots, self.recurrent.needed(self._allocations)
        if self.layout.state_pages:
            slots = min(slots, main // self.layout.state_pages)
        return slots - needed

    def _can_free(self, group: PagedGroup, pages: int) -> bool:
        left = group.pool.available - pages
        if pages <= group.pool.free or not self.recurrent or group is not self.attention:
            return left >= 0
        if left >= len(self._slots.users) * self.layout.state_pages:  # the quicker test
            return True
        return left >= self.recurrent.needed(self._allocations) * self.layout.state_pages

    def _open(
        self,
        namespace: Namespace,
        tokens: list[int],
        marks: Marks,
        cached: dict[PagedGroup, list[int]],
        position: int,
    ) -> Allocation:
        """Starts an allocation that holds a hit's pages, which can then no longer be evicted."""
        allocation = Allocation(namespace, tokens, marks, planned=position, written=position)
        self._allocations[allocation] = None
        for group, pages in cached.items():
            group.open(allocation, pages)
        if not self.off_because:
            self._move_tip(allocation, self.tree.node_at(self.tree.base(namespace), tokens, position))
        return allocation

    def _open_state(self, allocation: Allocation, path: Path, room: int) -> StateGrant | None:
        """Gives a new request its slot. There is `room` for that many more."""
        if not self.recurrent:
            return None
        source = self.recurrent.source(path, allocation.written)
        grant = self.recurrent.open(allocation, path, source)
        if source and self._slots.users[source.slot] == 1 and not self._keeps(source, room):
            self.recurrent.take_over(allocation, source)
        else:
            allocation.slot = self._take_slot()
        return grant

    def _keeps(self, source: Snapshot, room: int) -> bool:
        """Whether a snapshot is worth a second slot, for the only request that is about to read it."""
        return room > 1 and self._evict_for(source.mark)

    def _take_slot(self) -> int:
        """Takes a slot that a request cannot do without. There must be room."""
        assert self.recurrent is not None
        while not self._evict_for(Mark.SHARED):
            ensure(self.recurrent.revoke(self._allocations), "a slot counted as available cannot be freed")
        return self._slots.take()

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

    def _evict_for(self, mark: Mark) -> bool:
        """Evicts until a slot can be taken, if a snapshot of this kind is worth that."""
        assert self.recurrent is not None
        slots, pages = self._slots, self.attention.pool
        if not slots.available or pages.available < (len(slots.users) + 1) * slots.state_pages:
            return False
        while not slots.can_take:
            if slots.free and mark is not Mark.SPARE:
                self._free_pages(self.attention, slots.state_pages - pages.free)
                continue
            victim = self.recurrent.snapshots.victim()
            if victim is None or (mark is Mark.SPARE and not victim.superseded):
                return False
            self.recurrent.forget(victim.node)
        return True

    def _free_pages(self, group: PagedGroup, pages: int) -> None:
        """Takes one step towards `pages` more free pages."""
        states = self.recurrent if group is self.attention and self.layout.state_pages else None
        if states and self._slots.free_idle():
            return
        victim, lowest = states and states.snapshots.victim(), self._leaves.lowest()
        if states and victim and (victim.superseded or lowest is None):
            states.forget(victim.node)
        elif lowest:
            self._evict(lowest[0], pages)
        elif not self._drop_duplicates():
            ensure(states and states.revoke(self._allocations), "pages counted as available cannot be freed")

    def _evict(self, leaf: Node, pages: int) -> None:
        """Evicts up to `pages` from the end of a leaf."""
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

    def _drop_duplicates(self) -> bool:
        """Frees the tree's second copies of running requests' pages, for when no leaf can be evicted."""
        before = sum(group.pool.free for group in self.paged)
        for allocation, group in itertools.product(self._allocations, self.paged):
            if allocation.tip:
                group.publish(allocation, since=0)
        return sum(group.pool.free for group in self.paged) > before
