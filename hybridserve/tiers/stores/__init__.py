"""Where cache entries outlive the process: a folder, a bucket, Redis or Mooncake."""

from hybridserve.tiers.stores.interface import Store, StoreError
from hybridserve.tiers.stores.locations import redacted
from hybridserve.tiers.stores.opening import open_store

__all__ = ["Store", "StoreError", "open_store", "redacted"]
