"""Mutual TLS for JAX's coordinator, so that only holders of the host key can join it or read its store."""

import datetime
import os
import socket
import ssl
import tempfile
import time
from typing import IO, NamedTuple

import jax
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from hybridserve.setup.hosts.key import HostKey

_SETTINGS = "jax_mtls_cert_file", "jax_mtls_key_file", "jax_mtls_ca_file"
_PEERS = "spiffe://hybridserve/"
"""Peers are known by this name, since a certificate cannot list every address at which host 0 is reached."""
_RETRY_SECONDS = 0.2
_HANDSHAKE_SECONDS = 20

_open_files: list[IO[bytes]] = []
"""JAX reads them again for as long as the job runs."""


class Credentials(NamedTuple):
    """The paths of PEM files."""

    certificate: str
    private_key: str
    authority: str


def is_set_up() -> bool:
    return any(getattr(jax.config, name) for name in _SETTINGS)


def set_up(credentials: Credentials) -> None:
    for name, path in zip(_SETTINGS, credentials, strict=True):
        jax.config.update(name, path)
    jax.config.update("jax_mtls_peer_uri_prefix", _PEERS)


def credentials_of(key: HostKey) -> Credentials:
    """Derives certificates from the host key. Every host gets the same authority, so trusts the others."""
    authority, host = _private_key(key, "authority"), _private_key(key, "host")
    leaf = (
        _certificate("host", host)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.SubjectAlternativeName([x509.UniformResourceIdentifier(_PEERS + "host")]), False)
    )
    root = _certificate("authority", authority).add_extension(x509.BasicConstraints(True, 0), critical=True)
    pem = serialization.Encoding.PEM
    return Credentials(
        _as_file(leaf.sign(authority, hashes.SHA256()).public_bytes(pem)),
        _as_file(host.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())),
        _as_file(root.sign(authority, hashes.SHA256()).public_bytes(pem)),
    )


def require_same_key(address: str, key: HostKey, credentials: Credentials, seconds: float) -> None:
    """Waits for host 0, and checks its key. With the wrong one JAX would retry silently, then crash."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.load_verify_locations(credentials.authority)
    context.load_cert_chain(credentials.certificate, credentials.private_key)
    context.set_alpn_protocols(["h2"])
    deadline = time.monotonic() + seconds
    while error := _handshake(address, context):
        if isinstance(error, ssl.SSLCertVerificationError):
            raise ValueError(key.mismatch(address))
        if type(error) is ssl.SSLError:  # not a mere hang-up, as from a proxy before host 0 has started
            raise ValueError(
                f"What listens at {address} is not host 0 of this version of hybridserve ({error}); "
                "check master_addr and master_port, and upgrade every host."
            )
        if time.monotonic() >= deadline:
            raise TimeoutError(f"Host 0 was not reached at {address} in {seconds:.0f} seconds ({error}).")
        time.sleep(_RETRY_SECONDS)


def _handshake(address: str, context: ssl.SSLContext) -> OSError | None:
    host, _, port = address.rpartition(":")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), _HANDSHAKE_SECONDS) as sock:
            context.wrap_socket(sock).close()
    except OSError as error:
        return error
    return None


def _private_key(key: HostKey, role: str) -> ec.EllipticCurvePrivateKey:
    number = int.from_bytes(key.sign(f"{role}'s private key")) >> 1  # 255 bits are under the curve's order
    return ec.derive_private_key(number + 1, ec.SECP256R1())


def _certificate(role: str, subject: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
    """A certificate that is valid at any time, so that no host's clock matters."""
    return x509.CertificateBuilder(
        issuer_name=x509.Name.from_rfc4514_string("CN=hybridserve authority"),
        subject_name=x509.Name.from_rfc4514_string(f"CN=hybridserve {role}"),
        public_key=subject.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=datetime.datetime(1970, 1, 1),
        not_valid_after=datetime.datetime(9999, 12, 31),
    )


def _as_file(content: bytes) -> str:
    """A temporary file's path. On Linux it is unlinked, so a killed host leaves no private key behind."""
    nameless = os.path.isdir("/proc/self/fd")
    file = tempfile.TemporaryFile() if nameless else tempfile.NamedTemporaryFile()  # noqa: SIM115
    file.write(content)
    file.flush()
    _open_files.append(file)
    return f"/proc/self/fd/{file.fileno()}" if nameless else file.name
