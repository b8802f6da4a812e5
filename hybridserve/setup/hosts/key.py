"""The secret that the hosts of a job share. It is one file, and never crosses the network."""

import contextlib
import hmac
import os
import secrets
import tempfile
from pathlib import Path

_SHORTEST = 32


class HostKey:
    def __init__(self, path: Path, secret: bytes) -> None:
        self.path, self._secret = path, secret

    def sign(self, purpose: str, message: bytes = b"") -> bytes:
        """An HMAC that covers `purpose`, so that a signature cannot be reused for another."""
        return hmac.digest(self._secret, purpose.encode() + b"\0" + message, "sha256")

    def signed(self, signature: bytes, purpose: str, message: bytes) -> bool:
        return hmac.compare_digest(signature, self.sign(purpose, message))

    def mismatch(self, address: str) -> str:
        return (
            f"Host 0 at {address} has another host key than this host. Copy host 0's "
            f"~/.config/hybridserve/host-key (under $XDG_CONFIG_HOME, if that is set there) over {self.path} "
            "on this host, with mode 0600, and start again."
        )


def load_key() -> HostKey:
    """Reads the host key, or makes it if it is missing, so hosts that share a home need no set-up."""
    path = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "hybridserve" / "host-key"
    try:
        if not path.exists():
            _create(path)
        status, secret = path.stat(), path.read_bytes().strip()
    except OSError as error:
        raise ValueError(
            f"Cannot use {path} as the host key ({error.strerror}); set XDG_CONFIG_HOME to a folder that "
            "this user can write, or that holds hybridserve/host-key."
        ) from None
    # As in ssh, another owner's file passes: a mounted secret is often root's, and read through its group.
    if status.st_uid == os.getuid() and status.st_mode & 0o077:
        raise ValueError(f"Other users have access to the host key; run `chmod 600 {path}`.")
    if len(secret) < _SHORTEST:
        raise ValueError(
            f"The host key {path} has under {_SHORTEST} characters; copy host 0's over it, or on host 0 "
            "delete it to have a new one made."
        )
    return HostKey(path, secret)


def _create(path: Path) -> None:
    """Writes a new key. If hosts race, the first wins: a link, unlike a rename, replaces nothing."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        print(secrets.token_hex(32), file=draft, flush=True)
        os.fsync(draft.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)
