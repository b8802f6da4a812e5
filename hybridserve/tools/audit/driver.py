"""Runs a case on the engine under test, step by step, so that arrivals and preemptions are repeatable."""

import dataclasses
import time
from collections import deque
from typing import Any

from hybridserve.engine.core import Engine
from hybridserve.engine.request import Request
from hybridserve.outputs import RequestOutput
from hybridserve.text.input_processor import InputProcessor
from hybridserve.tools.audit.cases import Answer, Attempt, Case, CaseRequest, EngineFailure, Kind

_STEPS_PER_TOKEN = 8
"""The limit beyond which the engine has hung. It is far more than any schedule takes."""


@dataclasses.dataclass
class CaseResult:
    """What happened when a case ran."""

    case: Case
    attempts: list[Attempt] = dataclasses.field(default_factory=list)
    left_out: int = 0
    """How many requests the engine's limits or its chat template refused."""
    preemptions: int = 0
    accepted: int = 0
    rejected: int = 0
    failure: EngineFailure | None = None


def run_case(
    case: Case, engine: Engine, input_processor: InputProcessor, storage_timeout: float
) -> CaseResult:
    result, before = CaseResult(case), engine.stats()
    try:
        _CaseDriver(result, engine, input_processor, storage_timeout).run()
    except Exception as error:  # whatever the engine raises is a finding
        result.failure = EngineFailure.caused_by(error)
    after = engine.stats()
    result.preemptions = after.preemptions - before.preemptions
    result.accepted = after.accepted_tokens - before.accepted_tokens
    result.rejected = after.draft_tokens - before.draft_tokens - result.accepted
    return result


def step_allowance(request: Request) -> int:
    return _STEPS_PER_TOKEN * request.sampling.max_length


class _CaseDriver:
    def __init__(
        self, result: CaseResult, engine: Engine, input_processor: InputProcessor, storage_timeout: float
    ) -> None:
        self._result, self._engine, self._input_processor = result, engine, input_processor
        self._unsent = deque(enumerate(result.case.asks))
        self._outputs: dict[int, RequestOutput] = {}
        self._chats: dict[int, list[dict[str, Any]]] = {}
        self._step = self._last_arrival = self._deadline = 0
        self._storage_timeout, self._asks_storage = storage_timeout, False

    def run(self) -> None:
        engine, case = self._engine, self._result.case
        engine.forget_every_prefix()
        while self._send_due_requests():
            for scheduler in engine.schedulers:
                if self._step in case.preempt_at and scheduler.running:
                    scheduler.force_preemption()
            for output in engine.step():
                self._record(output)
            for coordinator in engine.coordinators:
                coordinator.check_invariants()
            self._await_storage()
            # With a store, requests that arrive at an idle engine spend a step on asking it.
            self._step += not self._asks_storage or any(scheduler.running for scheduler in engine.schedulers)
            self._asks_storage = False
            if self._step > self._deadline:
                raise EngineFailure(f"had not finished after {self._step:,} steps")
        if len(self._outputs) + self._result.left_out < len(case.asks):
            raise EngineFailure("went idle with a request unanswered")
        for group in (group for coordinator in engine.coordinators for group in coordinator.groups):
            if held := group.pool.size - group.pool.available:
                raise EngineFailure(f"still held {held} of the {group.name} pool's units when idle")

    def _await_storage(self) -> None:
        """Waits for reads between steps, so that a store's speed changes neither schedule nor deadline."""
        tiers, deadline = self._engine.tiers, time.monotonic() + self._storage_timeout
        while tiers and tiers.reader and tiers.reader.busy and time.monotonic() < deadline:
            tiers.await_storage()

    def _evict(self) -> None:
        self._engine.reset_prefix_cache()
        if self._engine.tiers and self._result.case.kind is Kind.STORAGE:
            self._engine.tiers.host.clear()

    def _send_due_requests(self) -> bool:
        """Adds the requests that are due at this step. Returns whether the engine has work."""
        while self._unsent:
            number, ask = self._unsent[0]
            if self._engine.has_work and (ask.delay is None or self._step < self._last_arrival + ask.delay):
                break
            self._unsent.popleft()
            self._last_arrival = self._step
            if ask.evicts:
                self._evict()
            if request := self._request(number, ask):
                self._deadline += step_allowance(request)
                self._engine.add(request)
                self._asks_storage = bool(self._engine.tiers and self._engine.tiers.reader)
            else:
                self._result.left_out += 1
        return self._engine.has_work

    def _request(self, number: int, ask: CaseRequest) -> Request | None:
        tokens, messages = ask.tokens, ask.messages
        if ask.continues is not None:
            if (earlier := self._outputs.get(ask.continues)) is None:
                return None
            reply = earlier.outputs[0]
            tokens = [*earlier.prompt_token_ids, *reply.token_ids, *tokens]
            if messages:
                answer = {"role": "assistant", "content": reply.text}
                messages = [*self._chats[ask.continues], answer, *messages]
        self._chats[number] = messages
        try:
            if messages:
                return self._input_processor.from_chat(str(number), messages, ask.params)
            return self._input_processor.from_prompt(str(number), {"prompt_token_ids": tokens}, ask.params)
        except ValueError:
            return None

    def _record(self, output: RequestOutput) -> None:
        number, asks = int(output.request_id), self._result.case.asks
        self._outputs[number] = output
        sent = len(asks) - len(self._unsent)
        attempt = Attempt(number, output.prompt_token_ids, asks[number].params, Answer.of(output), sent)
        self._result.attempts.append(attempt)
