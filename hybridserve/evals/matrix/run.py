"""An evaluation from start to end: one engine at a time, with the results saved after each."""

import dataclasses
import json
import os
import re
from collections.abc import Collection
from pathlib import Path

from hybridserve.async_llm import AsyncLLM
from hybridserve.console import log
from hybridserve.engine import startup
from hybridserve.evals.audit.judge import narrowest
from hybridserve.evals.matrix import plot, report, settings
from hybridserve.evals.matrix.compare import compare
from hybridserve.evals.matrix.configurations import configurations
from hybridserve.evals.matrix.replies import digest
from hybridserve.evals.matrix.results import Results, Run
from hybridserve.evals.matrix.stopwatch import Stopwatch
from hybridserve.evals.matrix.suite import Suite
from hybridserve.evals.mixed_batch import MixedBatchLLM
from hybridserve.evals.tiered import start_afresh
from hybridserve.options import EngineOptions
from hybridserve.runner.device import claim_device

_RESULTS, _PLOT = "results.json", "plot.png"


def evaluate(
    model: str, options: EngineOptions, chosen: Collection[str], suite: Suite, output: Path | None
) -> bool:
    """Prints the report, and returns whether every configuration held the cold score."""
    _, config = startup.open_model(model)
    matrix = configurations(options, config, chosen)
    # The last asks the most of the checkpoint. It also runs first, so that what cannot start wastes nothing.
    model_folder, _ = startup.open_model(model, [*matrix.values()][-1])
    claim_device(options.gpu_memory_utilization)  # before anything else starts JAX with its own limit
    described = json.loads(json.dumps(settings.describe(model, model_folder, options, matrix, suite)))
    folder = output or _default_folder(model, suite, digest(described))
    _make_writable(folder)
    dtype = config.dtype if options.dtype == "auto" else options.dtype
    fresh = Results(described, narrowest(dtype, options.kv_cache_dtype.replace("auto", dtype)))
    results = _resumed(fresh, folder / _RESULTS)

    for name in reversed(results.missing):
        log.info(f"Running {name}, {len(results.runs) + 1} of {len(matrix)}.")
        results.runs[name] = _run(model, matrix[name], suite, folder / name)
        (folder / _PLOT).unlink(missing_ok=True)  # an earlier run's
        if results.missing:
            results.save(folder / _RESULTS)
    rows = compare(results)
    results.save(folder / _RESULTS, [dataclasses.asdict(row) for row in rows])
    print(report.text(results, rows), flush=True)
    plot.draw(report.title(results), rows, folder / _PLOT)
    log.info(f"Wrote {folder / _RESULTS} and {folder / _PLOT}.")
    return not any(row.below_cold for row in rows)


def _default_folder(model: str, suite: Suite, settings_digest: str) -> Path:
    name = f"{Path(os.path.abspath(model)).name}-{suite.name}"
    return Path("eval-results", re.sub(r"[^\w.-]+", "-", name)[:100] + f"-{settings_digest[:8]}")


def _make_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(f"Cannot make the folder {folder} ({error.strerror}); see --output.") from error
    if not os.access(folder, os.W_OK):
        raise ValueError(f"The folder {folder} is read-only; see --output.")


def _resumed(fresh: Results, path: Path) -> Results:
    """A finished evaluation runs anew, since what has changed, such as code, may not be a setting."""
    if not path.exists():
        return fresh
    saved = Results.load(path)
    if difference := settings.first_difference(saved.settings, fresh.settings):
        raise ValueError(
            f"{path} is from another experiment ({difference} differs); delete it or choose another --output."
        )
    if not saved.missing:
        log.info(f"{path} is finished, and this run will replace it.")
        return fresh
    log.info(f"Resuming {path}, which has {', '.join(saved.runs)}.")
    return saved


def _run(model: str, options: EngineOptions, suite: Suite, folder: Path) -> Run:
    front = AsyncLLM if suite.served else MixedBatchLLM
    with front(model, **dataclasses.asdict(options)) as llm:
        start_afresh(llm)  # or a store would answer from another configuration's run
        with Stopwatch() as watch:
            outcomes = suite.run(llm, folder)
        stats = llm.stats()
    counts = stats.prompt_tokens, stats.cached_tokens, stats.draft_tokens, stats.accepted_tokens
    return Run(watch.seconds, watch.compile_seconds, *counts, outcomes)
