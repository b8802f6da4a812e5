"""`hybridserve doctor`: lists this machine's devices, and checks each kernel against its reference."""

from typing import Annotated, Any

import typer

from hybridserve.cli.flags import engine_flags
from hybridserve.options import EngineOptions
from hybridserve.tools.presets import DOCTOR_PRESET, model_or_preset


@engine_flags
def doctor(
    model: Annotated[
        str | None,
        typer.Argument(
            help=f"The model or preset whose shapes to check. Default: {DOCTOR_PRESET}; interpreted, demo."
        ),
    ] = None,
    *,
    engine: dict[str, Any],
) -> None:
    """List devices and versions, and check the kernel that serves each op against its reference."""
    options = EngineOptions(**engine)
    options.require_one_host("doctor")

    from hybridserve.pallas_kernels.common.dispatch import choose_kernels
    from hybridserve.pallas_kernels.common.shapes import MatmulShape, MlpShape, ProjectionShape
    from hybridserve.setup.devices import claim_device
    from hybridserve.setup.kernel_checks import problem_with
    from hybridserve.setup.model import abstract_model
    from hybridserve.setup.startup import open_config
    from hybridserve.tools.reporting import describe_machine

    device = claim_device(options.gpu_memory_utilization)
    interpreted = device.platform == "cpu" and options.kernels not in ("auto", "xla")
    model = model or ("demo" if interpreted else DOCTOR_PRESET)
    with model_or_preset(model) as (source, _):
        _, config = open_config(source, options)
    print("\n".join(describe_machine()), flush=True)

    print(f"\nOps, at the shapes of {model}:")
    healthy = True
    for choice in choose_kernels(
        abstract_model(config, options, device.platform).ops(), options.kernels, device, lambda *_: None
    ).choices:
        problem = problem_with(choice.op, choice.backend, choice.shape)
        verdict = f"FAILED: {problem}" if problem else "matches its reference"
        why = f" (no kernel: {choice.reason})" if choice.reason else ""
        which = (
            f" at {choice.shape}"
            if isinstance(choice.shape, MatmulShape | MlpShape | ProjectionShape)
            else ""
        )
        print(f"  {choice.op.name:<22}{choice.backend!s:<19}{verdict}{which}{why}", flush=True)
        healthy &= problem is None
    if not healthy:
        raise typer.Exit(1)
