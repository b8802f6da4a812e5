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
from hybridserve.cache.eviction import Evictor
from hybridserve.cache.pages import PagedGroup, PagedSpec
from hybridserve.cache.pool import Placement, SlotPool, ensure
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


class Usage(NamedTuple):
    """A group's pages or state slots. The main group's pages count those that store states."""

    size: int
    used: int
    """By running requests."""
    cached: int
    """Held by the prefix tree alone."""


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
        self.tree = PrefixTree(on_split=self._split)
        self._evictor = Evictor(self.tree, self.paged, self._slots)
        self._ranking = self._evictor.ranking
        self.recurrent = StateGroup(self._slots, self._evictor, tiered=tiered) if layout.num_slots else None
        self.groups = [group for group in (*self.paged, self.recurrent) if group is not None]
        self.off_because: str | None = None
        if not enabled:
            self.off_because = "prefix caching is off"
        elif self.recurrent and mode == "none":
            self.off_because = 'mamba_cache_mode="none" keeps no recurrent states, so nothing is reused'
        self._spare_every = layout.page_size if mode == "all" else None
        self._allocations: dict[Allocation, None] = {}  # an ordered set, so that runs repeat

    @property
    def free_pages(self) -> int:
        """The main group's pages that can be had with no eviction."""
        return self.attention.pool.free + self._slots.idle * self.layout.state_pages

    def usage(self) -> dict[str, Usage]:
        """By group. It reads only integers, so any thread may call it during a step."""
        found = {}
        for group in self.groups:
            size, used, free = group.pool.size, len(group.pool.users), group.pool.free
            if group is self.attention:
                used, free = used + len(self._slots.users) * self.layout.state_pages, self.free_pages
            found[group.name] = Usage(size, used, max(size - used - free, 0))
        return found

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
            self.recurrent.add(allocation, allocation.slot, Mark.TURN)
        self._close(allocation, Mark.TURN)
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
        can_wait = self.recurrent if self._allocations else None
        if room < (can_wait.slots_wanted(match.path, position, marks) if can_wait else 1):
            return None

        if (fork := match.report.group_hits[self.attention.name]) > position:
            marks.add_fork(fork, position, page_size)
        branch = self.tree.fork(match.path, tokens)
        self._ranking.tick(match.path, branch, marks)
        allocation = self._open(namespace, tokens, marks, cached, position)
        if allocation.tip:
            self._ranking.record_arrival(allocation, branch)
        state = self.recurrent.open(allocation, match.path, room_for_two=room > 1) if self.recurrent else None
        if self.recurrent and allocation.slot == NULL_SLOT:
            allocation.slot = self._take_slot()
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
        while not all(self._can_free(group, group.missing(allocation, length)) for group in self.paged):
            if allocation.shared_slot == NULL_SLOT or len(self._allocations) > 1:
                return False
            self._slots.release([allocation.shared_slot])  # since there is nobody else to preempt
            allocation.shared_slot = NULL_SLOT
        for group in self.paged:
            while (lacking := group.missing(allocation, length) - group.pool.free) > 0:
                if not self._evictor.free_pages(group, lacking, self._give_up):
                    self._reclaim()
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
        """Ends the planning of a step, and returns the slots that got new pages.

        They take effect after the step's commits and saves, which mean the old pages, and before its loads.
        """
        if self.recurrent:
            self.recurrent.finish_planning()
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
            for group in self.paged:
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
        mark = Mark.TURN if preempted else allocation.marks.reply_end
        if self.recurrent and allocation.tip and allocation.written_slot == allocation.slot:
            self.recurrent.leave_state(allocation, mark)
            self._save(allocation, allocation.written, mark)
        elif self._tiered and not self.recurrent and allocation.tip:
            self._save_marked(allocation)
        self._close(allocation, mark)

    def reset(self) -> None:
        """Forgets every prefix. Running requests go on, and publish nothing more."""
        for allocation in self._allocations:
            self._move_tip(allocation, None)
        for node in self.tree.nodes():
            for group in self.groups:
                group.forget(node)
        self.tree.root.children.clear()
        self._ranking.clear()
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
            ensure(node.children or node.pins or node in self._ranking, "a leaf can never be evicted")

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
        slot, mark, _ = allocation.kept.pop(position)
        if allocation.tip and (ended or mark is not None):
            self._publish(allocation, position)
            mark = max(mark or Mark.SPARE, allocation.marks.reply_end if ended else Mark.SPARE)
            self.recurrent.add(allocation, slot, mark)
            if ended or position in allocation.marks.placed:
                self._save(allocation, position, mark)
            elif mark is Mark.FALLBACK:  # a long prompt has many, so the host tier lets them go first too
                self._save(allocation, position, Mark.SPARE)
        self.recurrent.pool.release([slot])

    def _save(self, allocation: Allocation, end: int, mark: Mark) -> None:
        """Queues the prefix up to `end` for the tiers. For a hybrid, `end` is the allocation's tip."""
        if self._tiered and allocation.tip and end:
            slot = self.recurrent.snapshots[allocation.tip].slot if self.recurrent else NULL_SLOT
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
        """How many more states fit, up to 2, if a request of `length` tokens resumed on these pages."""
        main, *others = (
            group.pool.available - group.demand(pages, position, length) - headroom
            for group, pages in cached.items()
        )
        if min([main, *others]) < 0:
            return 0
        if not self.recurrent:
            return 1  # its state takes nothing
        slots = self.layout.num_slots
        if self.layout.state_pages:
            slots = min(slots, main // self.layout.state_pages)
        if slots - len(self._slots.users) >= 2:  # the quicker test
            return 2
        return min(slots - self.recurrent.needed(self._allocations), 2)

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

    def _take_slot(self) -> int:
        """Takes a slot that a request cannot do without. There must be room."""
        while not self._evictor.make_slot(instead=self._give_up):
            self._reclaim()
        return self._slots.take()

    def _give_up(self, rival: Node) -> bool:
        return self.recurrent is not None and self.recurrent.give_up(rival)

    def _close(self, allocation: Allocation, ending: Mark) -> None:
        for group in self.groups:
            group.close(allocation)
        if allocation.tip:
            self._ranking.record_departure(allocation, ending)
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
        old, allocation.tip = allocation.tip, tip
        for node, change in (tip, 1), (old, -1):
            if node:
                node.pins += change
                node.last_used = self._ranking.now
                self._evictor.update(node)
        if tip and tip.parent and tip.parent is not old:  # it may have been a leaf
            self._evictor.update(tip.parent)

    def _reclaim(self) -> None:
        """Frees what running requests can do without, for when nothing can be evicted.

        That is a slot meant for a snapshot or else the tree's second copies of their pages.
        """
        if self.recurrent and self.recurrent.revoke(self._allocations):
            return
        before = sum(group.pool.free for group in self.paged)
        for allocation, group in itertools.product(self._allocations, self.paged):
            if allocation.tip:
                group.publish(allocation, since=0)
        ensure(sum(group.pool.free for group in self.paged) > before, "memory counted as available is held")
