"""Carries requests from an event loop to the engine's thread, and their outputs back."""

import asyncio
import contextlib
import copy
import dataclasses
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from typing import Self

from hybridserve.engine.request import Request
from hybridserve.engine.thread import EngineThread
from hybridserve.outputs import RequestOutput
from hybridserve.sampling_params import SamplingParams
from hybridserve.text.input_processor import InputProcessor

type _Arrival = tuple[OutputStream, RequestOutput | Exception]


class OutputStream:
    """Requests that run together. Yields the newest output, by index, of each one that has advanced."""

    def __init__(
        self,
        requests: list[Request],
        input_processor: InputProcessor,
        on_end: Callable[[RequestOutput], None] | None,
    ) -> None:
        self.unfinished = {request.id: index for index, request in enumerate(requests)}
        self._readers = [input_processor.reader(request) for request in requests]
        self._on_end = on_end
        self._latest: dict[int, RequestOutput] = {}
        self._error: Exception | None = None
        self._fresh = asyncio.Event()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> dict[int, RequestOutput]:
        if not (self.unfinished or self._latest):
            raise StopAsyncIteration
        await self._fresh.wait()
        if self._error:
            raise RuntimeError(f"The engine has stopped: {self._error}") from self._error
        self._fresh.clear()
        latest, self._latest = self._latest, {}
        return {index: self._readers[index].read(output) for index, output in latest.items()}

    def put(self, value: RequestOutput | Exception) -> None:
        self._fresh.set()
        if isinstance(value, Exception):
            self._error = value
            return
        self._latest[self.unfinished[value.request_id]] = value
        if value.finished:
            del self.unfinished[value.request_id]
            if self._on_end:
                self._on_end(value)


class AsyncEngine:
    def __init__(self, thread: EngineThread, input_processor: InputProcessor) -> None:
        self.thread, self.input_processor = thread, input_processor
        self._arrivals: dict[asyncio.AbstractEventLoop, list[_Arrival]] = defaultdict(list)

    def seeded(self, params: SamplingParams) -> SamplingParams:
        """Draws the engine's next seed now, since worker threads would reach it in any order."""
        if isinstance(params, SamplingParams) and params.seed is None:
            params = copy.copy(params)
            params.seed = self.input_processor.seeds.getrandbits(64)
        return params

    @contextlib.asynccontextmanager
    async def run(
        self, requests: list[Request], *, streams: bool, on_end: Callable[[RequestOutput], None] | None = None
    ) -> AsyncIterator[OutputStream]:
        """Leaving aborts what is unfinished. `on_end` gets each request's last output even then."""
        requests = [dataclasses.replace(request, streams=streams) for request in requests]
        batch, loop = OutputStream(requests, self.input_processor, on_end), asyncio.get_running_loop()

        def listener(value: RequestOutput | Exception) -> None:
            if not self._arrivals:
                self.thread.defer(self._hand_over)
            self._arrivals[loop].append((batch, value))

        try:
            await asyncio.wrap_future(self.thread.submit(requests, listener))
            yield batch
        finally:
            if batch.unfinished:
                self.thread.abort(list(batch.unfinished), listener)

    def _hand_over(self) -> None:
        """Wakes a loop once a step. Waking it for each output would pass the GIL to and fro as often."""
        while self._arrivals:
            loop, arrivals = self._arrivals.popitem()
            with contextlib.suppress(RuntimeError):  # a reader whose loop has closed must not stop the engine
                loop.call_soon_threadsafe(_put_all, arrivals)


def _put_all(arrivals: list[_Arrival]) -> None:
    for batch, value in arrivals:
        batch.put(value)
