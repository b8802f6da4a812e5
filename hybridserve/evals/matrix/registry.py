"""From the name of a suite, and the flags that go with it, to the suite."""

import importlib
from typing import Any

from hybridserve.evals.matrix.suite import Suite

# Each is imported only when it is asked for, since some need the optional `eval` extra.
_SUITES = {"lm-eval": "hybridserve.evals.harness.suite:HarnessSuite"}


def open_suite(name: str, **flags: Any) -> Suite:
    """lm-eval takes `tasks: list[str]`, `include_path: Path | None` and `limit: int | None`."""
    module, _, kind = _SUITES[name].partition(":")
    return getattr(importlib.import_module(module), kind)(**flags)
