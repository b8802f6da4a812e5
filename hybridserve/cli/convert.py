"""`hybridserve convert`: writes a model as an Orbax checkpoint, in a folder or a bucket."""

import dataclasses
from typing import Annotated, Any, cast

import typer

from hybridserve.cli.flags import MODEL_HELP, with_flags
from hybridserve.options import EngineOptions, Quantization

_TAKEN = "revision", "tokenizer", "hf_overrides"
_OTHERS = tuple(field.name for field in dataclasses.fields(EngineOptions) if field.name not in _TAKEN)


@with_flags("checkpoint", EngineOptions, without=_OTHERS)
def convert(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    out: Annotated[str, typer.Argument(help="A new or empty folder, or a gs:// or s3:// address.")],
    quantization: Annotated[
        str | None, typer.Option(metavar="int8|fp8", help="Store the large weights in one byte each.")
    ] = None,
    *,
    checkpoint: dict[str, Any],
) -> None:
    """Write a model as an Orbax checkpoint, of which each device reads only its share."""
    from hybridserve.tools import convert

    convert.convert(model, out, cast(Quantization | None, quantization), **checkpoint)  # which checks it
