"""Runs the HTTP server: starts it, drains it on a signal, and stops it if the engine dies."""

import asyncio
import contextlib
import logging
import socket
import ssl
import threading
import time
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

import uvicorn

from hybridserve.async_llm import AsyncLLM
from hybridserve.server import address, tls
from hybridserve.server.app import build_app
from hybridserve.server.options import ServerOptions
from hybridserve.server.service import Service
from hybridserve.utils.console import log

_KEEP_ALIVE_SECONDS = 75
"""Longer than clients keep an idle connection, so that none reuses one just as it closes."""
_TICKS_PER_SECOND = 10
_GRACE_SECONDS = 5
"""How long interrupted requests have to send their errors."""


def serve(llm: AsyncLLM, sock: socket.socket, options: ServerOptions) -> bool:
    """Serves until a signal comes or the engine dies, and returns whether the engine lived."""
    server = _Server(Service(llm, options), outlives_engine=False)
    address.listen(sock)
    url = address.url_of(sock, secure=bool(options.ssl_certfile))
    log.info(f"Serving {', '.join(server.service.names)} at {url}")
    if "*" in options.origins and not options.keys:
        log.warning("Any web page that a user opens can use the server; --api-key would guard it.")
    if not (options.keys or address.is_local(sock) or options.ssl_cert_reqs == ssl.CERT_REQUIRED):
        log.warning("Anyone who can reach this address can use the server; --api-key would guard it.")
    server.run([sock])
    if failure := server.service.failure:
        log.error("The engine has stopped:\n" + "".join(traceback.format_exception(failure)).rstrip())
    return failure is None


@contextlib.contextmanager
def running(llm: AsyncLLM, *, served_model_name: str | list[str], **server_options: Any) -> Iterator[str]:
    """Serves from a thread, by default on a free loopback port, and yields the root URL.

    Leaving ends the requests that are under way. `llm` stays open.
    """
    settings: dict[str, Any] = {"port": 0, "access_log": False, "shutdown_timeout": 0, **server_options}
    names = [served_model_name] if isinstance(served_model_name, str) else served_model_name
    options = ServerOptions(served_model_name=names, **settings)
    with address.bound(options) as sock:
        server = _Server(Service(llm, options), outlives_engine=True)
        address.listen(sock)
        thread = threading.Thread(target=server.run, args=[[sock]], name="hybridserve-http", daemon=True)
        url = address.url_of(sock, secure=bool(options.ssl_certfile))
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()


class _Server(uvicorn.Server):
    def __init__(self, service: Service, *, outlives_engine: bool) -> None:
        options = service.options
        level = logging.getLevelNamesMapping()[options.log_level.upper()]
        _use_our_log_handlers("uvicorn.error", max(level, logging.WARNING))
        if logs_requests := options.access_log and level <= logging.INFO:
            _use_our_log_handlers("uvicorn.access", logging.INFO)
        config = uvicorn.Config(
            build_app(service),
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=logs_requests,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        config.load()
        config.ssl = tls.ssl_context(options)
        super().__init__(config)
        self.service, self._outlives_engine = service, outlives_engine
        self._shutdown_timeout = options.shutdown_timeout
        self._idle_since: dict[tuple[Any, Any], float] = {}

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Starts draining, or on a second signal ends it. uvicorn's handler would never exit with 0."""
        if self.should_exit:
            self._shutdown_timeout = 0
        self.should_exit = True

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_PER_SECOND == 0:
            self._close_idle_connections()
        return await super().on_tick(counter) or (bool(self.service.failure) and not self._outlives_engine)

    def _close_idle_connections(self) -> None:
        """Times out headers that never end, and the rest of a refused body, which uvicorn does not."""
        now, before, self._idle_since = time.monotonic(), self._idle_since, {}
        connection: Any
        for connection in list(self.server_state.connections):
            if connection.cycle is None or connection.cycle.response_complete:
                key = connection, connection.cycle  # a new request starts the time again
                self._idle_since[key] = before.get(key, now)
                if (
                    now - self._idle_since[key] > _KEEP_ALIVE_SECONDS
                    and not connection.transport.is_closing()
                ):
                    connection.transport.close()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self.service.queue.length and self._shutdown_timeout and not self.service.failure:
            log.info("Finishing the requests under way. A second signal ends them now.")
        deadline = asyncio.create_task(self._enforce_deadline())
        farewells = asyncio.create_task(_skip_tls_farewells(self._tls_sockets()))
        try:
            await super().shutdown(sockets)
            if not self._outlives_engine:
                await self.service.finish_saving()  # here, where a signal can still cut it short
        finally:
            deadline.cancel()
            farewells.cancel()
            self.service.close()

    def _tls_sockets(self) -> dict[asyncio.Transport, socket.socket]:
        transports = [connection.transport for connection in self.server_state.connections]
        return {each: each.get_extra_info("socket") for each in transports} if self.config.ssl else {}

    async def _enforce_deadline(self) -> None:
        start = time.monotonic()
        while time.monotonic() - start < self._shutdown_timeout and not self.service.failure:
            await asyncio.sleep(0.1)
        self.service.interrupt()
        if not self._outlives_engine:
            self.service.stop_saving(after=_GRACE_SECONDS)
        await asyncio.sleep(_GRACE_SECONDS)
        for connection in list(self.server_state.connections):  # clients that neither read nor finish sending
            connection.transport.abort()


async def _skip_tls_farewells(sockets: dict[asyncio.Transport, socket.socket]) -> None:
    """Stops reading from each connection that we have closed. What we wrote to it is still sent.

    The event loop would wait 30 seconds for the client to close its side, which an idle one never does.
    """
    while sockets:
        await asyncio.sleep(1 / _TICKS_PER_SECOND)
        for transport in [each for each in sockets if each.is_closing()]:
            if sock := sockets.pop(transport):
                # The client may have gone already. uvloop's stand-in for a socket can only be copied.
                with contextlib.suppress(OSError), sock.dup() as copy:
                    copy.shutdown(socket.SHUT_RD)


def _use_our_log_handlers(name: str, level: int) -> None:
    logger = logging.getLogger(name)
    logger.setLevel(level)
    logger.handlers = list(log.handlers)
