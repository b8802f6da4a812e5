"""The hosts of one engine, which start together and end together, and the links between them."""

import contextlib
import json
import os
import queue
import socket
import struct
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, NoReturn

import jax

from hybridserve.utils.console import log

BEAT_SECONDS = 5.0
SILENCE_SECONDS = 60.0
"""Less than JAX's 100-second timeout, so that our report of a frozen host comes first."""

_LENGTHS = struct.Struct("!IQ")
_BEAT, _GOODBYE, _FAILURE = "beat", "goodbye", "failure"


class HostMessage(NamedTuple):
    kind: str
    value: Any = None
    """Anything that JSON can hold."""
    payload: bytes = b""


class Link:
    """A TCP stream between two hosts, on which sending never waits and silence is noticed.

    `on_failure` is told why the job cannot go on, from a thread that no stuck device can hold up.
    """

    def __init__(self, sock: socket.socket, peer: int, on_failure: Callable[[str], object]) -> None:
        sock.settimeout(SILENCE_SECONDS)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.local_address: str = sock.getsockname()[0]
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
        """Waits for the next message. None means that the other host has said goodbye."""
        message = self._inbox.get()
        return None if message.kind == _GOODBYE else message

    def say_goodbye(self) -> None:
        self.send(HostMessage(_GOODBYE))

    def close(self) -> None:
        """Waits for the other host's goodbye, and closes. `say_goodbye` must come first."""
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


class Job:
    """One host's view of all the hosts that run an engine.

    The leader has a link to each follower, and a follower has one to the leader. A lone host has none.
    """

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size
        self.links: dict[int, Link] = {}
        self.stage: Literal["starting", "running", "ended"] = "starting"
        self._aborting = threading.Lock()

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def send(self, message: HostMessage) -> None:
        for link in self.links.values():
            link.send(message)

    def gather(self, value: Any) -> list[Any]:
        """Every host's value, by rank. If a host has failed to get this far, all of them raise."""
        reports = self._exchange({"value": value})
        if failures := [report["failure"] for report in reports if "failure" in report]:
            self.refuse(failures[0])
        return [report["value"] for report in reports]

    def refuse(self, reason: str) -> NoReturn:
        """Ends the job with an error that every host has found at the same point."""
        self.end()
        raise ValueError(reason)

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Passes an error in the block on to the other hosts, which would otherwise wait for this one."""
        try:
            yield
        except BaseException as error:
            reason = f"Host {self.rank} could not start: {str(error) or type(error).__name__}"
            if self.size == 1 or self.stage == "ended":
                raise
            if self.stage == "running" or not isinstance(error, Exception):
                self.abort(reason)
            self._exchange({"failure": reason})
            self.end()
            raise

    def end(self) -> None:
        """Leaves the job along with the other hosts: JAX ends a leader whose followers left long before."""
        if self.size > 1 and self.stage != "ended":
            self.stage = "ended"
            for link in self.links.values():
                link.say_goodbye()
            for link in self.links.values():
                link.close()
            jax.distributed.shutdown()

    def abort(self, reason: str) -> NoReturn:
        """Ends every host's process, since nothing else can stop a thread that waits in a collective."""
        with self._aborting:
            try:
                log.error(f"{reason} The job cannot go on, so host {self.rank} is exiting.")
                for link in list(self.links.values()):
                    link.report_failure(reason)
                sys.stdout.flush()
            finally:
                os._exit(1)

    def _exchange(self, report: dict[str, Any]) -> list[dict[str, Any]]:
        if not self.leads:
            self.send(HostMessage("report", report))
            return self._report_from(0)
        reports = [report, *map(self._report_from, range(1, self.size))]
        self.send(HostMessage("report", reports))
        return reports

    def _report_from(self, rank: int) -> Any:
        if (message := self.links[rank].receive()) is None:
            self.abort(f"Host {rank} exited before the engine had started.")
        return message.value
