"""Runs an evaluation: the suite once for each configuration, on one engine at a time."""

import dataclasses
import json
import os
import re
import threading
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Self

import jax.monitoring

from hybridserve.async_llm import AsyncLLM
from hybridserve.evals import report, settings
from hybridserve.evals.journal import Journal, Totals
from hybridserve.evals.results import COLD, JOURNAL, PLOT, RESULTS, EvalResults, SuiteRun, claimed, resume
from hybridserve.evals.suites.base import Suite, digest
from hybridserve.llm import LLM
from hybridserve.models.config import ModelConfig
from hybridserve.options import NO_TIERS, EngineOptions
from hybridserve.setup import startup
from hybridserve.setup.devices import claim_device
from hybridserve.tools.audit.judge import narrowest
from hybridserve.utils import checks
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
    _, config = startup.open_config(model, options)
    matrix = configurations(options, config, chosen, only)
    # The last configuration needs the most files. It runs first, so that a failure to start comes early.
    files = settings.ModelFiles(model, [*matrix.values()][-1])
    claim_device(options.gpu_memory_utilization)  # before anything else starts JAX with its own limit
    described = json.loads(json.dumps(settings.describe(model, files, options, matrix, suite)))
    folder = output or _default_folder(described["model"], suite, digest(described))
    dtype = config.dtype if options.dtype == "auto" else options.dtype
    fresh = EvalResults(described, narrowest(dtype, options.kv_cache_dtype.replace("auto", dtype)))

    with claimed(folder):
        results = resume(folder, fresh)
        for name in reversed(results.missing):
            log.info(f"Running {name}, {len(results.runs) + 1} of {len(matrix)}.")
            results.runs[name] = _run(model, name, matrix[name], suite, folder, files.require_unchanged)
            if results.missing:
                results.save(folder / RESULTS)
        rows = report.compare(results)
        results.save(folder / RESULTS, [dataclasses.asdict(row) for row in rows])
        (folder / JOURNAL).unlink()
        print(report.text(results, rows), flush=True)
        report.draw(report.title(results), rows, folder / PLOT)
    log.info(f"Wrote {folder / RESULTS} and {folder / PLOT}.")
    return not any(row.below_cold or row.errors for row in rows)


def _default_folder(model: str, suite: Suite, settings_digest: str) -> Path:
    name = f"{Path(os.path.abspath(model)).name}-{suite.name}"
    return Path("eval-results", re.sub(r"[^\w.-]+", "-", name)[:100] + f"-{settings_digest[:8]}")


def _run(
    model: str, name: str, options: EngineOptions, suite: Suite, folder: Path, check_files: Callable[[], None]
) -> SuiteRun:
    front = AsyncLLM if suite.served else LLM
    with front(model, **dataclasses.asdict(options)) as llm:
        check_files()  # now that they are loaded
        llm._finish_compiling()
        llm._forget_every_prefix()  # or a store would answer from another configuration's run

        def measure() -> Totals:
            stats = llm.stats()
            return watch.read() | {count: getattr(stats, count) for count in _COUNTS}

        with Journal(folder / JOURNAL, name, measure) as journal, Stopwatch() as watch:
            if journal.kept:
                log.info(f"{len(journal.kept):,} of its answers were kept, and it goes on from there.")
            outcomes = suite.run(llm, folder / name, journal)
            return SuiteRun(**journal.totals(), outcomes=outcomes)


def configurations(
    options: EngineOptions, config: ModelConfig, chosen: Collection[str], only: str | None = None
) -> dict[str, EngineOptions]:
    """Returns each configuration's options by name, cold first. By default, all that the model allows."""
    if only is not None and chosen:
        raise ValueError("--only runs one configuration, so --config does not go with it.")
    flag, chosen = ("--config", chosen) if only is None else ("--only", [only])
    drafting = options.speculative_config or {"method": "mtp"}
    method = options.speculation.method if options.speculation else "mtp"
    switches = {
        COLD: (False, None),
        "cache": (True, None),
        method: (False, drafting),
        f"cache+{method}": (True, drafting),
    }
    for name in chosen:
        checks.one_of(flag, name, tuple(switches))
        if switches[name][0] and not options.enable_prefix_caching:
            raise ValueError(f"{flag} {name} does not go with --no-enable-prefix-caching.")
    if not chosen and not options.speculation and (reason := _why_no_mtp(config)):
        log.warning(
            f"No configuration speculates: {reason} "
            """--speculative-config '{"method": "ngram"}' needs no head."""
        )
        chosen = ["cache"]
    wanted = {only} if only else {COLD, *(chosen or switches)}
    return {
        name: dataclasses.replace(
            options, enable_prefix_caching=caches, speculative_config=drafts, **({} if caches else NO_TIERS)
        )
        for name, (caches, drafts) in switches.items()
        if name in wanted and (options.enable_prefix_caching or not caches)
    }


def _why_no_mtp(config: ModelConfig) -> str | None:
    if config.mtp is None:
        return "this checkpoint has no MTP head."
    if not config.mtp.declared:
        return """config.json lists no MTP head. To try one: --speculative-config '{"method": "mtp"}'."""
    return config.mtp.refusal


class Stopwatch:
    """Measures wall time, and counts the time that JAX spends compiling apart from it."""

    def __enter__(self) -> Self:
        self._spans: list[tuple[float, float]] = []  # disjoint, and in order
        self._compiling, self._lock = 0.0, threading.Lock()
        jax.monitoring.register_event_time_span_listener(self._note)
        self._start = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        jax.monitoring.unregister_event_time_span_listener(self._note)

    def read(self) -> Totals:
        with self._lock:
            seconds = max(0, time.perf_counter() - self._start - self._compiling)
            return {"seconds": seconds, "compile_seconds": self._compiling}

    def _note(self, event: str, start_time: float, end_time: float, **_: Any) -> None:
        if not event.startswith("/jax/core/compile/"):
            return
        with self._lock:
            # They nest: tracing a program traces the functions in it, which end first.
            while self._spans and self._spans[-1][1] > start_time:
                start, end = self._spans.pop()
                self._compiling -= end - start
                start_time, end_time = min(start, start_time), max(end, end_time)
            self._spans.append((start_time, end_time))
            self._compiling += end_time - start_time
