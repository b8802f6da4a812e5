"""How followers reach the leader's port, and how each end proves that it has the host key.

The leader sends a challenge. The follower answers with its rank and a challenge of its own, and signs all
three. The leader then signs the same. So nothing that crosses the network admits anyone a second time.
"""

import contextlib
import ipaddress
import json
import secrets
import selectors
import socket
import struct
import time
from collections.abc import Iterator
from typing import NamedTuple

from hybridserve.setup.hosts.key import HostKey

_NONCE_BYTES = _SIGNATURE_BYTES = 32
_CLAIM = struct.Struct(f"!I{_NONCE_BYTES}s")
_ANSWER_BYTES = _CLAIM.size + _SIGNATURE_BYTES
_SPARE_VISITORS = 64
"""Pending connections allowed besides the followers. The oldest is dropped, to save file descriptors."""


class Invitation(NamedTuple):
    """Where to reach the leader. It is published in JAX's key-value store, and holds no secret."""

    port: int
    nonce: str
    """Ties each signature to one job, since several jobs may share a key."""

    @classmethod
    def to(cls, listener: socket.socket) -> "Invitation":
        return cls(listener.getsockname()[1], secrets.token_hex(_NONCE_BYTES))

    @classmethod
    def read(cls, text: str, key: HostKey) -> "Invitation | None":
        """Parses an invitation, or returns None if it was not signed with this key."""
        body = text.partition(" ")[2]
        return cls(*json.loads(body)) if secrets.compare_digest(text.encode(), _signed(body, key)) else None

    def write(self, key: HostKey) -> str:
        return _signed(json.dumps(self), key).decode()


def _signed(body: str, key: HostKey) -> bytes:
    return f"{key.sign('invitation', body.encode()).hex()} {body}".encode()


def loopback_address(host: str) -> str | None:
    """The address, if `host` is spelt as loopback. A machine's name may resolve so only on itself."""
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
        return str(address) if address.is_loopback else None
    return None


def listen(host: str, port: int = 0) -> socket.socket:
    """Listens as JAX's coordinator does: on loopback if `host` is that, or else on every interface."""
    if local := loopback_address(host):
        return socket.create_server((local, port), family=socket.AF_INET6 if ":" in local else socket.AF_INET)
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", port))


def knock(host: str, invitation: Invitation, key: HostKey, rank: int, seconds: float) -> socket.socket:
    """The follower's side of the handshake. Returns its connection to the leader."""
    with contextlib.ExitStack() as on_failure:
        address = loopback_address(host) or host, invitation.port
        sock = on_failure.enter_context(socket.create_connection(address, timeout=seconds))
        claim = _CLAIM.pack(rank, secrets.token_bytes(_NONCE_BYTES))
        said = invitation.nonce.encode() + _read_all(sock, _NONCE_BYTES) + claim
        sock.sendall(claim + key.sign("follower", said))
        if not key.signed(_read_all(sock, _SIGNATURE_BYTES), "leader", said):
            raise ConnectionError(f"what listens on port {invitation.port} does not have the host key.")
        on_failure.pop_all()
        return sock


def admit(
    listener: socket.socket, invitation: Invitation, key: HostKey, size: int, seconds: float
) -> Iterator[tuple[int, socket.socket]]:
    """The leader's side. Yields each follower's rank and socket. A silent connection delays no other."""
    missing, deadline = set(range(1, size)), time.monotonic() + seconds
    with contextlib.closing(_Visitors(listener, size + _SPARE_VISITORS)) as visitors:
        while missing:
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError(f"Host {min(missing)} did not join within {seconds:.0f} seconds.")
            for sock, challenge, answer in visitors.answers(left):
                claim, signature = answer[: _CLAIM.size], answer[_CLAIM.size :]
                rank, said = _CLAIM.unpack(claim)[0], invitation.nonce.encode() + challenge + claim
                if rank in missing and key.signed(signature, "follower", said):
                    sock.sendall(key.sign("leader", said))
                    missing.remove(rank)
                    yield rank, sock
                else:
                    sock.close()


class _Visitors:
    """Connections that have been sent a challenge, and have not answered in full yet."""

    def __init__(self, listener: socket.socket, most: int) -> None:
        self._listener, self._most = listener, most
        self._waiting: dict[socket.socket, tuple[bytes, bytearray]] = {}
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ, listener)

    def answers(self, seconds: float) -> Iterator[tuple[socket.socket, bytes, bytes]]:
        """Each visitor whose answer is now whole, with its challenge and that answer."""
        for sock in (ready.data for ready, _ in self._selector.select(seconds)):
            if sock is self._listener:
                self._challenge_next()
            elif sock in self._waiting:
                challenge, answer = self._waiting[sock]
                answer += (more := _read(sock, _ANSWER_BYTES - len(answer)))
                if not more:
                    self._release(sock).close()
                elif len(answer) == _ANSWER_BYTES:
                    yield self._release(sock), challenge, bytes(answer)

    def close(self) -> None:
        for stranger in self._waiting:
            stranger.close()
        self._selector.close()

    def _challenge_next(self) -> None:
        if len(self._waiting) >= self._most:
            self._release(next(iter(self._waiting))).close()
        with contextlib.suppress(ConnectionError):  # it has left already
            visitor, _ = self._listener.accept()
            self._waiting[visitor] = (challenge := secrets.token_bytes(_NONCE_BYTES)), bytearray()
            self._selector.register(visitor, selectors.EVENT_READ, visitor)
            visitor.sendall(challenge)

    def _release(self, sock: socket.socket) -> socket.socket:
        self._selector.unregister(sock)
        del self._waiting[sock]
        return sock


def _read(sock: socket.socket, most: int) -> bytes:
    try:
        return sock.recv(most)
    except OSError:
        return b""


def _read_all(sock: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count:
        if not (more := sock.recv(count - len(data))):
            raise ConnectionError("host 0 did not admit this host.")
        data += more
    return data
