"""`hybridserve audit`: checks that the engine's answers equal those with no cache and no speculation."""

import contextlib
import dataclasses
import os
import shlex
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from hybridserve.cli.flags import MODEL_HELP, engine_flags
from hybridserve.options import EngineOptions
from hybridserve.tools.audit.cases import Kind
from hybridserve.tools.presets import model_or_preset
from hybridserve.utils import checks
from hybridserve.utils.console import log

_FAULT_FILE = Path("audit-fault.json")


@engine_flags
def audit(
    model: Annotated[str | None, typer.Argument(help=f"{MODEL_HELP} With --replay, the saved one.")] = None,
    *,
    only: Annotated[
        list[str] | None, typer.Option(help=f"A kind of case to run; may be repeated: {', '.join(Kind)}.")
    ] = None,
    save: Annotated[Path, typer.Option(help="Where the smallest failing case goes.")] = _FAULT_FILE,
    replay: Annotated[
        Path | None, typer.Option(help="Run a saved case again, with its options but for the flags given.")
    ] = None,
    engine: dict[str, Any],
) -> None:
    """Check that caching, speculation, batching, preemption and tiers leave every answer as it is cold."""
    options = EngineOptions(**engine)
    options.require_one_host("audit")
    for kind in only or ():
        checks.one_of("--only", kind, tuple(map(str, Kind)))
    if replay and only:
        raise ValueError("--replay runs one saved case, so --only does not go with it.")
    if not replay and (save.is_dir() or not os.access(save.parent, os.W_OK)):
        raise ValueError(f"A failing case could not be written to {save}; choose another file with --save.")

    from hybridserve.tools.audit import run, saved

    earlier = saved.load(replay) if replay else None
    store_given = options.hicache_storage is not None
    if earlier:
        unpinned: dict[str, Any] = {} if model in (None, earlier.model) else {"revision": None}
        model = model or earlier.model
        options = dataclasses.replace(earlier.options, **unpinned | _not_default(options))
    if model is None:
        raise ValueError("Name a model to audit, or a saved case with --replay.")
    with model_or_preset(model) as (source, overrides), contextlib.ExitStack() as stack:
        store = stack.enter_context(_scratch_store()) if options.hicache_storage and not store_given else {}
        options = dataclasses.replace(options, **overrides, **store)
        if earlier:
            report = run.replay(source, options, earlier.case, earlier.tolerance)
        else:
            report = run.audit(source, options, [Kind(kind) for kind in only or ()])
    print(report.text())
    if report.faults and not earlier:
        saved.save(save, model, options, report.faults[0], report.tolerance)
        print(f"It is saved. To run it again: hybridserve audit --replay {shlex.quote(str(save))}")
    if report.failed:
        raise typer.Exit(1)


@contextlib.contextmanager
def _scratch_store() -> Iterator[dict[str, Any]]:
    """A temporary store for a replay. The saved URL has no password, and may be someone else's store."""
    log.info("A temporary folder stands in for the saved case's store; --hicache-storage names another.")
    with tempfile.TemporaryDirectory(prefix="hybridserve-audit-") as folder:
        yield {"hicache_storage": folder}


def _not_default(options: EngineOptions) -> dict[str, Any]:
    defaults = dataclasses.asdict(EngineOptions())
    return {name: value for name, value in dataclasses.asdict(options).items() if value != defaults[name]}
