"""The server's socket. It is bound before the model loads, so this imports nothing slow."""

import contextlib
import errno
import ipaddress
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from hybridserve.server.options import ServerOptions

_LONGEST_SOCKET_PATH = 103  # on macOS; Linux allows four bytes more


@contextlib.contextmanager
def bound(options: ServerOptions) -> Iterator[socket.socket]:
    """Holds the server's port or Unix socket."""
    with _bind_path(options.uds) if options.uds else bind(options.host, options.port) as sock:
        yield sock


def check_socket_path(uds: str) -> None:
    if not (path := Path(uds)).parent.is_dir():
        raise ValueError(f"Cannot listen on {uds}: there is no folder {path.parent}.")
    if len(os.fsencode(uds)) > _LONGEST_SOCKET_PATH:
        raise ValueError(f"Cannot listen on {uds}: a socket's path has at most {_LONGEST_SOCKET_PATH} bytes.")
    if path.exists() and not path.is_socket():
        raise ValueError(f"Cannot listen on {uds}: it exists, and is not a socket.")


@contextlib.contextmanager
def _bind_path(uds: str) -> Iterator[socket.socket]:
    check_socket_path(uds)
    # A server that is still loading would refuse a stream too, but it gives a datagram probe another error.
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        if probe.connect_ex(uds) == errno.ECONNREFUSED:  # a server that was killed has left it
            os.unlink(uds)
    with socket.socket(socket.AF_UNIX) as sock:
        try:
            sock.bind(uds)
        except OSError as error:
            raise OSError(f"Cannot listen on {uds} ({error.strerror}).") from None
        ours = os.stat(uds)
        try:
            yield sock
        finally:
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(ours, os.stat(uds)):  # the next server may have taken the path already
                    os.unlink(uds)


def bind(host: str, port: int) -> socket.socket:
    """Takes the port but does not listen yet: until the model is ready, connections are refused."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
        family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        sock = socket.socket(family, kind, protocol)
        try:
            _bind(sock, address)
        except OSError:
            sock.close()
            raise
    except OSError as error:
        hint = "; choose another with --port" if error.errno == errno.EADDRINUSE else ""
        raise OSError(f"Cannot listen on {host}, port {port} ({error.strerror}){hint}.") from None
    return sock


def _bind(sock: socket.socket, address: tuple[object, ...]) -> None:
    """Binds without SO_REUSEADDR if it can, since that would let two loading servers share a port."""
    try:
        sock.bind(address)
    except OSError:  # perhaps only because an earlier server's connections linger
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind(address)


def listen(sock: socket.socket) -> None:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # lets the next server follow this one at once
    sock.listen(socket.SOMAXCONN)


def url_of(sock: socket.socket, *, secure: bool = False) -> str:
    if sock.family == socket.AF_UNIX:
        return f"unix:{sock.getsockname()}"
    scheme, (host, port) = "https" if secure else "http", sock.getsockname()[:2]
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def is_local(sock: socket.socket) -> bool:
    return sock.family == socket.AF_UNIX or ipaddress.ip_address(sock.getsockname()[0]).is_loopback
