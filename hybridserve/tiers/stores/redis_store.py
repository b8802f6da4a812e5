"""A store in Redis, or in a server that speaks its protocol. The server evicts."""

import os
from collections.abc import Sequence
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from hybridserve.tiers.stores.locations import REDIS_PASSWORD, redacted

PREFIX = "hybridserve:"


class RedisStore:
    def __init__(self, url: str, timeout: float) -> None:
        self.name = redacted(url)
        parts = urlsplit(url)
        if parts.scheme != "unix" and not (parts.path.strip("/") or "0").isdigit():
            raise ValueError("what follows the port must be a database's number")  # the client would use 0
        self._client = redis.Redis.from_url(
            url,
            password=os.environ.get(REDIS_PASSWORD) or None,  # one in the URL comes first
            socket_timeout=timeout,
            socket_connect_timeout=timeout,
            # Once, for a pooled connection that the server has dropped meanwhile.
            retry=Retry(NoBackoff(), 1, supported_errors=(redis.ConnectionError,)),
        )
        if self._client.get_connection_kwargs().get("decode_responses"):
            raise ValueError("entries are binary, so decode_responses cannot be set")
        try:
            self._client.ping()
        except redis.AuthenticationError:
            self.close()
            raise ValueError(
                f"its password is wrong or missing; it comes from the URL, or else from {REDIS_PASSWORD}"
            ) from None

    def has(self, keys: Sequence[str]) -> list[bool]:
        return [bool(count) for count in self._for_each("TOUCH", keys)]  # EXISTS would not count as a use

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        return self._for_each("GET", keys)

    def put(self, key: str, value: bytes) -> None:
        self._client.set(PREFIX + key, value)

    def delete(self, key: str) -> None:
        self._client.delete(PREFIX + key)

    def close(self) -> None:
        self._client.close()

    def _for_each(self, command: str, keys: Sequence[str]) -> list[bytes | None]:
        with self._client.pipeline(transaction=False) as pipeline:
            for key in keys:
                pipeline.execute_command(command, PREFIX + key)
            return pipeline.execute()
