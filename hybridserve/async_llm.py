"""The engine behind asyncio streams."""

import asyncio
import contextlib
import functools
import os
import uuid
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from typing import Any, Self

from hybridserve.engine.output_processor import with_lists
from hybridserve.engine.request import Request
from hybridserve.engine.thread import AsyncEngine, EngineThread
from hybridserve.options import EngineOptions
from hybridserve.outputs import RequestOutput, Stats
from hybridserve.sampling_params import SamplingParams
from hybridserve.setup.startup import start
from hybridserve.text.input_processor import Prompt


class AsyncLLM:
    """Takes the arguments of `LLM`. Each output of a stream holds the whole reply so far.

    A slow reader gets the latest output and skips those between. Closing a stream, or cancelling the
    task that reads it, aborts its request.
    """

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
            async for outputs in batch:
                yield with_lists(outputs[0])


def engine_of(llm: AsyncLLM) -> AsyncEngine:
    """For the server, which checks all of a call's requests before it starts any."""
    return llm._async
