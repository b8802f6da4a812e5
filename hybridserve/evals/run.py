"""An evaluation from start to end: one engine at a time, with each answer kept as it finishes."""

import dataclasses
import json
import os
import re
from collections.abc import Callable, Collection
from pathlib import Path

from hybridserve.async_llm import AsyncLLM
from hybridserve.evals.matrix import plot, report, settings
from hybridserve.evals.matrix.compare import compare
from hybridserve.evals.matrix.configurations import configurations
from hybridserve.evals.matrix.folder import JOURNAL, PLOT, RESULTS, begin, claimed
from hybridserve.evals.matrix.journal import Journal, Totals
from hybridserve.evals.matrix.replies import digest
from hybridserve.evals.matrix.results import Results, Run
from hybridserve.evals.matrix.stopwatch import Stopwatch
from hybridserve.evals.matrix.suite import Suite
from hybridserve.llm import LLM
from hybridserve.options import EngineOptions
from hybridserve.setup import startup
from hybridserve.setup.devices import claim_device
from hybridserve.tools.audit.judge import narrowest
from hybridserve.tools.tiered import start_afresh
from hybridserve.utils.console import log

_COUNTS = "prompt_tokens", "cached_tokens", "draft_tokens", "accepted_tokens"


def evaluate(
    model: str,
    options: EngineOptions,
    chosen: Collection[str],
    suite: Suite,
    output: Path | None,
    only: str | None = None,
) -> bool:
    """Prints the report, and returns whether every item ran and every configuration held the cold score."""
    _, config = startup.open_model(model)
    matrix = configurations(options, config, chosen, only)
    # The last asks the most of the checkpoint. It also runs first, so that what cannot start wastes nothing.
    files = settings.ModelFiles(model, [*matrix.values()][-1])
    claim_device(options.gpu_memory_utilization)  # before anything else starts JAX with its own limit
    described = json.loads(json.dumps(settings.describe(model, files, options, matrix, suite)))
    folder = output or _default_folder(described["model"], suite, digest(described))
    dtype = config.dtype if options.dtype == "auto" else options.dtype
    fresh = Results(described, narrowest(dtype, options.kv_cache_dtype.replace("auto", dtype)))

    with claimed(folder):
        results = begin(folder, fresh)
        for name in reversed(results.missing):
            log.info(f"Running {name}, {len(results.runs) + 1} of {len(matrix)}.")
            results.runs[name] = _run(model, name, matrix[name], suite, folder, files.require_unchanged)
            if results.missing:
                results.save(folder / RESULTS)
        rows = compare(results)
        results.save(folder / RESULTS, [dataclasses.asdict(row) for row in rows])
        (folder / JOURNAL).unlink()
        print(report.text(results, rows), flush=True)
        plot.draw(report.title(results), rows, folder / PLOT)
    log.info(f"Wrote {folder / RESULTS} and {folder / PLOT}.")
    return not any(row.below_cold or row.errors for row in rows)


def _default_folder(model: str, suite: Suite, settings_digest: str) -> Path:
    name = f"{Path(os.path.abspath(model)).name}-{suite.name}"
    return Path("eval-results", re.sub(r"[^\w.-]+", "-", name)[:100] + f"-{settings_digest[:8]}")


def _run(
    model: str, name: str, options: EngineOptions, suite: Suite, folder: Path, check_files: Callable[[], None]
) -> Run:
    front = AsyncLLM if suite.served else LLM
    with front(model, **dataclasses.asdict(options)) as llm:
        check_files()  # now that they are loaded
        start_afresh(llm)  # or a store would answer from another configuration's run

        def measure() -> Totals:
            stats = llm.stats()
            return watch.read()._asdict() | {count: getattr(stats, count) for count in _COUNTS}

        with Journal(folder / JOURNAL, name, measure) as journal, Stopwatch() as watch:
            if journal.kept:
                log.info(f"{len(journal.kept):,} of its answers were kept, and it goes on from there.")
            outcomes = suite.run(llm, folder / name, journal)
            return Run(**journal.totals(), outcomes=outcomes)
