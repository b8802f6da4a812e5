"""What precedes every route: checks of the key, origin and body, and a watch on the client."""

import asyncio
import ipaddress
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hybridserve.server import browsers
from hybridserve.server.errors import ApiError
from hybridserve.server.keys import Keys
from hybridserve.server.options import ServerOptions


class Gate:
    """Plain ASGI, since Starlette's middleware class would put a queue in the way of every token."""

    def __init__(self, app: ASGIApp, options: ServerOptions, on_response: Callable[[int], None]) -> None:
        self._app, self._on_response = app, on_response
        self._max_body_bytes, self._host = options.max_body_bytes, options.host
        self._keys = Keys(options.keys)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._on_response(message["status"])
            await send(message)

        headers = Headers(scope=scope)
        try:
            if self._keys and scope["path"] != "/health":
                self._keys.require(headers)
            if not self._keys and "origin" in headers and _came_by_loopback(scope):
                browsers.refuse_rebinding(headers, self._host)
            body = await self._read_body(headers, receive)
            if body is not None and scope["method"] == "POST":
                browsers.require_json(headers, body)
        except ApiError as error:
            await error.response()(scope, receive, counted)
            return
        if body is not None:
            await self._serve_while_connected(scope, body, receive, counted)

    async def _read_body(self, headers: Headers, receive: Receive) -> bytes | None:
        """None if the client has left. A chunked body declares no length, so it is counted as it comes."""
        body, declared = bytearray(), int(headers.get("content-length", 0))
        more = True
        while max(declared, len(body)) <= self._max_body_bytes:
            if not more:
                return bytes(body)
            message = await receive()
            if message["type"] == "http.disconnect":
                return None
            body += message.get("body", b"")
            more = message.get("more_body", False)
        raise ApiError(413, f"The body is larger than {self._max_body_bytes:,} bytes (--max-body-bytes).")

    async def _serve_while_connected(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """Cancelling the route frees its request, whether that is being tokenised, waiting or running."""

        async def replay() -> Message:
            return {"type": "http.request", "body": body}

        async def cancel_on_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            route.cancel()

        route = asyncio.ensure_future(self._app(scope, replay, send))
        watch = asyncio.create_task(cancel_on_disconnect())
        try:
            await route
        except asyncio.CancelledError:
            if not watch.done():
                raise
        finally:
            watch.cancel()


def _came_by_loopback(scope: Scope) -> bool:
    return ipaddress.ip_address(scope["server"][0]).is_loopback
