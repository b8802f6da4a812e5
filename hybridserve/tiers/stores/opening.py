from hybridserve.tiers.stores.folder import FolderStore
from hybridserve.tiers.stores.guarded import Guarded
from hybridserve.tiers.stores.interface import Store
from hybridserve.tiers.stores.locations import cause_of, redacted, scheme_of


def open_store(location: str, *, size: int, timeout: float) -> Store:
    """Raises ValueError unless the store can be reached.

    `size` is a folder's limit in bytes, and `timeout` the seconds that any later call may take.
    """
    if not location.strip():
        raise ValueError("The store's location is empty: give a folder or a URL.")
    try:
        return Guarded(_connect(location, size, timeout), location, timeout)
    except Exception as error:  # each client has errors of its own
        cause = cause_of(error, location)
    # Raised outside the `except`, so that the client's own error is not chained to it.
    raise ValueError(f"Cannot use {redacted(location)} as a store: {cause}.")


def _connect(location: str, size: int, timeout: float) -> Store:
    if scheme_of(location) is None:
        return FolderStore(location, size)
    raise ValueError("its scheme is unknown")
