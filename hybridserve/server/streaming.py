"""Sends an exchange's reply, whole or as server-sent events."""

import asyncio
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager

from fastapi import Response
from starlette.types import Receive, Scope, Send

from hybridserve.outputs import RequestOutput
from hybridserve.server.errors import ApiError, as_api_error, encode, json_response
from hybridserve.server.exchange import Exchange, Json
from hybridserve.server.service import Outputs

type Run = AbstractAsyncContextManager[Outputs]

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]
_DONE = b"data: [DONE]\n\n"


async def whole_reply(exchange: Exchange, run: Run) -> Response:
    finished: dict[int, RequestOutput] = {}
    async with run as arrivals:
        async for outputs in arrivals:
            finished |= outputs
    if exchange.params.logprobs is None and exchange.params.prompt_logprobs is None:
        return json_response(exchange.whole(finished))
    return await asyncio.to_thread(lambda: json_response(exchange.whole(finished)))  # it can take seconds


class EventStream(Response):
    """The status is sent only once the engine has the request, so that a refusal is a plain error."""

    def __init__(self, exchange: Exchange, run: Run) -> None:
        super().__init__()
        self._exchange, self._run = exchange, run

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = False
        try:
            async with self._run as arrivals:
                await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
                started = True
                async for outputs in arrivals:
                    if events := _events(self._exchange.chunks(outputs)):
                        await send({"type": "http.response.body", "body": events, "more_body": True})
        except Exception as error:
            if not started:
                raise
            await send({"type": "http.response.body", "body": _events([as_api_error(error).body]) + _DONE})
            if not isinstance(error, ApiError):
                raise
        else:
            await send(
                {"type": "http.response.body", "body": _events(self._exchange.closing_chunks()) + _DONE}
            )


def _events(chunks: Iterable[Json]) -> bytes:
    return "".join([f"data: {encode(chunk)}\n\n" for chunk in chunks]).encode()
