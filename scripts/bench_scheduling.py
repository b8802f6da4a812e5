"""Simulates coding agents that use the real scheduler and cache at once, beside first come, first served.

Usage: python -m scripts.bench_scheduling TRACE [--users N ...] [--requests N]

TRACE holds conversations in the format of WEKA's kv-cache-tester. There is no device: the sizes are
Qwen3.5-4B's, and a step takes the time of an H100's roofline. A user's pause starts when a reply ends.
"""

import argparse
import contextlib
import dataclasses
import heapq
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any
from unittest import mock

from hybridserve.cache.allocation import SnapshotHints
from hybridserve.cache.coordinator import CacheLayout, Coordinator
from hybridserve.engine import waiting
from hybridserve.engine.budget import TokenBudget
from hybridserve.engine.request import Sequence
from hybridserve.engine.scheduler import ScheduledStep, Scheduler
from hybridserve.runner.batch import Sampling, StepResult
from hybridserve.tools.bench.replay.files import read_records

PAGE, PAGE_BYTES, STATE_PAGES, CACHE_BYTES = 16, 512 << 10, 98, 56 << 30
MAX_ROWS, MAX_TOKENS, BLOCK = 256, 8192, 64
WEIGHTS_SECONDS, ROW_SECONDS, CONTEXT_SECONDS, PREFILL_SECONDS = 2.5e-3, 3e-5, 1e-8, 16e-6
"""For a step, for each of its rows, for each token of their contexts, and for each token that it prefills."""
SHORTEST_PAUSE, LONGEST_PAUSE = 0.1, 300
HEADER = (
    "| Users | Order | Tokens prefilled for each new one | Requests a minute "
    "| First token: median, s | 99th percentile | Longest |\n| --- | --- |" + " ---: |" * 5
)

type Conversation = list[dict[str, Any]]


@dataclasses.dataclass
class Turn:
    conversation: int
    index: int
    sent: float


class Agents:
    """Users who each wait for a reply, pause and ask again. At a conversation's end they take the next."""

    def __init__(self, conversations: list[Conversation], users: int) -> None:
        self._conversations, self._unused = conversations, iter(range(users, len(conversations)))
        self.due = [(float(user), user, 0) for user in range(min(users, len(conversations)))]
        self._seen: dict[int, set[int]] = defaultdict(set)

    def ask(self, coordinator: Coordinator) -> tuple[Sequence, Turn]:
        sent, conversation, index = heapq.heappop(self.due)
        request, tokens = self._conversations[conversation][index], list[int]()
        for block in request["hash_ids"]:
            tokens += [block * len(self._conversations) + conversation] * BLOCK  # hashes are local
        sampling = Sampling(prompt_length=len(tokens), max_length=len(tokens) + max(request["out"], 1))
        marks = coordinator.marks_for(len(tokens), SnapshotHints())
        return Sequence("", tokens, sampling, marks), Turn(conversation, index, sent)

    def new_tokens(self, turn: Turn) -> int:
        seen, blocks = self._seen[turn.conversation], self._conversations[turn.conversation][turn.index]
        known = len(seen)
        seen.update(blocks["hash_ids"])
        return (len(seen) - known) * BLOCK

    def answered(self, turn: Turn, now: float) -> None:
        this, *later = self._conversations[turn.conversation][turn.index :]
        if later:
            pause = min(max(later[0]["t"] - this["t"], SHORTEST_PAUSE), LONGEST_PAUSE)
            heapq.heappush(self.due, (now + pause, turn.conversation, turn.index + 1))
        elif (following := next(self._unused, None)) is not None:
            heapq.heappush(self.due, (now + 1, following, 0))


def seconds_of(step: ScheduledStep, prefilled: int) -> float:
    rows = sum(ROW_SECONDS + CONTEXT_SECONDS * advance.end for advance in step.rows.values())
    return WEIGHTS_SECONDS + rows + PREFILL_SECONDS * prefilled


def simulate(agents: Agents, requests: int) -> list[str]:
    """Runs until that many requests have ended, and returns the table's figures."""
    pages = CACHE_BYTES // PAGE_BYTES
    coordinator = Coordinator(CacheLayout(pages, PAGE, pages // STATE_PAGES, state_pages=STATE_PAGES))
    scheduler, turns = Scheduler(coordinator, MAX_ROWS, MAX_TOKENS), dict[Sequence, Turn]()
    now, prefilled, new, ended, waits = 0.0, 0, 0, 0, list[float]()
    while ended < requests and (agents.due or turns):
        now = now if turns else max(now, agents.due[0][0])
        while agents.due and agents.due[0][0] <= now:
            sequence, turns[sequence] = agents.ask(coordinator)
            scheduler.add(sequence)
        step = scheduler.schedule()
        assert step is not None
        tokens = sum(len(row.tokens) for row in step.batch.prefills)
        now, prefilled = now + seconds_of(step, tokens), prefilled + tokens
        result = StepResult({sequence.request_slot: [-1] for sequence in step.rows}, {}, {}, {})
        for sequence in scheduler.complete(step, result):
            if len(sequence.tokens) == sequence.sampling.prompt_length + 1:
                waits.append(now - turns[sequence].sent)
                new += agents.new_tokens(turns[sequence])
            if sequence.finish_reason:
                agents.answered(turns.pop(sequence), now)
                ended += 1
    first_tokens = (
        statistics.median(waits),
        statistics.quantiles(waits, n=100, method="inclusive")[-1],
        max(waits),
    )
    return [f"{prefilled / new:.2f}", f"{60 * ended / now:.0f}", *(f"{wait:.1f}" for wait in first_tokens)]


def first_come_first_served() -> contextlib.ExitStack:
    """While it is open, no request passes another."""
    stack = contextlib.ExitStack()
    stack.enter_context(mock.patch.object(waiting, "MAX_PASSES", 0))
    stack.enter_context(mock.patch.object(TokenBudget, "_offer", lambda *_: None))
    return stack


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trace", type=Path, help="a file, a folder or an archive")
    parser.add_argument("--users", type=int, nargs="+", default=[32, 64, 96])
    parser.add_argument("--requests", type=int, default=2000)
    args = parser.parse_args()
    recorded = (record.value["requests"] for record in read_records(args.trace))
    conversations = [asked for each in recorded if (asked := [r for r in each if r.get("hash_ids")])]
    print(HEADER)
    for users in args.users:
        for order, context in ("Arrival", first_come_first_served), ("Cached first", contextlib.nullcontext):
            with context():
                figures = simulate(Agents(conversations, users), args.requests)
            print(f"| {users} | {order} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
