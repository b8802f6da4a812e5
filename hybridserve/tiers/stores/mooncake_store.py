"""A store in a Mooncake cluster.

Mooncake's client runs in a child process. Loading it installs signal handlers, its listening sockets leak
into other children, and a call that hangs in C++ can be ended only with its process.
"""

import contextlib
import os
import re
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from hybridserve.tiers.stores import mooncake_child
from hybridserve.tiers.stores.locations import redacted
from hybridserve.tiers.stores.mooncake_child import LONGEST_EXIT, receive, send

PREFIX = "hybridserve:"
DEFAULT_PORT = 50051
STUCK = 30.0
"""Seconds of silence after which the child is replaced, unless the time-out is longer."""

_DEFAULTS = {
    "protocol": "tcp",
    "device": "",
    "metadata_server": "P2PHANDSHAKE",
    "local_hostname": "",
    "segment_size": "0",  # memory lent from here would take its entries along when the engine stops
    "buffer_size": "640MB",  # the largest entry being read, and another being written
}
_UNITS = {"": 1, "KB": 2**10, "MB": 2**20, "GB": 2**30, "TB": 2**40}


class MooncakeStore:
    def __init__(self, url: str, timeout: float) -> None:
        self.name, self._timeout = redacted(url), timeout
        parts = urlsplit(url)
        if not parts.hostname or parts.path.strip("/") or "@" in parts.netloc:
            raise ValueError("its form is mooncake://HOST:PORT, with the master's address")
        port = parts.port or DEFAULT_PORT
        self._settings = _settings(parts.query)
        self._settings["master"] = parts.netloc if parts.port else f"{parts.netloc}:{port}"
        with socket.create_connection((parts.hostname, port), timeout) as probe:
            # Peers can most likely reach the address from which the master is reached.
            self._settings["local_hostname"] = self._settings["local_hostname"] or probe.getsockname()[0]
        self._lock = threading.Lock()
        self._child: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._closed = False
        try:
            self.put("probe", b"")  # a master alone has no memory
        except Exception:
            self.close()
            raise

    def has(self, keys: Sequence[str]) -> list[bool]:
        return [found is not None for found in self._ask("has", keys)]

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        return self._ask("get", keys)

    def put(self, key: str, value: bytes) -> None:
        self._ask("put", [key], [value])

    def delete(self, key: str) -> None:
        self._ask("delete", [key])

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._child:
                process, control = self._child
                control.close()  # it then leaves the cluster in good order
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(LONGEST_EXIT)
                process.kill()

    def _ask(self, verb: str, keys: Sequence[str], values: Sequence[bytes] = ()) -> list[bytes | None]:
        """Each call has a socket of its own, so none waits for another here."""
        ours, theirs = socket.socketpair()
        with ours:
            with theirs, self._lock:
                process, control = self._running_child()
                socket.send_fds(control, [b"."], [theirs.fileno()])
            ours.settimeout(max(self._timeout, STUCK))
            try:
                send(ours, {"verb": verb, "keys": [PREFIX + key for key in keys], **self._settings}, values)
                reply, found = receive(ours)
            except TimeoutError:
                process.kill()
                raise
        if "error" in reply:
            raise OSError(reply["error"])
        return found

    def _running_child(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        if self._closed:
            raise OSError("The store is closed")
        if self._child and self._child[0].poll() is not None:
            self._child[1].close()
            self._child = None
        if self._child is None:
            milliseconds = str(max(int(1000 * self._timeout), 1))
            environment = {
                "MC_TCP_BIND_ADDRESS": self._settings["local_hostname"],
                "MC_RPC_TIMEOUT_MS": milliseconds,
                "MC_RPC_CONNECT_TIMEOUT_MS": milliseconds,
                "MC_STORE_CLIENT_SETUP_RETRIES": "1",
            }
            # Mooncake logs each failed call, and the metadata server's address with any password in it.
            output = None if "MC_LOG_LEVEL" in os.environ else subprocess.DEVNULL
            control, theirs = socket.socketpair()
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-P", mooncake_child.__file__],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=output,
                    env=environment | dict(os.environ),
                    start_new_session=True,  # Ctrl-C must not end it before the last writes
                )
            self._child = process, control
        return self._child


def _settings(query: str) -> dict[str, Any]:
    settings: dict[str, Any] = _DEFAULTS | dict(parse_qsl(query, keep_blank_values=True))
    if unknown := settings.keys() - _DEFAULTS.keys():
        raise ValueError(f"{min(unknown)} is not one of its settings, which are {', '.join(_DEFAULTS)}")
    for name in "segment_size", "buffer_size":
        if not (match := re.fullmatch(r"(\d+) *([KMGT]B|)", settings[name].upper())):
            raise ValueError(f"{name} must be a size such as 512MB or 4GB")
        settings[name] = int(match[1]) * _UNITS[match[2]]
    if not settings["buffer_size"]:
        raise ValueError("buffer_size must be above 0")
    return settings
