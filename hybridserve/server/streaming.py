"""Sends a reply as server-sent events, with keep-alives while it is silent."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable

from fastapi import Response
from starlette.types import Receive, Scope, Send

from hybridserve.server.errors import ApiError, as_api_error
from hybridserve.server.protocol import Exchange
from hybridserve.server.service import RunningRequests

KEEP_ALIVE_SECONDS = 5.0
"""No stream is silent for more than twice this. Proxies commonly give up after 30 or 60 seconds."""
_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


class EventStream(Response):
    """A streamed reply. Its status waits until the engine has the request, so a refusal is a plain error."""

    def __init__(self, exchange: Exchange, run: RunningRequests) -> None:
        super().__init__()
        self._exchange, self._run = exchange, run
        self._started = self._silent = False
        self._sending = asyncio.Lock()  # events may be numbered, so they are made and sent in turn

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, self._send = self._exchange, send
        try:
            async with self._run as arrivals:
                await self._start()
                async with self._kept_alive():
                    async for outputs in arrivals:
                        async with self._sending:
                            await self._write(exchange.chunks(outputs))
        except Exception as error:
            if not self._started:
                if not (isinstance(error, ApiError) and exchange.streams_refusal(error)):
                    raise
                await self._start()
            await self._write(exchange.closing_chunks(as_api_error(error)), more=False)
            if not isinstance(error, ApiError):
                raise
        else:
            await self._write(exchange.closing_chunks(None), more=False)

    async def _start(self) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        self._started = True
        await self._write(self._exchange.opening_chunks())

    async def _write(self, chunks: Iterable[str], *, more: bool = True) -> None:
        if (body := "".join(chunks).encode()) or not more:
            self._silent = False
            await self._send({"type": "http.response.body", "body": body, "more_body": more})

    @contextlib.asynccontextmanager
    async def _kept_alive(self) -> AsyncIterator[None]:
        """Watches from a task of its own, since a timeout around each output would slow every token."""

        async def watch() -> None:
            while True:
                self._silent = True
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
                async with self._sending:
                    if self._silent:
                        await self._write([self._exchange.keep_alive()])

        watching = asyncio.create_task(watch())
        try:
            yield
        finally:
            watching.cancel()
