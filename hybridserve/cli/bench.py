"""`hybridserve bench`: the engine's speed on this machine."""

import dataclasses
import json
from typing import Annotated, Any

import typer

from hybridserve.cli.flags import engine_flags
from hybridserve.evals.presets import PRESETS, model_or_preset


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
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
    engine: dict[str, Any],
) -> None:
    """Measure prefill and decode speed, time to first token and the cache's hit rate."""
    from hybridserve.evals.engine_bench import Workload, measure
    from hybridserve.llm import LLM

    workload = Workload(input_len, output_len, tuple(batch_size or (1, 8)), repeats)
    with model_or_preset(model) as (source, overrides), LLM(source, **engine | overrides) as llm:
        figures = measure(llm, workload)
    print(json.dumps(dataclasses.asdict(figures)) if as_json else figures.table())
