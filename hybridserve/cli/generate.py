"""`hybridserve generate`: a batch of prompts in, JSON Lines out."""

import contextlib
import dataclasses
import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from hybridserve.batch.entries import KNOWN_FIELDS
from hybridserve.batch.prompt_files import SAMPLING_FIELDS, Entry, Format, read_prompts
from hybridserve.cli.flags import MODEL_HELP, engine_flags, sampling_params, with_flags
from hybridserve.outputs import RequestOutput
from hybridserve.sampling_params import SamplingParams

DEFAULT_MAX_TOKENS = 256


@engine_flags
@with_flags("sampling", SamplingParams, max_tokens=DEFAULT_MAX_TOKENS)
def generate(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    prompts: Annotated[
        list[str] | None, typer.Argument(help="Prompts. With none, a file or a pipe is read.")
    ] = None,
    *,
    source: Annotated[
        Path | None,
        typer.Option("--input", "-i", help="A file of text lines or JSON Lines; - is standard input."),
    ] = None,
    input_format: Annotated[
        Format, typer.Option(help="auto goes by the file's name and start.")
    ] = Format.AUTO,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Default: standard output.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send each text prompt as a user's message.")] = False,
    sampling: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Continue prompts, and write one JSON line for each."""
    sampling_params(sampling)
    entries = [Entry(f"prompt {number}", {"prompt": text}) for number, text in enumerate(prompts or (), 1)]
    if source or not entries:
        if source is None and sys.stdin.isatty():
            raise ValueError("Give prompts as arguments, with --input, or through a pipe.")
        entries += read_prompts(source or Path("-"), input_format)
    params = [_params_of(entry, sampling) for entry in entries]
    if output:
        _require_writable(output, source)

    from hybridserve.evals.mixed_batch import MixedBatchLLM

    with MixedBatchLLM(model, **engine) as llm:
        results = llm.answer(entries, params, as_chat=chat)
    with output.open("w", encoding="utf-8") if output else contextlib.nullcontext(sys.stdout) as stream:
        for index, (entry, result) in enumerate(zip(entries, results, strict=True)):
            print(json.dumps(_record(index, entry, result)), file=stream)


def _params_of(entry: Entry, flags: dict[str, Any]) -> SamplingParams:
    try:
        return sampling_params(
            flags | {key: value for key, value in entry.fields.items() if key in SAMPLING_FIELDS}
        )
    except ValueError as error:
        raise ValueError(f"{entry.place}: {error}") from None


def _require_writable(output: Path, source: Path | None) -> None:
    """Checked before the work, and without emptying a file that a failed run should leave alone."""
    target = output if output.exists() else output.absolute().parent
    if output.is_dir() or not os.access(target, os.W_OK):
        cause = "it is a folder" if output.is_dir() else f"{target} is missing or read-only"
        raise ValueError(f"Cannot write the results to {output}: {cause}.")
    if source and output.is_file() and source.exists() and output.samefile(source):
        raise ValueError(f"The results would overwrite the prompts in {source}; choose another --output.")


def _record(index: int, entry: Entry, result: RequestOutput) -> dict[str, Any]:
    record = dataclasses.asdict(result)
    for name in "request_id", "finished", "time_to_first_token":
        del record[name]
    extra = {key: value for key, value in entry.fields.items() if key not in KNOWN_FIELDS}
    return {"index": index, **record, "extra": extra}
