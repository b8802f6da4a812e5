"""An audit from start to end: the configured engine, then the cold one, and never both at once."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator

from hybridserve.engine.core import Engine
from hybridserve.options import EngineOptions
from hybridserve.setup import startup
from hybridserve.setup.model import formats_for
from hybridserve.text.input_processor import InputProcessor
from hybridserve.tools.audit.cases import TIERS, Case, EngineFailure, Kind
from hybridserve.tools.audit.cold import Cold, cold_options
from hybridserve.tools.audit.driver import Played, play
from hybridserve.tools.audit.judge import Tolerance, calibrate, judge, narrowest
from hybridserve.tools.audit.report import Fault, KindTotals, Report
from hybridserve.tools.audit.workload import Boundaries, Workload
from hybridserve.utils import console
from hybridserve.utils.console import log

type CaseMaker = Callable[[Engine, InputProcessor], list[Case]]


def audit(model: str, options: EngineOptions, only: Collection[Kind] = ()) -> Report:
    """By default it runs every kind of case, but for those of tiers that are not configured."""
    has_host = options.tiered and (options.hicache_size != 0 or options.hicache_ratio is not None)
    configured = {Kind.HOST: has_host, Kind.STORAGE: options.hicache_storage is not None}
    if lacking := [tier for tier in TIERS if tier in only and not configured[tier]]:
        option = "--hicache-size" if lacking[0] is Kind.HOST else "--hicache-storage"
        raise ValueError(f"--only {lacking[0]} needs that tier; see {option}.")
    kinds = only or [kind for kind in Kind if configured.get(kind, True)]

    def make_cases(engine: Engine, input_processor: InputProcessor) -> list[Case]:
        sizes, limits = engine.executor.sizes, input_processor.limits
        room = min(limits.context, limits.pool)
        boundaries = Boundaries(options.window, sizes.page_size, sizes.buckets.max_tokens, room)
        burst_size = (
            8 if engine.executor.device.platform == "cpu" else 40
        )  # a CPU compiles each size it meets
        workload = Workload(boundaries, input_processor, options.seed, burst_size)
        return [case for case in workload.cases() if case.kind in kinds]

    return _run(model, options, kinds, make_cases)


def replay(model: str, options: EngineOptions, case: Case, measured: Tolerance) -> Report:
    """One case is too few to measure noise on, so what the whole audit `measured` is the least allowed."""
    return _run(model, options, [case.kind], lambda *_: [case], measured)


def _run(
    model: str,
    options: EngineOptions,
    kinds: Collection[Kind],
    make_cases: CaseMaker,
    measured: Tolerance | None = None,
) -> Report:
    _, config = startup.open_model(model)
    formats = formats_for(config, options)
    rows = {kind: KindTotals() for kind in Kind if kind in kinds}
    report = Report(rows, Tolerance("float32"), speculates=bool(options.speculation), replays=bool(measured))
    stage = "configured"
    try:
        with _started(model, options, stage) as (engine, input_processor):
            report.tolerance = Tolerance(narrowest(formats.dtype, formats.kv_dtype, formats.state_dtype))
            report.caches = not engine.coordinators[0].off_because
            plays = _play_all(
                make_cases(engine, input_processor), engine, input_processor, report, options.hicache_timeout
            )
        if not any(played.exchanges or played.failure for played in plays):
            raise ValueError(
                "None of the audit's requests fits this engine; raise max_model_len or its cache."
            )
        stage = "cold"
        with _started(model, cold_options(options), stage) as (engine, input_processor):
            _judge_all(plays, Cold(engine, input_processor), report, measured)
    except EngineFailure as failure:
        report.stopped_by = f"the {stage} engine {failure}"
    return report


@contextlib.contextmanager
def _started(model: str, options: EngineOptions, stage: str) -> Iterator[tuple[Engine, InputProcessor]]:
    log.info(f"Starting the {stage} engine. Compiling makes its first requests slow.")
    try:
        engine, input_processor = startup.start(model, options)
    except (ValueError, OSError):  # the user's to mend, and no fault
        raise
    except Exception as error:
        raise EngineFailure.caused_by(error) from error
    try:
        yield engine, input_processor
    finally:
        with contextlib.suppress(RuntimeError):  # a step that raised has taken some arrays with it
            engine.close()


def _play_all(
    cases: list[Case], engine: Engine, input_processor: InputProcessor, report: Report, storage_timeout: float
) -> list[Played]:
    plays = []
    with console.progress("Running cases", len(cases)) as bar:
        for case in cases:
            plays.append(played := play(case, engine, input_processor, storage_timeout))
            report.rows[case.kind].count(played)
            if played.failure:
                break
            bar.update()
    return plays


def _judge_all(plays: list[Played], cold: Cold, report: Report, measured: Tolerance | None) -> None:
    exchanges = [exchange for played in plays for exchange in played.exchanges]
    with console.progress("Answering cold", len(exchanges)) as bar:
        for exchange in exchanges:
            cold.answer(exchange)
            bar.update()
    tolerance = calibrate(report.tolerance.dtype, exchanges, cold)
    if measured and measured.dtype == tolerance.dtype:
        tolerance = dataclasses.replace(tolerance, noise=max(tolerance.noise, measured.noise))
    report.tolerance = tolerance
    with console.progress("Comparing", len(plays)) as bar:
        for played in plays:
            case, row = played.case, report.rows[played.case.kind]
            for exchange in played.exchanges:
                row.note(verdict := judge(exchange, cold, tolerance))
                if verdict.fault:
                    needed = dataclasses.replace(case, asks=case.asks[: exchange.sent_by_its_end])
                    row.faults.append(Fault(needed, verdict.fault, exchange, cold.answer(exchange)))
            bar.update()
