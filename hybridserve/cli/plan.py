"""`hybridserve plan`: estimates whether a model fits an accelerator, and how fast it could run there."""

import dataclasses
import re
from typing import Annotated, Any

import typer

from hybridserve.cli.flags import with_flags
from hybridserve.options import HOST_OPTIONS, EngineOptions
from hybridserve.tools.plan.chips import CHIPS
from hybridserve.tools.presets import PRESETS
from hybridserve.utils import checks
from hybridserve.utils.console import log

_USUAL_LENGTH = 8192


def _bare(device: str) -> str:
    return re.sub(r"[\s_-]", "", device).lower()


@with_flags("engine", EngineOptions, without=HOST_OPTIONS)
def plan(
    model: Annotated[
        str, typer.Argument(help=f"A hub name, a folder, a config.json, or one of {', '.join(PRESETS)}.")
    ],
    *,
    device: Annotated[str, typer.Option(help="The kind of accelerator.", metavar="|".join(CHIPS))] = "h100",
    device_memory: Annotated[
        float | None, typer.Option(help="Each device's memory in GB (10^9 bytes), in place of that kind's.")
    ] = None,
    request_len: Annotated[
        int | None,
        typer.Option(help=f"Tokens in a prompt and its reply. Default: --max-model-len, or {_USUAL_LENGTH}."),
    ] = None,
    compiles: Annotated[
        bool, typer.Option("--compile", help="Also ask the real compiler, which takes minutes.")
    ] = False,
    engine: dict[str, Any],
) -> None:
    """Show what a model needs of an accelerator, from its config alone. Exits with 1 if it does not fit."""
    options = EngineOptions(**engine)
    device = next((name for name in CHIPS if _bare(name) == _bare(device)), device)
    checks.one_of("--device", device, tuple(CHIPS))
    chip = CHIPS[device]
    if device_memory is not None:
        checks.number("--device-memory", device_memory, 0, 1e6, above=True)
        chip = dataclasses.replace(chip, memory=round(device_memory * 1e9))
    chip.slice_for(options.tensor_parallel_size * options.data_parallel_size)

    from hybridserve.tools.plan import compiled, deviceless, fit, report

    deviceless.leave_hardware_alone()
    if compiles:
        deviceless.require_compiler(chip)
    config = fit.find_config(model, options)
    planned = fit.make_plan(config, options, chip)
    length = options.fixed_model_len or min(_USUAL_LENGTH, config.context_length)
    if request_len is not None:
        length = checks.integer("--request-len", request_len, 1, planned.sizes.max_length)
    smallest = fit.smallest_slice(config, options, chip, length)
    print("\n".join(report.estimate(model, planned, length, smallest)), flush=True)
    if not planned.requests(length):
        raise typer.Exit(1)
    if compiles:
        step = compiled.compile_step(planned, lambda name: log.info(f"compiling {name}"))
        print("\n".join(report.comparison(planned, step)))
        if step.footprint.total > planned.allowed:
            raise typer.Exit(1)
