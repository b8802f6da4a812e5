"""`hybridserve bench`: times the engine, load-tests a server, or replays a trace on the cache."""

import dataclasses
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from hybridserve.cli.flags import engine_flags, with_flags
from hybridserve.options import EngineOptions
from hybridserve.tools.bench.replay.recorded import USERS
from hybridserve.tools.bench.replay.synthetic import KINDS
from hybridserve.tools.bench.traffic.options import TrafficOptions
from hybridserve.tools.presets import BENCH_PRESET, PRESETS, model_or_preset
from hybridserve.utils import checks
from hybridserve.utils.console import log

DECODE_STEPS = 16
TRACE_MODEL, TRACE_REQUESTS = "qwen3.5-4b", 4000
_FOR_TRACES = (
    *("model", "trace", "num_requests", "seed", "users", "plot", "as_json"),
    *("revision", "hf_overrides"),
    *("kv_cache_memory_bytes", "block_size", "dtype", "kv_cache_dtype", "mamba_ssm_cache_dtype"),
    *("enable_hierarchical_cache", "hicache_size", "hicache_ratio"),
)
_FOR_BOTH = "model", "input_len", "output_len", "seed", "as_json"
_UNUSED_BY_TRAFFIC = {"random": ["prefix_len", "turns"], "shared-prefix": ["turns"], "agent": []}


@engine_flags
@with_flags("load", TrafficOptions)
def bench(
    context: typer.Context,
    model: Annotated[
        str | None,
        typer.Argument(
            help=f"A model, or real shapes with random weights: {', '.join(PRESETS)}. "
            f"Default: {BENCH_PRESET}. With --base-url, a name that the server knows; default: its first."
        ),
    ] = None,
    *,
    input_len: Annotated[
        int,
        typer.Option(
            min=8, help="Tokens in the prompt that times prefill. With --base-url, words that a request adds."
        ),
    ] = 512,
    output_len: Annotated[
        int | None,
        typer.Option(
            min=1,
            help=f"Decode steps to time; default: {DECODE_STEPS}. "
            f"With --base-url, tokens in a reply; default: {TrafficOptions.output_len}.",
        ),
    ] = None,
    batch_size: Annotated[
        list[int] | None, typer.Option(min=1, help="A decode batch size; may be repeated. Default: 1 and 8.")
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Each figure is the best of this many runs.")] = 3,
    prompt: Annotated[
        list[str] | None, typer.Option(help="A question on which to measure speculation; may be repeated.")
    ] = None,
    trace: Annotated[
        list[str] | None,
        typer.Option(
            help="Replays traffic on the cache alone, with no weights: a file, folder or archive of recorded "
            f"traffic, or {TRACE_REQUESTS:,} generated requests of {', '.join(KINDS)} or all; "
            f"may be repeated. The default model is then {TRACE_MODEL}."
        ),
    ] = None,
    users: Annotated[
        int | None,
        typer.Option(
            min=1, help=f"With --trace: how many recorded conversations are open at a time. Default: {USERS}."
        ),
    ] = None,
    plot: Annotated[
        Path | None,
        typer.Option(help="With --trace: replays more cache sizes, and plots them in this SVG, PNG or PDF."),
    ] = None,
    seed: Annotated[
        int | None,
        typer.Option(help="Seeds the engine; default: 0. With --base-url, the prompts; default: fresh ones."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
    load: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Measure prefill and decode speed, time to first token, the cache's hit rate, and speculation's gain.

    With --base-url, load any OpenAI-compatible server and measure that.
    With --trace, count the tokens that the cache would leave to prefill.
    """
    for_server = {field.name for field in dataclasses.fields(TrafficOptions)} - {*_FOR_BOTH}
    if trace:
        _refuse(context, context.params.keys() - {*_FOR_TRACES}, "cannot go with --trace")
        for name in {*trace} & {*KINDS, "all"}:
            if Path(name).exists():
                log.warning(f"--trace {name} generates traffic. For your own files, write ./{name}.")
        names = [name for given in trace for name in (KINDS if given == "all" else [given])]
        if all(name in KINDS for name in names):
            _refuse(context, ["users"], "is for a recorded trace, and not for a generated one")
        elif not any(name in KINDS for name in names):
            _refuse(context, ["num_requests", "seed"], "is for a generated trace, and not for a recorded one")
        requests = load["num_requests"] if _flags_given(context, ["num_requests"]) else TRACE_REQUESTS
        checks.integer("num_requests", requests, low=1)
        _bench_traces(model or TRACE_MODEL, EngineOptions(**engine), names, requests, users, plot, as_json)
        return
    _refuse(context, ["users", "plot"], "needs --trace")
    if "base_url" in load:
        for_engine = context.params.keys() - {*for_server, *_FOR_BOTH}
        _refuse(context, for_engine, "is for an engine of our own, and cannot go with --base-url")
        options = TrafficOptions(**load)
        for flag in _flags_given(context, _UNUSED_BY_TRAFFIC[options.traffic]):
            log.warning(f"{flag} has no effect on {options.traffic} traffic. Did you mean --traffic agent?")
        _bench_server(options, model, as_json)
    else:
        _refuse(context, for_server, "is for loading a server, and needs --base-url")
        lengths = input_len, output_len or DECODE_STEPS
        _bench_engine(model or BENCH_PRESET, engine, lengths, batch_size, repeats, prompt, as_json)


def _refuse(context: typer.Context, names: Iterable[str], reason: str) -> None:
    if flags := _flags_given(context, names):
        raise ValueError(f"{flags[0]} {reason}.")


def _flags_given(context: typer.Context, names: Iterable[str]) -> list[str]:
    """Returns the flags in `names` that the user gave, spelled as on the command line."""
    return [
        f"--{'no-' * (context.params[name] is False)}{name.replace('_', '-')}"
        for name in sorted(names)
        if (source := context.get_parameter_source(name)) and source.name == "COMMANDLINE"
    ]


def _bench_traces(
    model: str,
    options: EngineOptions,
    names: list[str],
    requests: int,
    users: int | None,
    plot_path: Path | None,
    as_json: bool,
) -> None:
    paths = {name: Path(name).expanduser() for name in names if name not in KINDS}
    for name, path in paths.items():
        if not (name and path.exists()):
            raise ValueError(
                f"--trace must be a file, a folder, an archive, or one of {', '.join(KINDS)}, all; "
                f"there is no {name!r}."
            )

    from hybridserve.tools.bench.replay import comparison, plot, recorded, synthetic
    from hybridserve.tools.bench.replay.caches import ModelCaches
    from hybridserve.tools.plan.deviceless import leave_hardware_alone

    if plot_path:
        plot.check_path(plot_path)
    leave_hardware_alone()  # a server may be using it
    caches = ModelCaches(model, options)
    traces = [
        recorded.read_trace(paths[name], users)
        if name in paths
        else synthetic.make_trace(name, requests, options.seed)
        for name in dict.fromkeys(names)
    ]
    # Every trace is checked before the first is replayed.
    budgets = [comparison.budgets_for(trace, caches, sweep=plot_path is not None) for trace in traces]
    results = [comparison.compare(trace, caches, sizes) for trace, sizes in zip(traces, budgets, strict=True)]
    print(json.dumps(list(map(dataclasses.asdict, results))) if as_json else comparison.table(results))
    if plot_path:
        plot.save(results, plot_path)
        log.info(f"The plot is in {plot_path}.")


def _bench_server(options: TrafficOptions, model: str | None, as_json: bool) -> None:
    import asyncio

    from hybridserve.tools.bench.traffic.figures import BUSY_CLIENT
    from hybridserve.tools.bench.traffic.run import measure

    figures = asyncio.run(measure(options, model))
    print(json.dumps(dataclasses.asdict(figures)) if as_json else figures.table())
    if figures.client_cpu_share > BUSY_CLIENT:
        log.warning("This client was nearly saturated, so the server may be faster than these figures say.")
    if figures.failed:
        log.warning(f"{figures.failed:,} of {options.num_requests:,} requests failed.")
        raise typer.Exit(1)


def _bench_engine(
    model: str,
    engine: dict[str, Any],
    lengths: tuple[int, int],
    batch_size: list[int] | None,
    repeats: int,
    prompt: list[str] | None,
    as_json: bool,
) -> None:
    options = EngineOptions(**engine)
    speculation, request_slots = options.speculation, options.max_num_seqs
    sizes = tuple(batch_size or sorted({1, min(8, request_slots or 8)}))
    if request_slots and max(sizes) > request_slots:
        raise ValueError(f"A batch of {max(sizes)} cannot run at once with --max-num-seqs {request_slots}.")
    if prompt and not speculation:
        raise ValueError("--prompt is for measuring speculation, and needs --speculative-config.")
    if speculation:  # it starts a second engine, to compare with
        options.require_one_host("With --speculative-config, bench")

    from hybridserve.llm import LLM
    from hybridserve.tools.bench import engine as timing

    workload, gains = timing.BenchWorkload(*lengths, sizes, repeats), {}
    with model_or_preset(model) as (source, overrides):
        with LLM(source, **engine | overrides) as llm:
            drafted = timing.measure_decoding(llm, workload, prompt) if speculation else {}
            figures = timing.measure(llm, workload)
        if speculation:
            overrides = overrides | {"speculative_config": None}
            with LLM(source, **engine | overrides) as llm:
                plain = timing.measure_decoding(llm, workload, prompt)
            gains = timing.speculation_gains(plain, drafted, speculation.drafts)
    if as_json:
        by_size = {size: dataclasses.asdict(gain) for size, gain in gains.items()}
        print(json.dumps(dataclasses.asdict(figures) | ({"speculation": by_size} if gains else {})))
    else:
        print(f"{figures.table()}\n{timing.gains_table(gains)}".rstrip())
