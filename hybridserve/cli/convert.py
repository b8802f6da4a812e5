"""`hybridserve convert`: writes a model as an Orbax checkpoint, in a folder or a bucket."""

from typing import Annotated, cast

import typer

from hybridserve.cli.flags import MODEL_HELP
from hybridserve.options import Quantization


def convert(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    out: Annotated[str, typer.Argument(help="A new or empty folder, or a gs:// or s3:// address.")],
    quantization: Annotated[
        str | None, typer.Option(metavar="int8|fp8", help="Store the large weights in one byte each.")
    ] = None,
) -> None:
    """Write a model as an Orbax checkpoint, of which each device reads only its share."""
    from hybridserve.tools import convert

    convert.convert(model, out, cast(Quantization | None, quantization))  # which checks it
