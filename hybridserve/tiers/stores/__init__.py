"""Where cache entries outlive the process: a folder, a bucket, Redis or Mooncake."""

from hybridserve.tiers.stores.interface import Store, StoreError
from hybridserve.tiers.stores.locations import redacted
from hybridserve.tiers.stores.opening import check_location, open_store

__all__ = ["Store", "StoreError", "check_location", "open_store", "redacted"]
