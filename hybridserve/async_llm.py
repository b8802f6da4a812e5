"""`AsyncLLM`, the asyncio front end, and the bridge from the engine's thread to an event loop."""

import asyncio
import contextlib
import copy
import dataclasses
import functools
import os
import uuid
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Self

from hybridserve.engine.output_processor import changed_replies, with_lists
from hybridserve.engine.request import Request
from hybridserve.engine.thread import EngineThread
from hybridserve.errors import engine_stopped
from hybridserve.inputs import Prompt
from hybridserve.llm import BaseLLM, Change, Messages, Weights
from hybridserve.lora.request import LoRARequest
from hybridserve.options import EngineArgs, with_signature_of
from hybridserve.outputs import CompletionOutput, RequestOutput
from hybridserve.sampling_params import SamplingParams, with_tokenization
from hybridserve.setup.adapters import AdapterReader
from hybridserve.text.input_processor import InputProcessor
from hybridserve.text.template import with_ending


class AsyncLLM(BaseLLM):
    """A model whose replies are asyncio streams. It takes the same arguments as `LLM`.

    Each output holds the whole reply so far, so a slow reader gets the latest and skips those between.
    Closing a stream, or cancelling the task that reads it, aborts its request.
    """

    @with_signature_of(EngineArgs)
    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(model, **options)
        self._async = AsyncEngine(self._thread, self._input_processor, self._read_adapter)
        # Requests are prepared on worker threads, so calls would otherwise reach the engine in any order.
        self._unsent_requests, self._unsent_changes = _Unsent(), _Unsent()

    def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput]:
        """Streams the continuation of one prompt, which takes any of the forms in `LLM.generate`."""
        prepare = functools.partial(self._input_processor.from_prompt, prompt=prompt)
        params = with_tokenization(self._or_default(sampling_params), tokenization_kwargs)
        return self._stream(prepare, params, request_id, lora_request, priority)

    def chat(
        self,
        messages: Messages,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | os.PathLike[str] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput]:
        """Streams the reply to one chat. The arguments are as in `LLM.chat`."""
        prepare = functools.partial(
            self._input_processor.from_chat,
            messages=messages,
            tools=tools,
            template=chat_template,
            template_kwargs=with_ending(chat_template_kwargs, add_generation_prompt, continue_final_message),
            salt=cache_salt,
        )
        params = with_tokenization(self._or_default(sampling_params, chat=True), tokenization_kwargs)
        return self._stream(prepare, params, request_id, lora_request, priority)

    async def abort(self, request_id: str) -> None:
        """Ends the request's stream with the finish reason "abort". An unknown id is ignored."""
        await _all_sent(self._unsent_requests.calls(request_id))
        await asyncio.wrap_future(self._thread.abort([request_id]))

    async def warm_up(self) -> None:
        """Waits until every program is compiled, while requests go on."""
        compiling = await asyncio.wrap_future(self._thread.call(self._engine.executor.warm_up))
        await asyncio.gather(*map(asyncio.wrap_future, compiling))

    async def reset_prefix_cache(self) -> None:
        await asyncio.wrap_future(self._thread.call(self._engine.reset_prefix_cache))

    async def update_weights(self, weights: Weights) -> None:
        """As `LLM.update_weights`. Streams that are under way finish first, on the old weights."""
        await self._in_turn(self._updating(weights))

    async def sleep(self, level: int = 1) -> None:
        await self._in_turn(self._sleeping(level))

    async def wake_up(self, tags: Sequence[str] | None = None) -> None:
        await self._in_turn(self._waking(tags))

    async def is_sleeping(self) -> bool:
        return self._engine.is_sleeping

    async def _in_turn(self, change: Change) -> None:
        earlier = self._unsent_requests.calls() + self._unsent_changes.calls()
        with self._unsent_changes.sending():
            await _all_sent(earlier)
            done = change()
        await asyncio.wrap_future(done)

    async def _stream(
        self,
        prepare: Callable[..., Request],
        params: SamplingParams,
        request_id: str | None,
        lora_request: LoRARequest | None,
        priority: int,
    ) -> AsyncGenerator[RequestOutput]:
        request_id, params = request_id or uuid.uuid4().hex, self._async.seeded(params)
        earlier_changes = self._unsent_changes.calls()
        async with contextlib.AsyncExitStack() as stack:
            with self._unsent_requests.sending(request_id):
                request = await asyncio.to_thread(prepare, request_id, params=params)
                request = self._input_processor.with_priority(request, priority)
                if lora_request is not None:
                    adapter = await asyncio.to_thread(self._read_adapter, lora_request)
                    request = dataclasses.replace(request, adapter=adapter)
                await _all_sent(earlier_changes)
                stream = await stack.enter_async_context(self._async.run([request], streams=True))
            reader, earlier = self._input_processor.reader(request), list[CompletionOutput]()
            replies: dict[int, CompletionOutput] = {}
            async for outputs in stream:
                news = dataclasses.replace(outputs[0], outputs=changed_replies(outputs[0].outputs, earlier))
                output, earlier = with_lists(reader.read(news)), outputs[0].outputs
                replies |= {reply.index: reply for reply in output.outputs}
                output.outputs = list(replies.values())
                yield output


class _Unsent:
    """The calls of one kind that have begun, but have not reached the engine's thread."""

    def __init__(self) -> None:
        self._names: dict[Future[None], str | None] = {}

    def calls(self, name: str | None = None) -> list[Future[None]]:
        """A future for each, or for those with this name. It is done once the call is sent or has failed."""
        return [sent for sent, its_name in self._names.copy().items() if name in (None, its_name)]

    @contextlib.contextmanager
    def sending(self, name: str | None = None) -> Iterator[None]:
        sent = Future[None]()
        sent.set_running_or_notify_cancel()  # so that cancelling one waiter does not release the others
        self._names[sent] = name
        try:
            yield
        finally:
            del self._names[sent]
            sent.set_result(None)


async def _all_sent(calls: Iterable[Future[None]]) -> None:
    for sent in calls:
        await asyncio.wrap_future(sent)


type _Arrival = tuple[OutputStream, RequestOutput | Exception]


class OutputStream:
    """The outputs of requests submitted together. Each item maps a request's index to its newest output."""

    def __init__(self, requests: list[Request]) -> None:
        self.unfinished = {request.id: index for index, request in enumerate(requests)}
        self._latest: dict[int, RequestOutput] = {}
        self._error: Exception | None = None
        self._has_news = asyncio.Event()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> dict[int, RequestOutput]:
        if not (self.unfinished or self._latest):
            raise StopAsyncIteration
        await self._has_news.wait()
        if self._error:
            raise engine_stopped(self._error) from self._error
        self._has_news.clear()
        latest, self._latest = self._latest, {}
        return latest

    def put(self, value: RequestOutput | Exception) -> None:
        """Takes an output, or an error that ends the stream. Call it on the event loop."""
        self._has_news.set()
        if isinstance(value, Exception):
            self._error = value
            return
        self._latest[self.unfinished[value.request_id]] = value
        if value.finished:
            del self.unfinished[value.request_id]


class AsyncEngine:
    """Submits requests to the engine's thread, and carries their outputs to the caller's event loop."""

    def __init__(
        self, thread: EngineThread, input_processor: InputProcessor, read_adapter: AdapterReader
    ) -> None:
        self.thread, self.input_processor, self.read_adapter = thread, input_processor, read_adapter
        self._arrivals: dict[asyncio.AbstractEventLoop, list[_Arrival]] = defaultdict(list)

    def seeded(self, params: SamplingParams) -> SamplingParams:
        """Gives params with no seed the engine's next one. Worker threads would draw them in any order."""
        if isinstance(params, SamplingParams) and params.seed is None:
            params = copy.copy(params)
            params.seed = self.input_processor.seeds.getrandbits(64)
        return params

    @contextlib.asynccontextmanager
    async def run(
        self, requests: list[Request], *, streams: bool, arrived_at: float | None = None
    ) -> AsyncIterator[OutputStream]:
        """Runs the requests, and aborts any unfinished on exit."""
        requests = [
            dataclasses.replace(request, streams=streams, arrived_at=arrived_at) for request in requests
        ]
        stream, loop = OutputStream(requests), asyncio.get_running_loop()

        def listener(value: RequestOutput | Exception) -> None:
            if not self._arrivals:
                self.thread.defer(self._wake_loops)
            self._arrivals[loop].append((stream, value))

        try:
            await asyncio.wrap_future(self.thread.submit(requests, listener))
            yield stream
        finally:
            if stream.unfinished:
                self.thread.abort(list(stream.unfinished), listener)

    def _wake_loops(self) -> None:
        """Sends each loop all of a step's outputs at once, since every wake-up contends for the GIL."""
        while self._arrivals:
            loop, arrivals = self._arrivals.popitem()
            with contextlib.suppress(RuntimeError):  # a reader whose loop has closed must not stop the engine
                loop.call_soon_threadsafe(_put_all, arrivals)


def _put_all(arrivals: list[_Arrival]) -> None:
    for stream, value in arrivals:
        stream.put(value)


def engine_of(llm: AsyncLLM) -> AsyncEngine:
    """The server's way in. It makes and checks all of a call's requests itself, before it starts any."""
    return llm._async
