"""The engine behind asyncio streams."""

import asyncio
import contextlib
import copy
import dataclasses
import functools
import os
import uuid
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from typing import Any, Self

from hybridserve.engine.output_processor import with_lists
from hybridserve.engine.request import Request
from hybridserve.engine.thread import EngineThread
from hybridserve.errors import EngineDeadError
from hybridserve.options import EngineArgs, EngineOptions, with_signature_of
from hybridserve.outputs import RequestOutput, Stats
from hybridserve.sampling_params import SamplingParams
from hybridserve.setup.startup import start
from hybridserve.text.input_processor import InputProcessor, Prompt


class AsyncLLM:
    """Takes the arguments of `LLM`. Each output of a stream holds the whole reply so far.

    A slow reader gets the latest output and skips those between. Closing a stream, or cancelling the
    task that reads it, aborts its request.
    """

    @with_signature_of(EngineArgs)
    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._engine, self._input_processor = start(model, EngineOptions.from_keywords(options))
        self._thread = EngineThread(self._engine)
        self._async = AsyncEngine(self._thread, self._input_processor)
        self._preparing: dict[str, asyncio.Event] = {}  # requests that the engine has yet to hear of

    def generate(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None, request_id: str | None = None
    ) -> AsyncGenerator[RequestOutput]:
        prepare = functools.partial(self._input_processor.from_prompt, prompt=prompt)
        params = self._input_processor.default_params() if sampling_params is None else sampling_params
        return self._stream(prepare, params, request_id)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
    ) -> AsyncGenerator[RequestOutput]:
        prepare = functools.partial(
            self._input_processor.from_chat,
            messages=messages,
            tools=tools,
            template_kwargs=chat_template_kwargs,
            salt=cache_salt,
        )
        params = (
            self._input_processor.default_params(max_tokens=None)
            if sampling_params is None
            else sampling_params
        )
        return self._stream(prepare, params, request_id)

    async def abort(self, request_id: str) -> None:
        """Ends the request's stream with the finish reason "abort". An unknown id is ignored."""
        if started := self._preparing.get(request_id):
            await started.wait()
        await asyncio.wrap_future(self._thread.abort([request_id]))

    def get_default_sampling_params(self) -> SamplingParams:
        """A new `SamplingParams` with the checkpoint's values, to change and pass."""
        return self._input_processor.default_params()

    def get_tokenizer(self) -> Any | None:
        return self._input_processor.tokenizer_for_users

    def stats(self) -> Stats:
        return self._engine.stats()

    async def warm_up(self) -> None:
        await asyncio.wrap_future(self._thread.call(self._engine.warm_up))

    async def reset_prefix_cache(self) -> None:
        await asyncio.wrap_future(self._thread.call(self._engine.reset_prefix_cache))

    def close(self) -> None:
        self._thread.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _stream(
        self, prepare: Callable[..., Request], params: SamplingParams, request_id: str | None
    ) -> AsyncGenerator[RequestOutput]:
        request_id, params = request_id or uuid.uuid4().hex, self._async.seeded(params)
        self._preparing[request_id] = started = asyncio.Event()
        async with contextlib.AsyncExitStack() as stack:
            try:
                request = await asyncio.to_thread(prepare, request_id, params=params)
                batch = await stack.enter_async_context(self._async.run([request], streams=True))
            finally:
                self._preparing.pop(request_id, None)
                started.set()
            reader = self._input_processor.reader(request)
            async for outputs in batch:
                yield with_lists(reader.read(outputs[0]))


type _Arrival = tuple[OutputStream, RequestOutput | Exception]


class OutputStream:
    """Requests that run together. Yields the newest output, by index, of each one that has advanced."""

    def __init__(self, requests: list[Request], on_end: Callable[[RequestOutput], None] | None) -> None:
        self.unfinished = {request.id: index for index, request in enumerate(requests)}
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
            raise EngineDeadError(f"The engine has stopped: {self._error}") from self._error
        self._fresh.clear()
        latest, self._latest = self._latest, {}
        return latest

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
        batch, loop = OutputStream(requests, on_end), asyncio.get_running_loop()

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


def engine_of(llm: AsyncLLM) -> AsyncEngine:
    """For the server, which checks all of a call's requests before it starts any."""
    return llm._async
