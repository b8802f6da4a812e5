"""The stages that time each kernel by itself: beside its XLA form and its roofline, and with other tiles."""

from collections.abc import Iterator, Sequence

from hybridserve.pallas_kernels.common.dispatch import KernelChoice
from hybridserve.pallas_kernels.common.examples import Scenario
from hybridserve.pallas_kernels.common.op import Backend
from scripts import tune_tiles
from scripts.device import subjects
from scripts.device.choices import TUNED_IN_A_STEP
from scripts.device.machine import Job, Machine, job, row
from scripts.device.op_timing import OpTimer, workloads
from scripts.device.subjects import label_of
from scripts.device.timers import measure_peak


def kernel_speed(machine: Machine) -> Iterator[Job]:
    uses = subjects.qwen_uses(machine) + subjects.other_uses(machine)
    return _timings(machine, machine.kernels(uses).choices)


def portable_speed(machine: Machine) -> Iterator[Job]:
    """Attention comes first, since it has a target."""
    choices = subjects.portable_choices(machine)
    return _timings(machine, sorted(choices, key=lambda choice: choice.op.name != "paged_attention"))


def _timings(machine: Machine, choices: Sequence[KernelChoice]) -> Iterator[Job]:
    if not machine.absent:
        yield job("the peaks", lambda: print(f"The rooflines are for the measured {measure_peak(machine)}."))
    for choice in choices:
        for work, scenario in workloads(machine, choice.op, choice.shape).items():
            yield job(
                f"{label_of(choice)}, {choice.backend}, {work}", _time_kernel, machine, choice, work, scenario
            )


def _time_kernel(machine: Machine, choice: KernelChoice, work: str, scenario: Scenario) -> None:
    timer, backends = OpTimer(machine, choice.op, choice.shape, scenario), [choice.backend, Backend("xla")]
    for backend in backends:
        timer.compile(backend)
    if machine.absent:
        return
    least, (ours, xla) = measure_peak(machine).seconds_for(timer.work), timer.seconds(backends)
    share = "too small to leave the cache" if timer.fits_in_cache else f"{least / ours:.0%}"
    row(label_of(choice), work, choice.backend, *(f"{1e6 * s:,.1f}" for s in (ours, xla, least)), share)


def tile_sizes(machine: Machine) -> Iterator[Job]:
    for choice in machine.kernels(subjects.qwen_uses(machine) + subjects.four_bit_uses(machine)).choices:
        if tune_tiles.candidates(machine, choice) and choice.op.name not in TUNED_IN_A_STEP:
            yield job(label_of(choice), tune_tiles.tune, machine, choice, machine.table)
