"""`hybridserve generate`: runs a batch of prompts, and writes the results as JSON Lines."""

import contextlib
import dataclasses
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from hybridserve.cli.flags import MODEL_HELP, engine_flags, sampling_params, with_flags
from hybridserve.options import EngineOptions
from hybridserve.sampling_params import SamplingParams
from hybridserve.tools.batch import job as jobs
from hybridserve.tools.batch.entries import InputRow
from hybridserve.tools.batch.prompt_files import Format, PromptFile
from hybridserve.tools.batch.results import OutputFile
from hybridserve.utils import console
from hybridserve.utils.console import log

DEFAULT_MAX_TOKENS = 256
_FAILURES_LOGGED = 10
_FORM_NAMES = {Format.TEXT: "text, one prompt a line", Format.JSONL: "JSON", Format.CSV: "a table"}


@engine_flags
@with_flags("sampling", SamplingParams, without=("seed",), max_tokens=DEFAULT_MAX_TOKENS)
def generate(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    prompts: Annotated[
        list[str] | None, typer.Argument(help="Prompts. With none, a file or a pipe is read.")
    ] = None,
    *,
    source: Annotated[
        Path | None,
        typer.Option(
            "--input",
            "-i",
            help="Text, JSON Lines, CSV or OpenAI's batch format, perhaps gzipped; - is standard input.",
        ),
    ] = None,
    input_format: Annotated[
        Format, typer.Option(help="auto goes by the file's name and start.")
    ] = Format.AUTO,
    prompt_field: Annotated[
        str | None, typer.Option(help="The column or field that holds the prompt. All others are then data.")
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Default: standard output.")] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Keep the rows that --output has, and go on from there.")
    ] = False,
    chat: Annotated[bool, typer.Option("--chat", help="Send each text prompt as a user's message.")] = False,
    sampling: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Continue prompts, and write one JSON line for each. The exit code is 1 if any row has an error."""
    defaults, options = sampling_params(sampling), EngineOptions.from_keywords(engine)
    if source and output and output.is_file() and source.exists() and output.samefile(source):
        raise ValueError(f"The results would overwrite the prompts in {source}; choose another --output.")
    results = OutputFile(output, resume=resume)
    typed = [InputRow(f"prompt {number}", {"prompt": text}) for number, text in enumerate(prompts or (), 1)]

    with contextlib.ExitStack() as stack:
        file = None
        if source or not typed:
            if source is None and sys.stdin.isatty():
                raise ValueError("Give prompts as arguments, with --input, or through a pipe.")
            file = stack.enter_context(PromptFile(source or Path("-"), input_format, (), prompt_field))
        elif given := _given(context, "input_format", "prompt_field"):
            raise ValueError(f"{given} is for a file of prompts; name one with --input.")
        summary = jobs.summarise(itertools.chain(typed, file or ()))
        if summary.openai_format and (given := _given(context, "chat", *sampling)):
            raise ValueError(f"{given} does not go with OpenAI's batch format, where each body has its own.")
        if file:
            log.info(f"Read {summary.rows:,} row{'s' * (summary.rows != 1)} as {_FORM_NAMES[file.form]}.")
        job = jobs.describe(summary, _non_default(defaults) | ({"chat": True} if chat else {}), options)
        results.check(job)

        from hybridserve.tools.batch.model_identity import ModelIdentity
        from hybridserve.tools.batch.running import BatchLLM

        identity = ModelIdentity(model, options) if results.resumable else None
        llm = stack.enter_context(BatchLLM(model, **engine))
        if identity:
            job["model"] = identity.digest()
        stack.enter_context(results.writing(job))
        entries = itertools.chain(typed, file or ())
        _write_all(llm.records(entries, defaults, as_chat=chat, skip=results.tally.rows), results, summary)

    if failures := results.tally.failures:
        log.warning(f'{failures:,} of {summary.rows:,} rows failed; each has an "error" that says why.')
        raise typer.Exit(1)


def _write_all(
    records: Iterator[tuple[InputRow, dict[str, Any]]], results: OutputFile, summary: jobs.InputSummary
) -> None:
    tally, total = results.tally, summary.rows
    if tally.rows:
        log.info(f"Keeping the {tally.rows:,} of {total:,} rows that {results.path} has.")
    try:
        with console.progress("Generating", total, show=total > 1, initial=tally.rows) as bar:
            for entry, record in records:
                if error := record.get("error"):
                    if total == 1 and not summary.openai_format and "outputs" not in record:
                        raise ValueError(f"{entry.place}: {error['message']}")
                    if tally.failures < _FAILURES_LOGGED:
                        log.warning(f"{entry.place}: {error['message']}")
                results.write(record)
                bar.update()
    finally:
        if results.resumable and 0 < tally.rows < total:
            log.info(f"Stopped with {tally.rows:,} of {total:,} rows in {results.path}; --resume goes on.")


def _given(context: typer.Context, *names: str) -> str | None:
    """Returns the first flag in `names` that the user gave."""
    given = (name for name in names if (how := context.get_parameter_source(name)) and how.name != "DEFAULT")
    return next(("--" + name.replace("_", "-") for name in given), None)


def _non_default(params: SamplingParams) -> dict[str, Any]:
    usual = dataclasses.asdict(sampling_params({"max_tokens": DEFAULT_MAX_TOKENS}))
    return {name: value for name, value in dataclasses.asdict(params).items() if value != usual[name]}
