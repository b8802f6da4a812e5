"""`hybridserve eval`: scores and times a suite with the cache and speculation off and on."""

from pathlib import Path
from typing import Annotated, Any

import typer

from hybridserve.cli.flags import MODEL_HELP, engine_flags, json_object
from hybridserve.evals.suites import SUITES, open_suite
from hybridserve.options import EngineOptions
from hybridserve.utils import checks

_DEMO_SIZES = {"max_num_seqs": 4, "max_num_batched_tokens": 64}
"""The demo model spends nearly all its time compiling. These sizes halve the number of programs."""


@engine_flags
def evaluate(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    *,
    suite: Annotated[
        str, typer.Option(help=f"{', '.join(SUITES)}, or a file of prompts and expected answers.")
    ] = "recall",
    config: Annotated[
        list[str] | None,
        typer.Option(
            help="A configuration to run beside cold; may be repeated: cache, mtp or cache+mtp, where the "
            "method of --speculative-config takes mtp's place. Default: all."
        ),
    ] = None,
    only: Annotated[
        str | None, typer.Option(help="Score this one configuration, such as cache, with no cold run.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help="A folder for the results. Default: one for these settings in eval-results.",
        ),
    ] = None,
    limit: Annotated[
        int | None, typer.Option(help="How many conversations, records, or documents of each task to run.")
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(help="The most tokens in a reply. Default: 2048, or tool-eval-bench's own.")
    ] = None,
    chat_template_kwargs: Annotated[
        str | None, typer.Option(help='For recall and tool-eval-bench: JSON like {"enable_thinking": false}.')
    ] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="For a file: send each text prompt as a user's message.")
    ] = False,
    prompt_field: Annotated[
        str | None, typer.Option(help="For a file: the field or column that holds the prompt or the chat.")
    ] = None,
    expected_field: Annotated[
        str | None, typer.Option(help="For a file: the one that holds the answer. Default: expected.")
    ] = None,
    short: Annotated[
        bool, typer.Option("--short", help="For tool-eval-bench: only its 15 core scenarios.")
    ] = False,
    task: Annotated[list[str] | None, typer.Option(help="For lm-eval: a task; may be repeated.")] = None,
    include_path: Annotated[
        Path | None, typer.Option(help="For lm-eval: a folder of your own tasks.")
    ] = None,
    engine: dict[str, Any],
) -> None:
    """Score a suite with the cache and speculation off and on, and fail if a score falls below cold."""
    options = EngineOptions(**_DEMO_SIZES | engine if model == "demo" else engine)
    options.require_one_host("eval")
    for name, value in ("--limit", limit), ("--max-tokens", max_tokens):
        if value is not None:
            checks.integer(name, value, low=1)
    opened = open_suite(
        suite,
        options.seed,
        limit=limit,
        max_tokens=max_tokens,
        chat_template_kwargs=json_object("--chat-template-kwargs", chat_template_kwargs),
        chat=chat,
        prompt_field=prompt_field,
        expected_field=expected_field,
        short=short,
        tasks=task or [],
        include_path=include_path,
    )

    from hybridserve.evals import run

    if not run.evaluate(model, options, config or (), opened, output, only):
        raise typer.Exit(1)
