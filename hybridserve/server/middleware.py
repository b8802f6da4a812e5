"""What runs before every route: checks of the key, origin and body, and a watch on the connection."""

import asyncio
import hashlib
import hmac
import ipaddress
import json
import re
from collections.abc import Callable, Iterable

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hybridserve.server.errors import ApiError
from hybridserve.server.options import ServerOptions
from hybridserve.server.uploads import Uploads

_JSON = re.compile(r"application/([\w.-]+\+)?json\s*(;.*)?", re.IGNORECASE)


def with_cors(app: ASGIApp, options: ServerOptions) -> ASGIApp:
    """Goes outside `Middleware`, since a preflight has no key, and a page must be able to read a refusal."""
    if not options.origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=options.origins,
        allow_methods=options.cors_methods,
        allow_headers=options.cors_headers,
        allow_credentials=options.allow_credentials,
        expose_headers=["Retry-After"],
    )


def with_root_path(app: ASGIApp, options: ServerOptions) -> ASGIApp:
    """Takes a proxy's prefix off each path that has it, so that all that follows sees the route's own."""
    prefix = options.root_path.rstrip("/")

    async def stripped(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"].startswith(f"{prefix}/"):
            scope = {**scope, "path": scope["path"].removeprefix(prefix)}
        await app(scope, receive, send)

    return stripped if prefix else app


class Middleware:
    """Checks a request, reads its body into `scope["upload"]`, and cancels its route if the client leaves.

    `scope["key"]` gets the digest of its API key.
    It is plain ASGI, since Starlette's middleware class would put a queue in the way of every token.
    """

    def __init__(
        self,
        app: ASGIApp,
        options: ServerOptions,
        uploads: Uploads,
        error_response: Callable[[Scope, ApiError], ASGIApp],
    ) -> None:
        self._app, self._error_response = app, error_response
        self._uploads, self._host = uploads, options.host
        self._keys = Keys(options.keys)
        self._origins = options.origins if {"*", "POST"} & {*options.cors_methods} else []
        self._public = {"/health", "/ping"} | ({"/metrics"} if options.public_metrics else set())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        from_strange_page = "origin" in headers and not {"*", headers["origin"]}.intersection(self._origins)
        with self._uploads.opened() as upload:
            try:
                key = self._keys.require(headers) if self._keys and scope["path"] not in self._public else b""
                if not self._keys and from_strange_page and _came_by_loopback(scope):
                    _refuse_rebinding(headers, self._host)
                if not await self._uploads.read(upload, headers, receive):
                    return
                if scope["method"] == "POST":
                    _require_json(headers, upload.data, from_strange_page)
            except ApiError as error:
                await self._error_response(scope, error)(scope, receive, send)
            else:
                await self._serve_while_connected({**scope, "upload": upload, "key": key}, receive, send)

    async def _serve_while_connected(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Runs the route, and cancels it if the client disconnects, which aborts its request."""

        async def replay() -> Message:
            return {"type": "http.request", "body": scope["upload"].data}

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
    host, port = scope["server"] or (None, None)  # a Unix socket has no port, and no browser reaches it
    return port is not None and ipaddress.ip_address(str(host)).is_loopback


class Keys:
    """The API keys. They decide who may ask, and whose cached prefixes a request may reuse."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._digests = {_digest(key.strip().encode()) for key in keys}

    def __len__(self) -> int:
        return len(self._digests)

    def require(self, headers: Headers) -> bytes:
        """Returns the digest of the request's key. Anthropic's clients can send two, and one may be stale."""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for key in bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""):
            given = _digest(key.strip().encode("latin-1"))
            matches = [hmac.compare_digest(given, known) for known in self._digests]  # all, in constant time
            if any(matches):
                return given
        message = 'This server needs a valid API key, as "Authorization: Bearer KEY" or "x-api-key: KEY".'
        raise ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})

    def salt(self, key: bytes, cache_salt: str | None) -> str | None:
        """Returns the salt to cache a request under, which differs between keys.

        On a shared prefix, `cached_tokens` would reveal another key's prompt. The names of stored prefixes
        depend on this salt, so changing it would make them all miss.
        """
        if len(self) < 2 or cache_salt == "":  # the engine refuses an empty one
            return cache_salt
        return hmac.digest(key, json.dumps(cache_salt).encode(), "sha256").hex()


def _digest(key: bytes) -> bytes:
    """Hashes a key, so that comparing two does not reveal even their lengths."""
    return hashlib.sha256(key).digest()


def _require_json(headers: Headers, body: bytearray, from_strange_page: bool) -> None:
    """Refuses text, forms and untyped bytes. A web page can post those anywhere, but not JSON."""
    kind = headers.get("content-type", "")
    if not _JSON.fullmatch(kind) and (from_strange_page or (kind and body)):
        given = f", not {kind!r}" if kind else ""
        message = f'A POST needs the header "Content-Type: application/json"{given}.'
        raise ApiError(415, message, code="unsupported_media_type")


def _refuse_rebinding(headers: Headers, server_name: str) -> None:
    """Refuses DNS rebinding: a page whose name resolves to this machine could send and read anything."""
    host = headers.get("host", "").lower()
    # A page can have its origin sent as "null", by its referrer policy.
    from_that_host = headers.get("origin", "").lower() in (f"http://{host}", f"https://{host}", "null")
    name = re.sub(r":\d*$", "", host).strip("[]").removesuffix(".")
    if from_that_host and not (name in ("localhost", server_name.lower()) or _cannot_be_rebound(name)):
        message = f"A web page may reach this server as {host!r} only if the server has an --api-key."
        raise ApiError(403, message, code="forbidden_origin")


def _cannot_be_rebound(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name.endswith(".localhost")
    return True
