"""Parses a store's location, and keeps its password out of every message."""

import os
import re
from urllib.parse import unquote, unquote_plus

# Not urlsplit: a password with an unescaped "/", "?", "#" or "@" must stay hidden too.
_URL = re.compile(
    r"(?P<scheme>[a-z][a-z0-9+.:_-]*):(?P<slashes>//?)"
    r"(?:(?P<login>(?!/|[^@]*[?&]\w+=).*)@)?(?P<address>[^?#]*)(?P<query>.*)",
    re.IGNORECASE | re.DOTALL,
)
_BARE_ADDRESS = re.compile(  # [LOGIN@]HOST:PORT, or USER:PASSWORD@HOST
    r"(?![./~])(?:(?P<login>.*)@)?(?P<address>(?:[\w.-]+|\[[\w:.%]+\])(?P<port>:\d+)?(?:/[^?]*)?)(?:\?.*)?",
    re.DOTALL,
)
_SECRET_PARAMETER = re.compile(
    r"[?&][^=&]*(?:pass|secret|token|key|sig|credential)[^=&]*=([^&]+)", re.IGNORECASE
)
REDIS_PASSWORD = "HYBRIDSERVE_REDIS_PASSWORD"
"""Other users of a machine can read a process's command line, but not its environment."""
_SECRET_VARIABLES = REDIS_PASSWORD, "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"
_LOGIN_IN_TEXT = re.compile(r"(?<=://)[^\s/]*@")
_LONGEST_CAUSE = 300


def scheme_of(location: str) -> str | None:
    match = _URL.fullmatch(location.strip())
    return match["scheme"].lower() if match else None


def redacted(location: str) -> str:
    """Without the user, the password and the query."""
    match = _URL.fullmatch(location.strip())
    if not match:
        if bare := _bare_address(location):
            return "..." if "?" in (bare["login"] or "") else bare["address"]
        return location
    return f"{match['scheme']}://{'...' if _ends_unclearly(match) else match['address']}"


def require_scheme_for_address(location: str) -> None:
    """Or a server's address would become a folder, with the password in its name."""
    if _bare_address(location):
        raise ValueError(
            f"{redacted(location)} looks like a server's address: put a scheme such as redis:// before it, "
            "or ./ for a folder of that name."
        )


def _bare_address(location: str) -> re.Match[str] | None:
    match = None if scheme_of(location) else _BARE_ADDRESS.fullmatch(location.strip())
    return match if match and (match["port"] or ":" in (match["login"] or "")) else None


def require_clear_url(location: str) -> None:
    match = _URL.fullmatch(location.strip())
    if match and match["slashes"] == "/":
        raise ValueError("a URL needs two slashes, and a Path keeps only one")
    # A client would take a part of such a password for the host, and repeat it in its errors.
    if match and (_ends_unclearly(match) or re.search(r"[/?#\[\]]", match["login"] or "")):
        raise ValueError("/, ?, #, @ and brackets in its password must be percent-encoded")


def _ends_unclearly(match: re.Match[str]) -> bool:
    """As in redis://:pass?word=x@host, where what seems to be the port is the password's start."""
    no_port = re.search(r":(?!\d+(/|$))", match["address"].rpartition("]")[2])
    return bool("@" in match["query"] and no_port)


def cause_of(error: BaseException, location: str) -> str:
    """A client's complaint, on one line and without secrets."""
    text = (error.strerror if isinstance(error, OSError) else None) or str(error) or type(error).__name__
    text = _LOGIN_IN_TEXT.sub("", text.replace(location, redacted(location)))
    for secret in sorted(_secrets(location), key=len, reverse=True):
        text = text.replace(secret, "***")
    return " ".join(text.split())[:_LONGEST_CAUSE].rstrip(". ")


def _secrets(location: str) -> set[str]:
    found = [os.environ.get(name, "") for name in _SECRET_VARIABLES]
    if match := _URL.fullmatch(location.strip()):
        found += [(match["login"] or "").split(":", 1)[-1], *_SECRET_PARAMETER.findall(match["query"])]
    return {form for secret in found for form in (secret, unquote(secret), unquote_plus(secret)) if form}
