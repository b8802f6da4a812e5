"""How followers reach the leader's port, and how it tells them from strangers."""

import contextlib
import ipaddress
import secrets
import selectors
import socket
import struct
import time
from collections.abc import Iterator

TOKEN_BYTES = 32
_GREETING = struct.Struct(f"!{TOKEN_BYTES}sI")


def loopback_address(host: str) -> str | None:
    """By spelling alone: a machine's own name often resolves to loopback there, and nowhere else."""
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
        return str(address) if address.is_loopback else None
    return None


def listen(host: str, port: int = 0) -> socket.socket:
    """Where JAX's coordinator does: on loopback if `host` is that, and otherwise on every interface."""
    if local := loopback_address(host):
        return socket.create_server((local, port), family=socket.AF_INET6 if ":" in local else socket.AF_INET)
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", port))


def knock(host: str, port: int, token: bytes, rank: int, seconds: float) -> socket.socket:
    sock = socket.create_connection((loopback_address(host) or host, port), timeout=seconds)
    sock.sendall(_GREETING.pack(token, rank))
    return sock


def admit(
    listener: socket.socket, token: bytes, size: int, seconds: float
) -> Iterator[tuple[int, socket.socket]]:
    """Yields each follower's rank and socket as it comes. A stranger that says nothing delays no one."""
    missing, deadline = set(range(1, size)), time.monotonic() + seconds
    greetings: dict[socket.socket, bytes] = {}
    with selectors.DefaultSelector() as selector:
        selector.register(listener, selectors.EVENT_READ, listener)
        try:
            while missing:
                if (left := deadline - time.monotonic()) <= 0:
                    raise TimeoutError(f"Host {min(missing)} did not join within {seconds:.0f} seconds.")
                for sock in (key.data for key, _ in selector.select(left)):
                    if sock is listener:
                        visitor, _ = listener.accept()
                        greetings[visitor] = b""
                        selector.register(visitor, selectors.EVENT_READ, visitor)
                        continue
                    more = _read(sock, _GREETING.size - len(greetings[sock]))
                    greetings[sock] += more
                    if more and len(greetings[sock]) < _GREETING.size:
                        continue
                    selector.unregister(sock)
                    if (rank := _rank_in(greetings.pop(sock), token)) in missing:
                        missing.remove(rank)
                        yield rank, sock
                    else:
                        sock.close()
        finally:
            for stranger in greetings:
                stranger.close()


def _read(sock: socket.socket, most: int) -> bytes:
    try:
        return sock.recv(most)
    except OSError:
        return b""


def _rank_in(greeting: bytes, token: bytes) -> int:
    """A stranger gets 0, which no follower has."""
    shown, rank = _GREETING.unpack(greeting) if len(greeting) == _GREETING.size else (b"", 0)
    return rank if secrets.compare_digest(shown, token) else 0
