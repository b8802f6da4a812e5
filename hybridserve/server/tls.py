"""The server's TLS settings. Their files are read before the model loads, so this imports nothing slow."""

import contextlib
import os
import ssl
from collections.abc import Iterator

from hybridserve.server.options import ServerOptions


def ssl_context(options: ServerOptions) -> ssl.SSLContext | None:
    """Returns None for plain HTTP. Raises `ValueError`, which names the option, for a bad file."""
    if options.ssl_certfile is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    certificate = _readable("ssl_certfile", options.ssl_certfile)
    key = _readable("ssl_keyfile", options.ssl_keyfile) if options.ssl_keyfile else certificate
    with _reported_as(f"ssl_certfile {certificate} holds no certificate in PEM form."):
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_verify_locations(certificate)
    _load_key(context, certificate, key, options.ssl_keyfile_password)
    if options.ssl_ca_certs:
        with _reported_as(f"ssl_ca_certs {options.ssl_ca_certs} holds no certificate in PEM form."):
            context.load_verify_locations(_readable("ssl_ca_certs", options.ssl_ca_certs))
    context.verify_mode = ssl.VerifyMode(options.ssl_cert_reqs)
    if options.ssl_ciphers:
        with _reported_as(f"ssl_ciphers {options.ssl_ciphers!r} names no cipher that OpenSSL has."):
            context.set_ciphers(options.ssl_ciphers)
    return context


def _load_key(context: ssl.SSLContext, certificate: str, key: str, password: str | None) -> None:
    def give_password() -> str:
        """Without this, OpenSSL would ask at the terminal."""
        if password is None:
            raise ValueError(f"The key in {key} is encrypted, so it needs ssl_keyfile_password.")
        return password

    try:
        context.load_cert_chain(certificate, key, give_password)
    except ssl.SSLError as error:
        if error.reason:  # such as a key of another certificate, or one that is too short
            cause = error.reason.replace("_", " ").lower()
            raise ValueError(f"The key in {key} cannot be used with {certificate}: {cause}.") from None
        or_password = ", or ssl_keyfile_password is wrong" * (password is not None)
        raise ValueError(f"{key} holds no private key in PEM form{or_password}; see ssl_keyfile.") from None


def _readable(name: str, path: str) -> str:
    try:
        open(expanded := os.path.expanduser(path), "rb").close()
    except OSError as error:
        raise ValueError(f"Cannot read {name} {path}: {error.strerror}.") from None
    return expanded


@contextlib.contextmanager
def _reported_as(message: str) -> Iterator[None]:
    try:
        yield
    except ssl.SSLError:
        raise ValueError(message) from None
