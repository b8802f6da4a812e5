"""Reads requests' bodies, within limits on their size, their time and the memory that all of them take."""

import asyncio
import contextlib
from collections.abc import Iterator

from starlette.datastructures import Headers
from starlette.types import Receive

from hybridserve.server.errors import ApiError
from hybridserve.server.options import ServerOptions

SMALL_BODY = 64 << 10
"""So many bytes need no room, and so never wait. uvicorn buffers as many for any connection."""
_CAPACITY_IN_BODIES = 16
_CLOSE = {"Connection": "close"}


class Upload:
    """One request's body. It holds its room until `release`."""

    def __init__(self, uploads: "Uploads") -> None:
        self._uploads = uploads
        self.data = bytearray()
        self.room = 0
        self.recalled_bytes = 0
        """The stored conversation that it continues, which counts as part of it."""

    @property
    def size(self) -> int:
        return len(self.data) + self.recalled_bytes

    def release(self) -> None:
        """Drops the bytes, once the request has been prepared."""
        self.data = bytearray()
        self._uploads.resize(self, 0)


class Uploads:
    """The bodies that are arriving or wait to be prepared. Only the event loop uses it.

    A body gets room for all of its bytes before they are read, so half-read ones cannot block each other.
    """

    def __init__(self, options: ServerOptions) -> None:
        self._max_bytes, self._timeout = options.max_body_bytes, options.upload_timeout
        self.capacity = _CAPACITY_IN_BODIES * options.max_body_bytes
        self.used = 0
        self._waiting: dict[Upload, tuple[int, asyncio.Event]] = {}

    @contextlib.contextmanager
    def opened(self) -> Iterator[Upload]:
        upload = Upload(self)
        try:
            yield upload
        finally:
            upload.release()

    async def read(self, upload: Upload, headers: Headers, receive: Receive) -> bool:
        """Reads the body into `upload`. Returns False if the client has disconnected."""
        body, more = bytearray(), True
        declared = 0 if "transfer-encoding" in headers else int(headers.get("content-length", 0))
        deadline = asyncio.get_running_loop().time() + self._timeout
        while (size := max(declared, len(body))) <= self._max_bytes:
            if size > SMALL_BODY and not upload.room:
                deadline += await self._wait_for_room(upload, declared or self._max_bytes)
            if not more:
                upload.data = body  # a copy of megabytes would hold up every other request
                self.resize(upload, min(upload.room, size))
                return True
            try:
                async with asyncio.timeout_at(deadline):
                    message = await receive()
            except TimeoutError:
                late = f"The body did not arrive within {self._timeout:g} seconds (--upload-timeout)."
                raise ApiError(408, late, code="upload_timeout", headers=_CLOSE) from None
            if message["type"] == "http.disconnect":
                return False
            body += message.get("body", b"")
            more = message.get("more_body", False)
        raise ApiError(413, f"The body is larger than {self._max_bytes:,} bytes (--max-body-bytes).")

    async def extend(self, upload: Upload, recalled_bytes: int) -> None:
        """Gets room for the stored conversation that a body continues, as if the client had sent it."""
        upload.recalled_bytes = recalled_bytes
        if upload.size > self._max_bytes:
            limit = f"{self._max_bytes:,} bytes (--max-body-bytes)"
            raise ApiError(413, f"With the stored items that it refers to, the body is larger than {limit}.")
        if upload.size > SMALL_BODY and not upload.room:
            await self._wait_for_room(upload, upload.size)
        elif upload.room and not self._take(upload, recalled_bytes):  # waiting with room could deadlock
            raise _no_room()

    def resize(self, upload: Upload, room: int) -> None:
        """Shrinks an upload's room, and gives what is freed to those that wait."""
        if room < upload.room:
            self.used -= upload.room - room
            upload.room = room
            for waiting, (wanted, granted) in self._waiting.items():
                if not waiting.room and self._take(waiting, wanted):
                    granted.set()

    def _take(self, upload: Upload, room: int) -> bool:
        """A body may take a quarter of what is free, so that larger ones cannot shut out smaller ones."""
        if fits := 4 * room <= self.capacity - self.used:
            self.used += room
            upload.room += room
        return fits

    async def _wait_for_room(self, upload: Upload, room: int) -> float:
        """Returns the seconds that it waited. Meanwhile the client's bytes stay on its side."""
        if self._take(upload, room):
            return 0
        loop, granted = asyncio.get_running_loop(), asyncio.Event()
        began, self._waiting[upload] = loop.time(), (room, granted)
        try:
            await asyncio.wait_for(granted.wait(), self._timeout)
        except TimeoutError:
            raise _no_room() from None
        finally:
            del self._waiting[upload]
        return loop.time() - began


def _no_room() -> ApiError:
    message = "The server has no room for more large bodies; try again shortly."
    return ApiError(429, message, code="uploads_full", headers={"Retry-After": "1"})
