"""Refuses the requests that a web page can make its visitor's browser send to a local server."""

import ipaddress
import re

from starlette.datastructures import Headers

from hybridserve.server.errors import ApiError

_JSON = re.compile(r"application/([\w.-]+\+)?json\s*(;.*)?", re.IGNORECASE)


def require_json(headers: Headers, body: bytes) -> None:
    """A page can post text, a form or untyped bytes anywhere. For JSON, its browser first asks the server."""
    kind = headers.get("content-type", "")
    if not _JSON.fullmatch(kind) and ("origin" in headers or (kind and body)):
        given = f", not {kind!r}" if kind else ""
        message = f'A POST needs the header "Content-Type: application/json"{given}.'
        raise ApiError(415, message, code="unsupported_media_type")


def refuse_rebinding(headers: Headers, own_name: str) -> None:
    """A page whose own name is made to resolve to this machine can send anything, and read the reply."""
    host = headers.get("host", "").lower()
    # A page can have its origin sent as "null", by its referrer policy.
    from_that_host = headers.get("origin", "").lower() in (f"http://{host}", f"https://{host}", "null")
    name = re.sub(r":\d*$", "", host).strip("[]").removesuffix(".")
    if from_that_host and not (name in ("localhost", own_name.lower()) or _cannot_be_rebound(name)):
        message = f"A web page may reach this server as {host!r} only if the server has an --api-key."
        raise ApiError(403, message, code="forbidden_origin")


def _cannot_be_rebound(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name.endswith(".localhost")
    return True
