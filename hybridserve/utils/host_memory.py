"""How much host memory there is, and how much of it XLA may pin for a GPU's host tier and n-gram table."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

from hybridserve.utils import console
from hybridserve.utils.console import log

_CGROUPS, _PROCESS_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")

PINNED_CAP_VARIABLE = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"
"""In GiB, despite its name. XLA reads it once, when JAX starts, and gives each GPU a pool of that size."""
_PREALLOCATE_VARIABLE = "XLA_PJRT_GPU_HOST_MEMORY_PREALLOCATE"
_XLA_DEFAULT, _XLA_DEFAULT_PREALLOCATED = 64, 16
_GIB = 1 << 30
_SHARE_OF_RAM = 0.75
_WITH_GAPS = 1.25
_IN_TRANSIT = 4 * _GIB
"""Room for entries that are being copied, which the tier's budget does not count."""


def host_bytes() -> int:
    """The machine's memory, or less if a container allows less."""
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *_cgroup_limits()])


def _cgroup_limits() -> Iterator[int]:
    for line in _text_of(_PROCESS_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            root, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
            innermost = Path(path.lstrip("/"))
            groups = innermost, *innermost.parents
            limits = (_text_of(_CGROUPS / root / group / name) for group in groups)
            yield from (int(limit) for limit in limits if limit.isdigit())


def _text_of(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def raise_pinned_cap() -> None:
    """Must come before JAX starts. It costs nothing, since a pool takes memory only as it fills."""
    if not _is_preallocated():
        cap = max(_XLA_DEFAULT, int(_SHARE_OF_RAM * host_bytes() / _GIB))
        os.environ.setdefault(PINNED_CAP_VARIABLE, str(cap))


def _pinned_cap() -> int:
    with contextlib.suppress(KeyError, ValueError):  # XLA also ignores what is not an integer
        return int(os.environ[PINNED_CAP_VARIABLE]) * _GIB
    return (_XLA_DEFAULT_PREALLOCATED if _is_preallocated() else _XLA_DEFAULT) * _GIB


def require_room_for_table(table_bytes: int) -> None:
    if table_bytes > _pinned_cap():
        raise ValueError(
            f"The n-gram table needs {console.size(table_bytes)} of pinned host memory for each GPU, "
            f"{_advice(table_bytes + _IN_TRANSIT)}."
        )


def can_pin_tier(tier_bytes: int, table_bytes: int) -> bool:
    """Whether a host tier fits under the cap, beside the n-gram table. It warns if not."""
    needed = int(_WITH_GAPS * tier_bytes) + table_bytes + _IN_TRANSIT
    if needed > _pinned_cap():
        log.warning(
            "The host tier is kept in ordinary memory, from which prefixes come back more slowly. Pinning it "
            f"needs {console.size(needed)}, {_advice(needed)}."
        )
    return needed <= _pinned_cap()


def _advice(needed: int) -> str:
    return (
        f"and XLA allows {console.size(_pinned_cap())}; set {PINNED_CAP_VARIABLE}={math.ceil(needed / _GIB)} "
        "before JAX starts"
    )


def _is_preallocated() -> bool:
    return os.environ.get(_PREALLOCATE_VARIABLE, "").lower() in ("1", "true")
