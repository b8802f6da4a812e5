"""XLA's cap on a GPU's pinned host memory, which holds the host tier and an n-gram table."""

import contextlib
import math
import os

from hybridserve.setup.memory import host_bytes
from hybridserve.utils import console
from hybridserve.utils.console import log

CAP_VARIABLE = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"
"""In GiB, despite its name. XLA reads it once, when JAX starts, and gives each GPU a pool of that size."""
_PREALLOCATE_VARIABLE = "XLA_PJRT_GPU_HOST_MEMORY_PREALLOCATE"
_XLA_DEFAULT, _XLA_DEFAULT_PREALLOCATED = 64, 16
_GIB = 1 << 30
_SHARE_OF_RAM = 0.75
_WITH_GAPS = 1.25
_IN_TRANSIT = 4 * _GIB
"""Entries on their way to and from the devices and the store, which are outside the tier's budget."""


def raise_cap() -> None:
    """Before JAX starts. A pool takes memory only as it fills, unless it is preallocated."""
    if not _is_preallocated():
        os.environ.setdefault(CAP_VARIABLE, str(max(_XLA_DEFAULT, int(_SHARE_OF_RAM * host_bytes() / _GIB))))


def cap_bytes() -> int:
    with contextlib.suppress(KeyError, ValueError):  # XLA also ignores what is not an integer
        return int(os.environ[CAP_VARIABLE]) * _GIB
    return (_XLA_DEFAULT_PREALLOCATED if _is_preallocated() else _XLA_DEFAULT) * _GIB


def require_room_for_table(table_bytes: int) -> None:
    if table_bytes > cap_bytes():
        raise ValueError(
            f"The n-gram table needs {console.size(table_bytes)} of pinned host memory for each GPU, "
            f"{_advice(table_bytes + _IN_TRANSIT)}."
        )


def has_room_for_tier(tier_bytes: int, table_bytes: int) -> bool:
    """Warns if not."""
    needed = int(_WITH_GAPS * tier_bytes) + table_bytes + _IN_TRANSIT
    if needed > cap_bytes():
        log.warning(
            "The host tier is kept in ordinary memory, from which prefixes come back more slowly. Pinning it "
            f"needs {console.size(needed)}, {_advice(needed)}."
        )
    return needed <= cap_bytes()


def _advice(needed: int) -> str:
    return (
        f"and XLA allows {console.size(cap_bytes())}; set {CAP_VARIABLE}={math.ceil(needed / _GIB)} "
        "before JAX starts"
    )


def _is_preallocated() -> bool:
    return os.environ.get(_PREALLOCATE_VARIABLE, "").lower() in ("1", "true")
