"""Turns SGLang's flags for a storage back end into one `hicache_storage`."""

import json
from urllib.parse import urlencode

from hybridserve.tiers.stores import redacted
from hybridserve.tiers.stores.locations import require_scheme_for_address, scheme_of
from hybridserve.utils import checks

STORAGE = "--hicache-storage"
BACKEND, EXTRA_CONFIG = "--hicache-storage-backend", "--hicache-storage-backend-extra-config"

_SCHEMES = {
    "file": (None, "file", "local"),
    "mooncake": ("mooncake",),
    "redis": ("redis", "rediss", "unix"),
    "s3": ("s3", "s3a"),
    "gs": ("gs", "gcs"),
}
_MASTER = "master_server_address"
_MOONCAKE_SETTINGS = {
    **{name: name for name in ("protocol", "metadata_server", "local_hostname")},
    "device_name": "device",
    "global_segment_size": "segment_size",
}


def storage_location(backend: str | None, location: str | None, extra_config: str | None) -> str:
    if backend is not None:
        checks.one_of(BACKEND, redacted(backend), list(_SCHEMES))
    if backend is None or extra_config is not None:
        if backend != "mooncake" or location is not None:
            raise ValueError(f"{EXTRA_CONFIG} goes only with {BACKEND} mooncake, in place of {STORAGE}.")
        return _mooncake_url(extra_config or "")
    if location is None:
        if backend != "file":
            raise ValueError(f"{BACKEND} {backend} needs its address, as in {STORAGE} {backend}://...")
        from hybridserve.setup.devices import cache_folder

        return str(cache_folder() / "prefixes")
    require_scheme_for_address(location)
    if scheme_of(location) not in _SCHEMES[backend]:
        raise ValueError(f"{BACKEND} {backend} conflicts with {STORAGE} {redacted(location)}.")
    return location


def _mooncake_url(extra_config: str) -> str:
    """No value is repeated in an error, since `metadata_server` may hold a password."""
    try:
        values = json.loads(extra_config)
    except ValueError:
        values = None
    if not isinstance(values, dict) or not isinstance(master := values.pop(_MASTER, None), str):
        raise ValueError(f'{EXTRA_CONFIG} must be a JSON object with "{_MASTER}": "HOST:PORT".')
    checks.known_names(f"{EXTRA_CONFIG} key", values, _MOONCAKE_SETTINGS)
    query = urlencode({_MOONCAKE_SETTINGS[name]: value for name, value in values.items() if value})
    return f"mooncake://{master}?{query}".removesuffix("?")
