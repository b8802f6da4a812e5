"""The engine behind asyncio streams."""

import asyncio
import contextlib
import dataclasses
import os
import uuid
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from typing import Any, Self

from hybridserve.engine.intake import Prompt
from hybridserve.engine.request import Request
from hybridserve.engine.startup import start
from hybridserve.engine.thread import EngineThread
from hybridserve.options import EngineOptions
from hybridserve.outputs import RequestOutput, Stats
from hybridserve.sampling_params import SamplingParams


class AsyncLLM:
    """Takes the arguments of `LLM`. Each output of a stream holds the whole reply so far.

    A slow reader gets the latest output and skips those between. Closing a stream, or cancelling the
    task that reads it, aborts its request.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._engine, self._intake = start(model, EngineOptions.from_keywords(options))
        self._thread = EngineThread(self._engine)

    def generate(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None, request_id: str | None = None
    ) -> AsyncGenerator[RequestOutput]:
        params = sampling_params or SamplingParams()
        return self._stream(lambda id_: self._intake.from_prompt(id_, prompt, params), request_id)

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
        arguments = (
            messages,
            sampling_params or SamplingParams(max_tokens=None),
            tools,
            chat_template_kwargs,
            cache_salt,
        )
        return self._stream(lambda id_: self._intake.from_chat(id_, *arguments), request_id)

    async def abort(self, request_id: str) -> None:
        """Ends the request's stream with the finish reason "abort". An unknown id is ignored."""
        await asyncio.wrap_future(self._thread.abort([request_id]))

    def get_tokenizer(self) -> Any | None:
        return self._intake.tokenizer_for_users

    def stats(self) -> Stats:
        return self._engine.stats()

    async def warm_up(self) -> None:
        await asyncio.wrap_future(self._thread.call(self._engine.warm_up))

    async def reset_prefix_cache(self) -> None:
        await asyncio.wrap_future(self._thread.call(self._engine.coordinator.reset))

    def close(self) -> None:
        self._thread.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _stream(
        self, prepare: Callable[[str], Request], request_id: str | None
    ) -> AsyncGenerator[RequestOutput]:
        request = dataclasses.replace(prepare(request_id or uuid.uuid4().hex), streams=True)
        latest = _Latest()
        try:
            await asyncio.wrap_future(self._thread.submit([request], latest))
            while not (output := await latest.get()).finished:
                yield output
            yield output
        finally:
            self._thread.abort([request.id], latest)


class _Latest:
    """Hands a request's newest output from the engine's thread to an event loop."""

    _value: RequestOutput | Exception

    def __init__(self) -> None:
        self._loop, self._fresh = asyncio.get_running_loop(), asyncio.Event()

    def __call__(self, value: RequestOutput | Exception) -> None:
        with contextlib.suppress(RuntimeError):  # a reader whose loop has closed must not stop the engine
            self._loop.call_soon_threadsafe(self._set, value)

    async def get(self) -> RequestOutput:
        await self._fresh.wait()
        self._fresh.clear()
        if isinstance(self._value, Exception):
            raise RuntimeError(f"The engine has stopped: {self._value}") from self._value
        return self._value

    def _set(self, value: RequestOutput | Exception) -> None:
        self._value = value
        self._fresh.set()
