"""The server's socket. It is bound before the model loads, so this imports nothing slow."""

import errno
import ipaddress
import socket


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


def url_of(sock: socket.socket) -> str:
    host, port = sock.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def is_loopback(sock: socket.socket) -> bool:
    return ipaddress.ip_address(sock.getsockname()[0]).is_loopback
