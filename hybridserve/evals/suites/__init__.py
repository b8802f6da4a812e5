"""The suites that `hybridserve eval` can run, by their names for `--suite`."""

import importlib
import inspect
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # it imports the engine, which `--help` must not wait for
    from hybridserve.evals.suites.base import Suite

# Each is imported only when it is asked for, since some need the optional `eval` extra.
SUITES = {
    "recall": "hybridserve.evals.suites.recall:RecallSuite",
    "tool-eval-bench": "hybridserve.evals.suites.tool_eval:ToolEvalSuite",
    "lm-eval": "hybridserve.evals.harness.suite:HarnessSuite",
}
_FILE_SUITE = "hybridserve.evals.suites.user_file:FileSuite"
_EXTRA = "lm_eval", "tool-eval-bench"
_FLAGS = {"tasks": "task"}


def open_suite(name: str, seed: int, **flags: Any) -> "Suite":
    """Constructs a suite, and refuses any flag that was given but is not a parameter of its constructor."""
    if name not in SUITES and not Path(name).exists():
        raise ValueError(f"--suite must be {', '.join(SUITES)} or a file, and there is no file {name!r}.")
    module, _, class_name = SUITES.get(name, _FILE_SUITE).partition(":")
    try:
        kind = getattr(importlib.import_module(module), class_name)
        taken = inspect.signature(kind).parameters
        for flag, value in flags.items():
            if value and flag not in taken:
                spelt = _FLAGS.get(flag, flag).replace("_", "-")
                raise ValueError(f"--{spelt} does not go with --suite {name}.")
        values = flags | {"seed": seed, "path": Path(name)}
        return kind(**{flag: value for flag, value in values.items() if flag in taken})
    except ModuleNotFoundError as error:
        if error.name not in _EXTRA:
            raise
        raise ValueError(f"--suite {name} needs the eval extra: pip install '.[eval]' in a clone.") from None
