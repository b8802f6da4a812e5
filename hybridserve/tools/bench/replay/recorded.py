"""Makes a trace from recorded traffic: it finds the prefixes that prompts share, and orders the requests."""

import dataclasses
import heapq
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import NamedTuple

from hybridserve.cache.allocation import SnapshotHints
from hybridserve.cache.tree import common_length
from hybridserve.tools.bench.replay import formats
from hybridserve.tools.bench.replay.files import Record, read_records
from hybridserve.tools.bench.replay.trace import Arrival, Text, TokenRun, Trace, WorkingSet
from hybridserve.tools.bench.replay.yardsticks import next_uses
from hybridserve.utils.console import log

USERS = 16
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 300
"""In seconds. A user who leaves for the night would otherwise stop counting as one."""


@dataclasses.dataclass(eq=False, slots=True)
class _Node:
    """A run of blocks in a radix tree. Any prompt has all of it or none."""

    parent: "_Node | None"
    blocks: list[Hashable]
    end: int
    """In tokens."""
    children: dict[Hashable, "_Node"] = dataclasses.field(default_factory=dict)


class _Request(NamedTuple):
    time: float
    last: _Node


def read_trace(path: Path, users: int | None = None) -> Trace:
    """Conversations are shared among `users`. Mooncake's requests keep the order of their timestamps."""
    recordings, kind = _read(path)
    if kind.is_conversation:
        if users and users > len(recordings):
            count = len(recordings)
            log.warning(f"{path} has only {count:,} conversations, so --users is lowered to {count}.")
        users = min(users or USERS, len(recordings))
        ordered = list(_by_users(recordings, users))
    else:
        if users:
            log.warning(f"--users has no effect on {path}: a Mooncake trace is replayed in its own order.")
        requests = sorted(itertools.chain(*recordings), key=lambda request: request.time)
        ordered, users = list(enumerate(requests)), None

    runs: dict[_Node, TokenRun] = {}
    arrivals = [
        Arrival(conversation, _text(request.last, runs), hints=_hints(request.last.end, kind.block))
        for conversation, request in ordered
        if request.last.end
    ]
    if empty := len(ordered) - len(arrivals):
        log.warning(f"Leaving out the requests in {path} that have no hashes: {empty:,} of {len(ordered):,}.")
    return Trace(str(path), arrivals, _working_set(arrivals), recorded=True, block=kind.block, users=users)


def _read(path: Path) -> tuple[list[list[_Request]], formats.Recording]:
    """Returns each record's requests, in the order of the files' names, and the first record as a sample."""
    roots: dict[Hashable, _Node] = defaultdict(lambda: _Node(None, [], 0))
    files: dict[str, list[list[_Request]]] = defaultdict(list)
    first: tuple[Record, formats.Recording] | None = None
    for number, record in enumerate(read_records(path)):
        recording = formats.parse(record, number)
        first = first or (record, recording)
        if _describe(recording) != _describe(first[1]):
            raise ValueError(
                f"{record.place()} has {_describe(recording)}, but {first[0].place()} has "
                f"{_describe(first[1])}; give each its own --trace."
            )
        root, block = roots[recording.scope], recording.block
        if requests := [_Request(prompt.time, _insert(root, prompt, block)) for prompt in recording.prompts]:
            files[record.file].append(requests)
    if first is None or not any(root.children for root in roots.values()):
        raise ValueError(f"{path} holds no requests with hashes.")
    if len(files) > 1:
        log.info(f"Read {len(files):,} files in {path}.")
    return [requests for name in sorted(files, key=_natural) for requests in files[name]], first[1]


def _describe(recording: formats.Recording) -> str:
    if recording.is_conversation:
        return f"a conversation in blocks of {recording.block:,} tokens"
    return "a Mooncake request"


def _natural(name: str) -> list[str]:
    """Sorts 9.json before 10.json."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _insert(root: _Node, prompt: formats.Prompt, block: int) -> _Node:
    """Returns the node at which the prompt ends. It goes on ending there, whatever is inserted later."""
    blocks: list[Hashable] = list(prompt.hashes)
    if prompt.length % block:
        blocks[-1] = blocks[-1], prompt.length  # part of a block equals only the same part
    node, at = root, 0
    while at < len(blocks):
        if (child := node.children.get(blocks[at])) is None:
            child = node.children[blocks[at]] = _Node(node, blocks[at:], prompt.length)
        elif (shared := common_length(child.blocks, blocks[at : at + len(child.blocks)])) < len(child.blocks):
            upper = node.children[blocks[at]] = _Node(node, child.blocks[:shared], (at + shared) * block)
            child.parent, child.blocks = upper, child.blocks[shared:]
            upper.children[child.blocks[0]], child = child, upper
        node, at = child, at + len(child.blocks)
    return node


def _text(node: _Node, runs: dict[_Node, TokenRun]) -> Text:
    text = []
    while node.parent:
        if node not in runs:
            runs[node] = TokenRun(len(runs), node.end - node.parent.end)
        text.append(runs[node])
        node = node.parent
    return tuple(reversed(text))


def _hints(length: int, block: int) -> SnapshotHints:
    """A prompt is replayed as raw tokens, with no hints, unless its last hash is of part of a block.

    The next turn fills that block and so changes its hash, which hides that it shares those tokens. The
    snapshot that the engine would take where that turn resumes moves back to the last whole block with it.
    """
    return SnapshotHints(next_user=length - length % block) if length % block else SnapshotHints()


def _by_users(conversations: list[list[_Request]], users: int) -> Iterator[tuple[int, _Request]]:
    """Users start a second apart and keep the recorded pauses. Each then takes the next conversation."""
    due, following = [(float(user), user, 0) for user in range(users)], users
    while due:
        now, number, turn = heapq.heappop(due)
        requests = conversations[number]
        yield number, requests[turn]
        if turn + 1 < len(requests):
            pause = min(max(requests[turn + 1].time - requests[turn].time, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            heapq.heappush(due, (now + pause, number, turn + 1))
        elif following < len(conversations):
            heapq.heappush(due, (now + 1, following, 0))
            following += 1


def _working_set(arrivals: list[Arrival]) -> WorkingSet:
    """The most tokens that later requests will use again, and the most requests that they are kept for."""
    waiting: Counter[int] = Counter()
    tokens, most = 0, WorkingSet(0, 0)
    for now, uses in enumerate(next_uses(arrivals)):
        tokens += sum(uses.values()) - waiting.pop(now, 0)
        waiting.update(uses)
        most = WorkingSet(max(most.tokens, tokens), max(most.states, len(waiting)))
    return most
