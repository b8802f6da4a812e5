"""A TCP stream between two hosts, on which sending never waits and silence is noticed."""

import contextlib
import json
import queue
import socket
import struct
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

BEAT_SECONDS = 5.0
SILENCE_SECONDS = 60.0
"""Under JAX's own 100, so that our account of a frozen host comes first."""

_LENGTHS = struct.Struct("!IQ")
_BEAT, _GOODBYE, _FAILURE = "beat", "goodbye", "failure"


class HostMessage(NamedTuple):
    kind: str
    value: Any = None
    """Anything that JSON can hold."""
    payload: bytes = b""


class Link:
    """`on_failure` is told why the job cannot go on, from a thread that no stuck device can hold up."""

    def __init__(self, sock: socket.socket, peer: int, on_failure: Callable[[str], object]) -> None:
        sock.settimeout(SILENCE_SECONDS)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.own_address: str = sock.getsockname()[0]
        self._socket, self._peer, self._on_failure = sock, peer, on_failure
        self._inbox: queue.SimpleQueue[HostMessage] = queue.SimpleQueue()
        self._outbox: queue.SimpleQueue[HostMessage] = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read, name="hybridserve-receive", daemon=True)
        self._writer = threading.Thread(target=self._write, name="hybridserve-send", daemon=True)
        self._reader.start()
        self._writer.start()

    def send(self, message: HostMessage) -> None:
        self._outbox.put(message)

    def receive(self) -> HostMessage | None:
        """None is the other host's goodbye."""
        message = self._inbox.get()
        return None if message.kind == _GOODBYE else message

    def say_goodbye(self) -> None:
        self.send(HostMessage(_GOODBYE))

    def close(self) -> None:
        """After `say_goodbye`. Waits for the other host's."""
        self._writer.join()
        self._reader.join()
        self._socket.close()

    def report_failure(self, reason: str) -> None:
        self.send(HostMessage(_FAILURE, reason))
        self._writer.join(timeout=1)  # the other host may be the one that is frozen

    def _write(self) -> None:
        message = HostMessage(_BEAT)
        with contextlib.suppress(OSError):  # the reader at one end or the other reports it
            while message.kind not in (_GOODBYE, _FAILURE):
                try:
                    message = self._outbox.get(timeout=BEAT_SECONDS)
                except queue.Empty:
                    message = HostMessage(_BEAT)
                header = json.dumps([message.kind, message.value]).encode()
                lengths = _LENGTHS.pack(len(header), len(message.payload))
                self._socket.sendall(lengths + header + message.payload)

    def _read(self) -> None:
        try:
            with self._socket.makefile("rb") as stream:
                while (message := _next_message(stream.read)).kind != _FAILURE:
                    if message.kind != _BEAT:
                        self._inbox.put(message)
                    if message.kind == _GOODBYE:
                        return
            reason = message.value
        except TimeoutError:
            reason = f"Host {self._peer} was lost: it has been silent for {SILENCE_SECONDS:.0f} seconds."
        except OSError:
            reason = f"Host {self._peer} was lost: its connection closed."
        self._on_failure(reason)


def _next_message(read: Callable[[int], bytes]) -> HostMessage:
    def exactly(count: int) -> bytes:
        if len(data := read(count)) < count:
            raise ConnectionError
        return data

    header, payload = _LENGTHS.unpack(exactly(_LENGTHS.size))
    kind, value = json.loads(exactly(header))
    return HostMessage(kind, value, exactly(payload))
