"""Sends a reply as server-sent events, with keep-alives while it is silent."""

import asyncio
import functools
import itertools
from collections.abc import Callable, Iterable

from fastapi import Response
from starlette.types import Receive, Scope, Send

from hybridserve.server.errors import as_api_error
from hybridserve.server.protocol import Exchange
from hybridserve.server.service import RunningRequests

KEEP_ALIVE_SECONDS = 5.0
"""A stream is never silent for more than twice this. Proxies commonly give up after 30 or 60 seconds."""
_TICKS_FOR_STATUS = 4
_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


class EventStream(Response):
    """A streamed reply.

    Its status waits until the engine has the request, so that a refusal is a plain error. If that takes too
    long, the stream starts anyway, and a refusal is its last event.
    """

    def __init__(self, exchange: Exchange, run: RunningRequests) -> None:
        super().__init__()
        self._exchange, self._run = exchange, run
        self._started = self._silent = False
        self._sending = asyncio.Lock()  # events may be numbered, so they are made and sent in turn

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, self._send = self._exchange, send
        # A task of its own, since a timeout around each output would slow every token.
        keeping_alive = asyncio.create_task(self._keep_alive())
        try:
            async with self._run as arrivals:
                await self._write(lambda: ())
                async for outputs in arrivals:
                    await self._write(functools.partial(exchange.chunks, outputs))
        except Exception as error:
            answer = as_api_error(error)
            if not (self._started or exchange.streams_refusal(answer)):
                raise
            await self._write(lambda: exchange.closing_chunks(answer), more=False)
            if answer is not error:
                raise
        else:
            await self._write(lambda: exchange.closing_chunks(None), more=False)
        finally:
            keeping_alive.cancel()

    async def _keep_alive(self) -> None:
        for tick in itertools.count(1):
            self._silent = True
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if self._silent and not self._sending.locked() and (self._started or tick >= _TICKS_FOR_STATUS):
                await self._write(lambda: [self._exchange.keep_alive()])

    async def _write(self, chunks: Callable[[], Iterable[str]], *, more: bool = True) -> None:
        """Makes the chunks and sends them, after the status and the opening chunks if they are the first."""
        async with self._sending:
            if not self._started:
                self._started = True
                await self._send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
                await self._send_body(self._exchange.opening_chunks(), more=True)
            await self._send_body(chunks(), more=more)

    async def _send_body(self, chunks: Iterable[str], *, more: bool) -> None:
        if (body := "".join(chunks).encode()) or not more:
            self._silent = False
            await self._send({"type": "http.response.body", "body": body, "more_body": more})
