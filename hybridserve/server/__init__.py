"""The OpenAI-compatible HTTP server."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hybridserve.server.lifecycle import running

__all__ = ["running"]


def __getattr__(name: str) -> Any:
    """Imports `running` lazily, so that `--help` does not wait for FastAPI and jax."""
    if name in __all__:
        return getattr(importlib.import_module("hybridserve.server.lifecycle"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
