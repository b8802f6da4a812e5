"""Runs a job's rows with a bounded number in memory, and yields their records in the input's order."""

import dataclasses
import itertools
import queue
import random
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from hybridserve.engine.request import Request
from hybridserve.errors import engine_stopped
from hybridserve.llm import LLM
from hybridserve.outputs import RequestOutput
from hybridserve.sampling_params import SamplingParams
from hybridserve.server.errors import ApiError
from hybridserve.tools.batch.entries import InputRow
from hybridserve.tools.batch.rows import CallRow, PromptRow

_REPLIES_PER_SLOT = 4
"""The most replies in the engine. The waiting ones keep its slots full while more rows are tokenised."""
_ROWS_PER_SLOT = 16
"""The most rows started and not yet yielded, which bounds how far short replies run ahead of a long one."""


@dataclasses.dataclass
class _Started:
    index: int
    row: PromptRow | CallRow
    requests: list[Request] = dataclasses.field(default_factory=list)
    outputs: dict[str, RequestOutput] = dataclasses.field(default_factory=dict)
    refusal: Exception | None = None

    @property
    def finished(self) -> bool:
        return len(self.outputs) == len(self.requests)


class BatchLLM(LLM):
    def __init__(self, model: str, **options: Any) -> None:
        super().__init__(model, **options)
        self._model, self._seed = model, options.get("seed", 0)

    def records(
        self, entries: Iterable[InputRow], defaults: SamplingParams, *, as_chat: bool, skip: int = 0
    ) -> Iterator[tuple[InputRow, dict[str, Any]]]:
        """Yields each row's record, from row `skip` on. A row that fails gets an "error" field."""

        def row_for(entry: InputRow) -> PromptRow | CallRow:
            return CallRow(entry, self._model) if entry.is_call else PromptRow(entry, defaults, as_chat)

        # One draw for every row, so that a row's seed depends on its index alone.
        draws = random.Random(self._seed)
        seeded = ((index, entry, draws.getrandbits(64)) for index, entry in enumerate(entries))
        return self._in_order(
            self._start(index, row_for(entry), seed)
            for index, entry, seed in itertools.islice(seeded, skip, None)
        )

    def _start(self, index: int, row: PromptRow | CallRow, seed: int) -> _Started:
        try:
            return _Started(index, row, row.requests(self._input_processor, str(next(self._ids)), seed))
        except (ValueError, ApiError) as error:
            return _Started(index, row, refusal=error.with_traceback(None))
        except Exception as error:  # the engine has not seen the row, and every resume would stop at it again
            return _Started(index, row, refusal=ValueError(f"This row cannot be read ({error!r})."))

    def _in_order(self, upcoming: Iterator[_Started]) -> Iterator[tuple[InputRow, dict[str, Any]]]:
        request_slots = self._engine.executor.sizes.buckets.max_rows * len(self._engine.schedulers)
        arrivals: queue.SimpleQueue[RequestOutput | Exception] = queue.SimpleQueue()
        window: deque[_Started] = deque()
        in_engine: dict[str, tuple[_Started, int]] = {}
        replies = 0
        while True:
            fresh: list[Request] = []
            while (
                replies < _REPLIES_PER_SLOT * request_slots and len(window) < _ROWS_PER_SLOT * request_slots
            ):
                if (started := next(upcoming, None)) is None:
                    break
                window.append(started)
                fresh += started.requests
                in_engine |= {request.id: (started, request.params.n) for request in started.requests}
                replies += sum(request.params.n for request in started.requests)
            if not window:
                return
            if fresh:
                self._thread.submit(fresh, arrivals.put).result()
            while not (window[0].finished and arrivals.empty()):
                if isinstance(output := arrivals.get(), Exception):
                    yield from self._finished(window)
                    raise engine_stopped(output) from output
                started, samples = in_engine.pop(output.request_id)
                started.outputs[output.request_id] = output
                replies -= samples
                if arrivals.empty():
                    break
            yield from self._finished(window)

    def _finished(self, window: deque[_Started]) -> Iterator[tuple[InputRow, dict[str, Any]]]:
        while window and window[0].finished:
            started = window.popleft()
            yield started.row.entry, {"index": started.index, **self._record(started)}

    def _record(self, started: _Started) -> dict[str, Any]:
        if started.refusal:
            return started.row.refused(started.refusal)
        outputs = [started.outputs[request.id] for request in started.requests]
        record = started.row.answered(outputs)
        for reply in itertools.chain.from_iterable(output.outputs for output in outputs):
            if reply.finish_reason == "error":
                record["error"] = {"code": "reply_failed", "message": f"A reply failed: {reply.stop_reason}"}
        return record
