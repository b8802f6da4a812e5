"""The process that runs Mooncake's client. It is started as a script, and imports nothing of hybridserve.

Its standard input is a socket, over which the engine passes another socket for each call. It ends when
that closes, so also when the engine is killed.
"""

import json
import os
import signal
import socket
import threading
import zlib
from collections.abc import Sequence
from typing import Any

_NOT_FOUND = -704
_CAUSES = {
    -200: "Mooncake is full, or has no memory until a mooncake_client or segment_size lends it some",
    -600: "Mooncake refused the call, as it does for an entry larger than buffer_size",
    -800: "Mooncake cannot reach the node that holds the memory",
    -900: "Mooncake's master does not answer",
}
_SUM_BYTES = 4
LONGEST_EXIT = 5


def send(channel: socket.socket, header: dict[str, Any], values: Sequence[bytes | None] = ()) -> None:
    lengths = [None if value is None else len(value) for value in values]
    channel.sendall(json.dumps([header, lengths]).encode() + b"\n")
    for value in filter(None, values):
        channel.sendall(value)


def receive(channel: socket.socket) -> tuple[dict[str, Any], list[bytes | None]]:
    with channel.makefile("rb") as stream:
        if (line := stream.readline()).endswith(b"\n"):
            header, lengths = json.loads(line)
            values = [None if length is None else stream.read(length) for length in lengths]
            if sum(map(len, filter(None, values))) == sum(filter(None, lengths)):
                return header, values
    raise ConnectionError("The process of Mooncake's client has ended")


class _Client:
    """A checksum follows each value, since Mooncake takes no empty one and overwrites under its readers."""

    def __init__(self) -> None:
        self.store: Any = None
        self._connecting = threading.Lock()
        self._reading, self._writing = threading.Lock(), threading.Lock()  # all calls share one buffer

    def answer(self, channel: socket.socket) -> None:
        with channel:
            request, values = receive(channel)
            try:
                self._connect(request)
                found = getattr(self, request["verb"])(request["keys"], *values)
            except Exception as error:  # the engine reports it
                send(channel, {"error": str(error)})
            else:
                send(channel, {}, found or ())

    def has(self, keys: list[str]) -> list[bytes | None]:
        return [b"" if _checked(code) else None for code in self.store.batch_is_exist(keys)]

    def get(self, keys: list[str]) -> list[bytes | None]:
        with self._reading:
            values = list(map(_opened, self.store.get_batch(keys)))
            # A batch tells no miss from a failure, or from a value that found no room in the buffer.
            gaps = [index for index, value in enumerate(values) if value is None]
            for index, there in zip(gaps, self.has([keys[i] for i in gaps]) if gaps else (), strict=True):
                if there is not None:
                    values[index] = self._get_alone(keys[index])
        return values

    def put(self, keys: list[str], value: bytes) -> None:
        checksum = zlib.crc32(value).to_bytes(_SUM_BYTES)
        with self._writing:
            # `put` keeps an old value. `upsert` makes another process's write of the same new key fail.
            write = self.store.put_parts if self.has(keys)[0] is None else self.store.upsert_parts
            _checked(write(keys[0], *filter(None, (value, checksum))))

    def delete(self, keys: list[str]) -> None:
        if (
            code := self.store.remove(keys[0], force=True)
        ) != _NOT_FOUND:  # a lookup leaves an allocation on it
            _checked(code)

    def _get_alone(self, key: str) -> bytes | None:
        for _ in range(2):  # the first may meet a writer
            if stored := self.store.get(key):
                return _opened(stored)
            if self.has([key])[0] is None:
                return None
        raise OSError("Mooncake cannot read an entry: its node is down, or it is larger than buffer_size")

    def _connect(self, settings: dict[str, Any]) -> None:
        with self._connecting:
            if self.store is None:
                from mooncake.store import MooncakeDistributedStore

                store = MooncakeDistributedStore()
                names = "local_hostname metadata_server segment_size buffer_size protocol device master"
                if code := store.setup(*(settings[name] for name in names.split())):
                    raise OSError(
                        f"Mooncake's client did not start (code {code}; MC_LOG_LEVEL=INFO shows why)"
                    )
                self.store = store


def _checked(code: int) -> int:
    if code < 0:
        raise OSError(f"{_CAUSES.get(code, 'Mooncake failed')} (code {code})")
    return code


def _opened(stored: bytes) -> bytes | None:
    value = stored[:-_SUM_BYTES]
    return value if zlib.crc32(value).to_bytes(_SUM_BYTES) == stored[-_SUM_BYTES:] else None


def _serve() -> None:
    client, control = _Client(), socket.socket(fileno=0)
    try:
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            channel = socket.socket(fileno=descriptors[0])
            threading.Thread(target=client.answer, args=[channel], daemon=True).start()
        signal.alarm(LONGEST_EXIT)
        if client.store is not None:
            client.store.close()
    finally:
        os._exit(0)  # threads may still be inside Mooncake


if __name__ == "__main__":
    _serve()
