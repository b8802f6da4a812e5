"""API keys: who may ask, and whose cached prefixes they may reuse."""

import hashlib
import hmac
import json
from collections.abc import Iterable

from starlette.datastructures import Headers

from hybridserve.server.errors import ApiError


class Keys:
    def __init__(self, keys: Iterable[str]) -> None:
        self._digests = {_digest(key.strip().encode()) for key in keys}

    def __len__(self) -> int:
        return len(self._digests)

    def require(self, headers: Headers) -> bytes:
        """Returns the digest of the request's key."""
        scheme, _, key = headers.get("authorization", "").partition(" ")
        given = _digest(key.strip().encode("latin-1"))
        if scheme.lower() != "bearer" or not sum(hmac.compare_digest(given, own) for own in self._digests):
            message = 'This server needs a valid API key, sent as "Authorization: Bearer KEY".'
            raise ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
        return given

    def salt(self, headers: Headers, cache_salt: str | None) -> str | None:
        """The salt to cache a request under. On a shared prefix, `cached_tokens` would reveal a prompt.

        Stored prefixes are named by this, so changing it would make them all miss.
        """
        if len(self) < 2 or cache_salt == "":  # the engine refuses an empty one
            return cache_salt
        return hmac.digest(self.require(headers), json.dumps(cache_salt).encode(), "sha256").hex()


def _digest(key: bytes) -> bytes:
    """Digests are all as long, so comparing them does not even tell a key's length."""
    return hashlib.sha256(key).digest()
