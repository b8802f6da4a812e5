"""Formatting that the tools share: tables, the machine's description, and options without passwords."""

import contextlib
import dataclasses
import importlib.metadata
import os
import platform
import shutil
from collections.abc import Iterable, Sequence
from typing import Any

import jax

from hybridserve.options import EngineOptions
from hybridserve.tiers.stores import redacted

_PACKAGES = (
    *("hybridserve", "jax", "jaxlib", "jax-cuda13-plugin", "jax-cuda12-plugin"),
    *("libtpu", "flax", "transformers"),
)


def describe_machine() -> list[str]:
    devices = jax.local_devices()
    versions = []
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{name} {importlib.metadata.version(name)}")
    lines = [
        f"Devices:  {len(devices)} x {devices[0].device_kind} ({devices[0].platform})",
        f"Host:     {platform.system()} {platform.machine()}, {os.cpu_count()} cores",
        f"Versions: Python {platform.python_version()}, {', '.join(versions)}",
    ]
    if devices[0].platform == "cpu" and shutil.which("nvidia-smi"):
        lines.append(
            "Note:     this machine has NVIDIA's tools, but JAX uses no GPU; is the `cuda` extra installed?"
        )
    return lines


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Formats a Markdown table."""
    lines = header, ["---", *["---:"] * (len(header) - 1)], *rows
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def aligned_table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Formats plain-text rows that each have a name, some right-aligned figures and a verdict."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, figures, widths[1:]), verdict]).rstrip()
        for name, *figures, verdict in rows
    ]


def without_secrets(options: EngineOptions) -> dict[str, Any]:
    """Returns the options with the store's password redacted, for a file that may be shared."""
    location = options.hicache_storage and redacted(os.fspath(options.hicache_storage))
    return dataclasses.asdict(options) | {"hicache_storage": location}
