"""From a location to its store. Each client is imported only when its scheme is asked for."""

import importlib.util
from urllib.parse import unquote

from hybridserve.tiers.stores.folder import FolderStore
from hybridserve.tiers.stores.guarded import Guarded
from hybridserve.tiers.stores.interface import Store
from hybridserve.tiers.stores.locations import (
    cause_of,
    redacted,
    require_clear_url,
    require_scheme_for_address,
    scheme_of,
)
from hybridserve.utils.workers import Workers

LONGEST_START = 60.0
"""Seconds, for a client with no time-out of its own. Importing one can take longer than a call may."""

_CLIENTS = {  # scheme: module and extra
    **dict.fromkeys(("redis", "rediss", "unix"), ("redis", "redis")),
    **dict.fromkeys(("s3", "s3a"), ("s3fs", "s3")),
    **dict.fromkeys(("gs", "gcs"), ("gcsfs", "gcs")),
    "mooncake": ("mooncake", "mooncake"),
}
_ANY_FILESYSTEM = "fsspec", "s3"


def check_location(location: str) -> None:
    """Raises ValueError for what is wrong with a location that shows without reaching it."""
    if not location.strip():
        raise ValueError("The store's location is empty: give a folder or a URL.")
    require_scheme_for_address(location)
    if (scheme := scheme_of(location)) is None:
        return
    try:
        require_clear_url(location)
        module, extra = _CLIENTS.get(scheme, _ANY_FILESYSTEM)
        if importlib.util.find_spec(module) is None:
            raise ValueError(f"it needs {module}; in hybridserve's clone, run `pip install '.[{extra}]'`")
    except ValueError as error:
        cause = str(error)
    else:
        return
    raise ValueError(f"Cannot use {redacted(location)} as a store: {cause}.")


def open_store(location: str, *, size: int, timeout: float) -> Store:
    """Raises ValueError unless the store can be reached.

    `size` is a folder's limit in bytes, and `timeout` the seconds that any later call may take.
    """
    check_location(location)
    try:
        return Guarded(_open(location, size, timeout), location, timeout)
    except Exception as error:  # each client has errors of its own
        cause = cause_of(error, location)
    # Raised outside the `except`, so that the client's own error is not chained to it.
    raise ValueError(f"Cannot use {redacted(location)} as a store: {cause}.")


def _open(location: str, size: int, timeout: float) -> Store:
    if (scheme := scheme_of(location)) is None:
        return FolderStore(location, size)
    rest = location.strip().partition("://")[2]
    if scheme in ("file", "local"):
        return FolderStore(unquote(rest), size)
    module, _ = _CLIENTS.get(scheme, _ANY_FILESYSTEM)
    starter = Workers("store-start")
    connecting = starter.submit(lambda: _connect(module, f"{scheme}://{rest}", timeout))
    starter.close()
    try:
        return connecting.result(max(timeout, LONGEST_START))
    except TimeoutError:
        raise ValueError("it does not answer") from None


def _connect(module: str, url: str, timeout: float) -> Store:
    if module == "redis":
        from hybridserve.tiers.stores.redis_store import RedisStore

        return RedisStore(url, timeout)
    if module == "mooncake":
        from hybridserve.tiers.stores.mooncake_store import MooncakeStore

        return MooncakeStore(url, timeout)
    from hybridserve.tiers.stores.filesystems import open_filesystem

    return open_filesystem(url, timeout)
