"""Counts and times HTTP requests, under the names and labels that vLLM's server gives them."""

import http
import time
from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Histogram, Summary
from starlette.routing import BaseRoute, Match, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_PROBES = {"/metrics", "/health", "/ping", "/load", "/version", "/server_info"}
"""Machines poll these routes, which would drown the users' requests."""
_FINE_SECONDS = (
    *(0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75),
    *(1, 1.5, 2, 2.5, 3, 3.5, 4, 4.5, 5, 7.5, 10, 30, 60),
)


class HttpMetrics:
    """ASGI middleware that records each response. A request that never got one is not counted.

    vLLM uses prometheus-fastapi-instrumentator, where any client can add label values by inventing methods.
    """

    def __init__(self, app: ASGIApp, routes: Iterable[BaseRoute], registry: CollectorRegistry) -> None:
        self._app, self._routes = app, [route for route in routes if isinstance(route, Route)]
        self._responses = Counter(
            "hybridserve:http_responses", "Responses by exact status.", ["status"], registry=registry
        )
        self._requests = Counter(
            "http_requests",
            "Requests that were answered.",
            ["method", "status", "handler"],
            registry=registry,
        )
        self._received = Summary("http_request_size_bytes", "Bodies read.", ["handler"], registry=registry)
        self._sent = Summary("http_response_size_bytes", "Bodies sent.", ["handler"], registry=registry)
        timed = "From a request's headers to its response's end."
        self._by_route = Histogram(
            "http_request_duration_seconds",
            timed,
            ["method", "handler"],
            buckets=(0.1, 0.5, 1),
            registry=registry,
        )
        self._overall = Histogram(
            "http_request_duration_highr_seconds", timed, buckets=_FINE_SECONDS, registry=registry
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status, received, sent = time.perf_counter(), 0, 0, 0

        async def counted_receive() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            return message

        async def counted_send(message: Message) -> None:
            nonlocal status, sent
            if message["type"] == "http.response.start":
                self._responses.labels(status := message["status"]).inc()
            else:
                sent += len(message.get("body", b""))
            await send(message)

        try:
            await self._app(scope, counted_receive, counted_send)
        finally:
            if status and (handler := self._handler(scope)) not in _PROBES:
                seconds = time.perf_counter() - started
                method = scope["method"] if scope["method"] in http.HTTPMethod else "other"
                self._requests.labels(method, f"{status // 100}xx", handler).inc()
                self._received.labels(handler).observe(received)
                self._sent.labels(handler).observe(sent)
                self._by_route.labels(method, handler).observe(seconds)
                self._overall.observe(seconds)

    def _handler(self, scope: Scope) -> str:
        """The route's pattern. The path itself would be a label value that any client can choose."""
        matches = {route.matches(scope)[0]: route.path_format for route in reversed(self._routes)}
        return matches.get(Match.FULL) or matches.get(Match.PARTIAL, "none")
