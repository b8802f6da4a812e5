"""The server's side of the engine: admission, worker threads and shutdown, for every protocol."""

import asyncio
import contextlib
import dataclasses
import functools
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

from hybridserve.async_llm import AsyncLLM, OutputStream, engine_of
from hybridserve.engine.request import Request
from hybridserve.errors import EngineAsleepError, engine_stopped
from hybridserve.server.errors import ApiError, refusal
from hybridserve.server.fetching import fetch_into, images_to_show
from hybridserve.server.lanes import Kind, Lanes
from hybridserve.server.limits import RequestQueue, read_json
from hybridserve.server.metrics import Metrics
from hybridserve.server.middleware import Keys
from hybridserve.server.options import ServerOptions
from hybridserve.server.protocol import Body, Exchange, Outputs, ShownImage
from hybridserve.server.responses_api.store import ResponseStore
from hybridserve.server.uploads import Upload, Uploads
from hybridserve.utils.console import log

type RunningRequests = contextlib.AbstractAsyncContextManager[AsyncIterator[Outputs]]

_REPLY_BYTES = 256
"""Preparing one more reply takes about as long as tokenising so many bytes."""
_MAX_PROMPT_LOGPROBS = 1 << 20


class Service:
    """Admits requests, prepares them on worker threads, and runs them on the engine."""

    def __init__(self, llm: AsyncLLM, options: ServerOptions) -> None:
        self.llm, self.options = llm, options
        self._engine = engine_of(llm)
        self.input_processor, engine = self._engine.input_processor, self._engine.thread.engine
        self._adapters = {name: self._engine.read_adapter(each) for name, each in options.adapters.items()}
        self.names = [*options.names, *self._adapters]
        """Every model that a request may name."""
        max_running = engine.executor.sizes.buckets.max_rows * len(engine.schedulers)
        self.queue = RequestQueue(max_running + options.max_queued_requests)
        self.keys = Keys(options.keys)
        self.uploads = Uploads(options)
        self.responses = ResponseStore(options.max_stored_response_bytes)
        context = self.input_processor.limits.context
        self.metrics = Metrics(engine, self.queue, self.uploads, self.responses, options.names[0], context)
        self._streams: set[OutputStream] = set()
        self._interrupted = False
        self._lanes = Lanes()

    @property
    def failure(self) -> Exception | None:
        return self._engine.thread.failure

    def require_alive(self) -> None:
        if self.failure:
            raise refusal(engine_stopped(self.failure))
        if self._interrupted:
            raise ApiError(503, "The server is shutting down.", code="shutting_down")

    def model_name(self, asked: str | None) -> str:
        names = self.names
        if asked and asked not in names:
            message = f"There is no model {asked!r} here; this server has {', '.join(map(repr, names))}."
            if asked.startswith("claude-"):
                message += f" {_advice_for_claude_code(names[0])}"
            raise ApiError(404, message, param="model", code="model_not_found")
        return asked or names[0]

    async def read[Fields: Body, Result](
        self, upload: Upload, kind: type[Fields], build: Callable[[Fields, str], Result]
    ) -> Result:
        """Parses a body on a worker thread, and there gives it and its model's name to `build`."""

        def work() -> Result:
            body = kind.parse(read_json(upload.data, self.options))
            return build(body, self.model_name(body.model))

        with self.queue.holding(1):  # until the body says how many
            return await self._run_in_lane(work, "text", len(upload.data))

    async def recall[Result](self, upload: Upload, size: int, work: Callable[[], Result]) -> Result:
        """Runs `work`, which loads `size` bytes from the store, under the limits of a body so much larger."""
        with self.queue.holding(1):
            await self.uploads.extend(upload, size)
            return await self._run_in_lane(work, "text", upload.size)

    def images_in(self, messages: Sequence[Any]) -> list[ShownImage]:
        """Call it in `read`, so before any image is fetched."""
        return images_to_show(messages, self.input_processor, self.options)

    async def prepare[Result](
        self,
        images: Sequence[ShownImage],
        upload: Upload,
        work: Callable[[], Result],
        kind: Kind = "text",
        replies: int = 1,
    ) -> Result:
        """Fetches the images, and then runs `work`, which makes the prompts, on a worker thread."""
        if images:
            await fetch_into(images, self.options)
        size = upload.size + replies * _REPLY_BYTES
        result = await self._run_in_lane(work, "images" if images else kind, size)
        upload.release()
        return result

    @contextlib.asynccontextmanager
    async def run(
        self, exchange: Exchange, upload: Upload, arrived: float
    ) -> AsyncIterator[AsyncIterator[Outputs]]:
        """Runs the exchange's requests. Entering raises if they are refused, and leaving frees them."""
        with self.queue.holding(replies := exchange.num_prompts * exchange.params.n):
            params = [self._engine.seeded(exchange.params) for _ in range(exchange.num_prompts)]
            make_requests = functools.partial(exchange.requests, self.input_processor, params)
            kind: Kind = "grammar" if exchange.constrained else "text"
            requests = await self.prepare(exchange.images, upload, make_requests, kind, replies)
            if adapter := self._adapters.get(exchange.model):
                requests = [dataclasses.replace(request, adapter=adapter) for request in requests]
            exchange.drop_input()
            _check_prompt_logprobs(requests)
            self.require_alive()
            try:
                async with self._engine.run(requests, streams=exchange.streams, arrived_at=arrived) as stream:
                    self._streams.add(stream)
                    try:
                        yield self._unless_stopped(stream)
                    finally:
                        self._streams.remove(stream)
            except EngineAsleepError as error:
                raise refusal(error) from None
            except RuntimeError:
                self.require_alive()
                raise

    def interrupt(self) -> None:
        """Ends every running request at once, with a 503."""
        self._interrupted = True
        for stream in self._streams:
            stream.put(RuntimeError("the server is shutting down"))

    async def finish_saving(self) -> None:
        thread = self._engine.thread
        if self.failure:
            self.stop_saving(after=0)
        elif thread.engine.tiers:
            await asyncio.wrap_future(thread.call(thread.engine.finish_saving))

    def stop_saving(self, after: float) -> None:
        if (tiers := self._engine.thread.engine.tiers) and tiers.writer:
            tiers.writer.stop_waiting(after)

    def close(self) -> None:
        self._lanes.close()

    async def _unless_stopped(self, stream: OutputStream) -> AsyncIterator[Outputs]:
        if self._interrupted:
            self.require_alive()
        async for outputs in stream:
            for output in outputs.values():
                if output.finished and any(reply.finish_reason == "abort" for reply in output.outputs):
                    raise ApiError(503, "The engine aborted the request.", code="aborted")
            yield outputs

    async def _run_in_lane[Result](self, work: Callable[[], Result], kind: Kind, size: int) -> Result:
        """Runs `work` on a worker thread, and turns the errors of bad input into `ApiError`."""
        try:
            return await self._lanes.run(work, kind, size)
        except ValueError as error:
            raise refusal(error) from None
        except OverflowError:
            raise ApiError(400, "A number in the request is too large.") from None
        except RecursionError:  # JSON within a string, such as a call's arguments
            raise ApiError(400, "A value in the request nests too deeply.") from None


@functools.cache
def _advice_for_claude_code(name: str) -> str:
    """Logs the advice too, once, since Claude Code does not show the message of a 404."""
    advice = (
        "To use Claude Code, set ANTHROPIC_MODEL and "
        f"ANTHROPIC_DEFAULT_{{OPUS,SONNET,HAIKU,FABLE}}_MODEL to {name!r}."
    )
    log.warning(f"A request for a Claude model got 404. {advice}")
    return advice


def _check_prompt_logprobs(requests: list[Request]) -> None:
    """Limits the prompt logprobs. Each choice repeats them, and other requests wait while they are sent."""
    count = sum(
        request.params.n * len(request.tokens) * (1 + top)
        for request in requests
        if (top := request.params.prompt_logprobs) is not None
    )
    if count > _MAX_PROMPT_LOGPROBS:
        limit = f"the limit is {_MAX_PROMPT_LOGPROBS:,}"
        raise ApiError(400, f"The reply would hold {count:,} prompt logprobs, and {limit}.")
