"""Runs an audit: first the engine under test, then the cold one, so that only one is in memory."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator

from hybridserve.engine.core import Engine
from hybridserve.options import EngineOptions
from hybridserve.runner.background import wait_for
from hybridserve.setup import startup
from hybridserve.setup.model import formats_for
from hybridserve.text.input_processor import InputProcessor
from hybridserve.tools.audit.cases import TIERS, Case, EngineFailure, Kind
from hybridserve.tools.audit.cold import ColdEngine, cold_options
from hybridserve.tools.audit.driver import CaseResult, run_case
from hybridserve.tools.audit.judge import Tolerance, calibrate, judge, narrowest
from hybridserve.tools.audit.report import Fault, KindTotals, Report
from hybridserve.tools.audit.workload import Boundaries, Workload
from hybridserve.utils import console
from hybridserve.utils.console import log

type CaseMaker = Callable[[Engine, InputProcessor], list[Case]]


def audit(model: str, options: EngineOptions, only: Collection[Kind] = ()) -> Report:
    """Runs the kinds of case in `only`, or else every kind but those of tiers that are not configured."""
    has_host = options.tiered and (options.hicache_size != 0 or options.hicache_ratio is not None)
    configured = {Kind.HOST: has_host, Kind.STORAGE: options.hicache_storage is not None}
    if lacking := [tier for tier in TIERS if tier in only and not configured[tier]]:
        option = "--hicache-size" if lacking[0] is Kind.HOST else "--hicache-storage"
        raise ValueError(f"--only {lacking[0]} needs that tier; see {option}.")
    kinds = only or [kind for kind in Kind if configured.get(kind, True)]

    def make_cases(engine: Engine, input_processor: InputProcessor) -> list[Case]:
        sizes, limits = engine.executor.sizes, input_processor.limits
        room = limits.longest
        boundaries = Boundaries(options.window, sizes.page_size, sizes.buckets.max_tokens, room)
        # A CPU compiles each batch size when it first meets it.
        burst_size = 8 if engine.executor.device.platform == "cpu" else 40
        workload = Workload(boundaries, input_processor, options.seed, burst_size)
        return [case for case in workload.cases() if case.kind in kinds]

    return _run(model, options, kinds, make_cases, measured=None)


def replay(model: str, options: EngineOptions, case: Case, measured: Tolerance) -> Report:
    """Runs a saved case. One case is too few to measure noise, so the tolerance is at least `measured`."""
    return _run(model, options, [case.kind], lambda *_: [case], measured)


def _run(
    model: str, options: EngineOptions, kinds: Collection[Kind], cases: CaseMaker, measured: Tolerance | None
) -> Report:
    _, config = startup.open_config(model, options)
    formats = formats_for(config, options)
    rows = {kind: KindTotals() for kind in Kind if kind in kinds}
    report = Report(rows, Tolerance("float32"), speculates=bool(options.speculation), replays=bool(measured))
    stage = "configured"
    try:
        with _started(model, options, stage) as (engine, input_processor):
            report.tolerance = Tolerance(narrowest(formats.dtype, formats.kv_dtype, formats.state_dtype))
            report.caches = not engine.coordinators[0].off_because
            results = []
            for case in console.track("Running cases", cases(engine, input_processor)):
                results.append(result := run_case(case, engine, input_processor, options.hicache_timeout))
                report.rows[case.kind].count(result)
                if result.failure:
                    break
        if not any(result.attempts or result.failure for result in results):
            raise ValueError(
                "None of the audit's requests fits this engine; raise max_model_len or its cache."
            )
        stage = "cold"
        with _started(model, cold_options(options), stage) as (engine, input_processor):
            _judge_all(results, ColdEngine(engine, input_processor), report, measured)
    except EngineFailure as failure:
        report.stopped_by = f"the {stage} engine {failure}"
    return report


@contextlib.contextmanager
def _started(model: str, options: EngineOptions, stage: str) -> Iterator[tuple[Engine, InputProcessor]]:
    log.info(f"Starting the {stage} engine. Compiling makes its first requests slow.")
    try:
        engine, input_processor = startup.start(model, options)
        wait_for(engine.executor.runner.under_way())  # so that it audits the programs that will serve
    except (ValueError, OSError):  # the user's to mend, and no fault
        raise
    except Exception as error:
        raise EngineFailure.caused_by(error) from error
    try:
        yield engine, input_processor
    finally:
        with contextlib.suppress(RuntimeError):  # a step that raised has taken some arrays with it
            engine.close()


def _judge_all(
    results: list[CaseResult], cold: ColdEngine, report: Report, measured: Tolerance | None
) -> None:
    attempts = [attempt for result in results for attempt in result.attempts]
    for attempt in console.track("Answering cold", attempts):
        cold.answer(attempt)
    tolerance = calibrate(report.tolerance.dtype, attempts, cold)
    if measured and measured.dtype == tolerance.dtype:
        tolerance = dataclasses.replace(tolerance, noise=max(tolerance.noise, measured.noise))
    report.tolerance = tolerance
    for result in console.track("Comparing", results):
        case, row = result.case, report.rows[result.case.kind]
        for attempt in result.attempts:
            row.note(verdict := judge(attempt, cold, tolerance))
            if verdict.fault:
                needed = dataclasses.replace(case, asks=case.asks[: attempt.sent_by_its_end])
                row.faults.append(Fault(needed, verdict.fault, attempt, cold.answer(attempt)))
