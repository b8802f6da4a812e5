"""`hybridserve bench`: the engine's speed on this machine."""

import dataclasses
import json
from typing import Annotated, Any

import typer

from hybridserve.cli.flags import engine_flags
from hybridserve.evals.presets import PRESETS, model_or_preset
from hybridserve.options import EngineOptions


@engine_flags
def bench(
    model: Annotated[
        str, typer.Argument(help=f"A model, or real shapes with random weights: {', '.join(PRESETS)}.")
    ] = "qwen3.5-0.8b",
    *,
    input_len: Annotated[int, typer.Option(min=8, help="Tokens in the prompt that times prefill.")] = 512,
    output_len: Annotated[int, typer.Option(min=1, help="Decode steps to time.")] = 16,
    batch_size: Annotated[
        list[int] | None, typer.Option(min=1, help="A decode batch size; may be repeated. Default: 1 and 8.")
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Each figure is the best of this many runs.")] = 3,
    prompt: Annotated[
        list[str] | None, typer.Option(help="A question on which to measure speculation; may be repeated.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
    engine: dict[str, Any],
) -> None:
    """Measure prefill and decode speed, time to first token, the cache's hit rate, and speculation's gain."""
    options = EngineOptions(**engine)
    speculation, seats = options.speculation, options.max_num_seqs
    sizes = tuple(batch_size or sorted({1, min(8, seats or 8)}))
    if seats and max(sizes) > seats:
        raise ValueError(f"A batch of {max(sizes)} cannot run at once with --max-num-seqs {seats}.")
    if prompt and not speculation:
        raise ValueError("--prompt is for measuring speculation, and needs --speculative-config.")

    from hybridserve.evals.engine_bench import Workload, measure
    from hybridserve.evals.speculation_bench import Gain, gains_table, measure_paces
    from hybridserve.llm import LLM

    workload, gains = Workload(input_len, output_len, sizes, repeats), {}
    with model_or_preset(model) as (source, overrides):
        with LLM(source, **engine | overrides) as llm:
            drafted = measure_paces(llm, workload, prompt) if speculation else {}
            figures = measure(llm, workload)
        if speculation:
            with LLM(source, **engine | overrides | {"speculative_config": None}) as llm:
                plain = measure_paces(llm, workload, prompt)
            gains = {size: Gain.between(plain[size], drafted[size], speculation.drafts) for size in plain}
    if as_json:
        by_size = {size: dataclasses.asdict(gain) for size, gain in gains.items()}
        print(json.dumps(dataclasses.asdict(figures) | ({"speculation": by_size} if gains else {})))
    else:
        print(f"{figures.table()}\n{gains_table(gains)}".rstrip())
