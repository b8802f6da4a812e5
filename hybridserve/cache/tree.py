"""A radix tree of the token sequences that have been computed. Groups hang their data on its nodes."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple


def stand_in(digest: bytes) -> int:
    """The token that the cache sees for an image's placeholder. It is negative, so it equals no real id."""
    return ~int.from_bytes(digest)


@dataclasses.dataclass(frozen=True)
class Namespace:
    """Everything but the tokens on which cached data depends. Namespaces share nothing."""

    salt: str | None = None
    adapter: str | None = None
    """A hash of the LoRA adapter's content."""


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    parent: "Node | None"
    key: int | Namespace
    """Its key among its parent's children: its first token, or its namespace just below the root."""
    start: int
    tokens: list[int]
    children: dict[int | Namespace, "Node"] = dataclasses.field(default_factory=dict)
    pins: int = 0
    """How many running requests have published up to exactly here."""
    last_used: int = 0
    left_behind: bool = False
    """Whether its conversation has since forked from an earlier place."""
    forked_from: tuple[int | Namespace, ...] = ()
    """The keys of the children that were left behind here."""
    shared: bool = False
    """Whether several conversations are known to part here."""

    @property
    def is_idle_leaf(self) -> bool:
        return not (self.children or self.pins)

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def lineage(self) -> Iterator["Node"]:
        """This node and its ancestors, as far as they hold tokens."""
        node: Node | None = self
        while node and node.tokens:
            yield node
            node = node.parent


class Path(NamedTuple):
    """The nodes along a sequence. It may leave the last one part-way, at `length`."""

    nodes: list[Node]
    length: int


def common_length(a: Sequence[object], b: Sequence[object]) -> int:
    """The length of the longest shared prefix, found by comparing slices, which is quick."""
    low, high = 0, min(len(a), len(b))
    if a[:high] == b[:high]:
        return high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle)
    return low


class PrefixTree:
    def __init__(self, on_split: Callable[[Node, Node], None]) -> None:
        self.root = Node(None, Namespace(), 0, [])
        self._on_split = on_split

    def match(self, namespace: Namespace, tokens: list[int], limit: int) -> Path:
        base = self.root.children.get(namespace)
        return self._descend(base, tokens, limit) if base else Path([], 0)

    def base(self, namespace: Namespace) -> Node:
        """The empty prefix of a namespace."""
        return self.root.children.setdefault(namespace, Node(self.root, namespace, 0, []))

    def node_at(self, origin: Node, tokens: list[int], end: int) -> Node:
        """The node that ends at `tokens[:end]`, made if need be. `origin` is a prefix of those tokens."""
        path = self._descend(origin, tokens, end)
        node = path.nodes[-1] if path.nodes else origin
        if path.length < node.end:
            node = self._split(node, path.length)
        if node.end == end:
            return node
        leaf = node.children[tokens[node.end]] = Node(
            node, tokens[node.end], node.end, tokens[node.end : end]
        )
        return leaf

    def fork(self, path: Path, tokens: list[int]) -> Node | None:
        """The node, made if need be, at whose end `tokens` turn away from all that follows their `path`."""
        if not path.nodes or path.length >= len(tokens):
            return None
        last, token = path.nodes[-1], tokens[path.length]
        if path.length < last.end:
            return None if last.tokens[path.length - last.start] == token else self._split(last, path.length)
        return last if last.children and token not in last.children else None

    def remove(self, leaf: Node) -> Node:
        """Returns its parent."""
        parent = leaf.parent
        assert parent is not None and not leaf.children
        del parent.children[leaf.key]
        parent.last_used = max(parent.last_used, leaf.last_used)
        return parent

    def join(self, upper: Node, lower: Node) -> None:
        """Undoes a split: `lower`, the only child of `upper`, takes its place and its tokens."""
        assert upper.parent is not None
        upper.tokens += lower.tokens
        lower.parent, lower.key, lower.start, lower.tokens = (
            upper.parent,
            upper.key,
            upper.start,
            upper.tokens,
        )
        upper.parent.children[upper.key] = lower

    def nodes(self) -> Iterator[Node]:
        stack = list(self.root.children.values())
        while stack:
            yield (node := stack.pop())
            stack.extend(node.children.values())

    def _descend(self, node: Node, tokens: list[int], limit: int) -> Path:
        nodes, length = [], node.end
        while length == node.end and length < limit and (child := node.children.get(tokens[length])):
            nodes.append(node := child)
            length += common_length(node.tokens, tokens[length : min(node.end, limit)])
        return Path(nodes, length)

    def _split(self, lower: Node, position: int) -> Node:
        """Returns the new upper half. The old node keeps its end, and so its pins and its snapshot."""
        assert lower.parent is not None
        cut = position - lower.start
        upper = Node(lower.parent, lower.key, lower.start, lower.tokens[:cut])
        upper.last_used, upper.left_behind = lower.last_used, lower.left_behind
        lower.parent.children[upper.key] = upper
        del lower.tokens[:cut]
        lower.parent, lower.key, lower.start = upper, lower.tokens[0], position
        upper.children[lower.key] = lower
        self._on_split(upper, lower)
        return upper
