"""The stages that try each open choice both ways, inside a real step of a few layers.

A kernel's own time leaves out its launches, and what XLA could have fused around it. Where an op's XLA form
makes the step faster, or an expert kernel's other tile size does, that is recorded in the tuned `tiles.json`.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from jax.stages import Compiled

from hybridserve.pallas_kernels.common import tiles
from hybridserve.pallas_kernels.common.dispatch import KernelChoice, Kernels, Use
from hybridserve.pallas_kernels.common.op import Backend, Op
from hybridserve.runner.compiler import Compiler
from hybridserve.runner.state import DeviceState, Shapes
from hybridserve.setup.kernel_checks import problem_with
from hybridserve.setup.model import abstract_model
from scripts import tune_tiles
from scripts.device import steps, subjects, timers
from scripts.device.machine import Job, Machine, job, row
from scripts.device.processes import alone
from scripts.device.steps import Step
from scripts.device.subjects import Subject

WINS, LOSES = 0.985, 1.01
"""A change is recorded if some step takes less than the first share of its time, and none over the second."""

TUNED_IN_A_STEP = ("grouped_mlp",)
"""Their examples hold only a few of the experts."""

_ROUNDS, _SECONDS_A_ROUND = 3, 0.06
_TUNED = {"xla_gpu_autotune_level": 4, "xla_gpu_enable_triton_gemm": True}
_DECODE_OPTIONS: dict[str, dict[str, Any]] = {
    "matmuls autotuned": _TUNED,
    "no programmatic dependent launch": {"xla_gpu_enable_pdl": False},
    "command buffer run in order": {"xla_gpu_command_buffer_scheduling_mode": "SERIALIZE"},
    "command buffer run concurrently": {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"},
    "no command buffer": {"xla_gpu_enable_command_buffer": ""},
}
_PREFILL_OPTIONS: dict[str, dict[str, Any]] = {
    "matmuls not autotuned": {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False},
}
_NO_COLLECTIVES = {"xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL"}


class Change(NamedTuple):
    label: str
    compiler: Compiler
    steps: list[Step]


@dataclasses.dataclass(frozen=True)
class _NotingKernels(Kernels):
    used: set[Use] = dataclasses.field(default_factory=set, compare=False)

    def __call__(self, op: Op[Any], shape: Any) -> Callable[..., Any]:
        self.used.add((op, shape))
        return super().__call__(op, shape)


class Trials:
    """A few layers of one model, whose steps are timed as they are and with one thing changed."""

    def __init__(self, machine: Machine, subject: Subject, wanted: list[Step]) -> None:
        self.machine, self.subject, self.steps = machine, subject, wanted
        self.model, self.shapes = steps.model_and_shapes(machine, subject, wanted)
        self.usual = Compiler(self.shapes)

    def of_ops(self, *earlier: Subject) -> Iterator[Job]:
        """Shapes that an `earlier` subject also has are left to its trials."""
        known = {use for subject in earlier for use in subject.uses()}
        by_op: dict[str, list[KernelChoice]] = {}
        for choice in self.shapes.kernels.choices:
            if (choice.op, choice.shape) not in known and not choice.reason:
                by_op.setdefault(choice.op.name, []).append(choice)
        # The XLA forms of the ops that only a GPU has are the close rivals.
        for name, choices in sorted(by_op.items(), key=lambda pair: not pair[1][0].op.gpu_only):
            if name in TUNED_IN_A_STEP:
                for tile, sizes in tune_tiles.candidates(self.machine, choices[0]).items():
                    yield job(f"{name}, {tile}", self._try_sizes, choices, tile, sizes)
            yield job(f"{name} in XLA", self._try_xla, choices)

    def of_options(self, options: Mapping[str, dict[str, Any]], wanted: list[Step]) -> Iterator[Job]:
        """XLA accepts a GPU's options for a CPU too."""
        if self.machine.device.platform != "tpu":
            for label, xla_options in options.items():
                change = Change(label, Compiler(self.shapes, xla_options=xla_options), wanted)
                yield job(label, self._try, change)

    def try_widened(self) -> None:
        config, shapes = self.subject.config, self.shapes
        assert config.quantisation
        widened = dataclasses.replace(config.quantisation, activations=False)
        config = dataclasses.replace(config, quantisation=widened)
        model = abstract_model(config, self.subject.options, self.machine.device.platform)
        changed = Shapes(model, shapes.sizes, self.machine.kernels(model.ops()), shapes.mesh)
        self._try(Change("FP8 weights widened to bfloat16", Compiler(changed), self.steps))

    def _try_xla(self, choices: list[KernelChoice]) -> None:
        name = choices[0].op.name
        ratios = self._try(self._served_by(f"{name} in XLA", choices, lambda _: Backend("xla")))
        if ratios:
            step = min(ratios, key=ratios.__getitem__)
            reason = f"the kernel is slower; without it, a {step} took {ratios[step]:.1%} of the time"
            timed = set().union(*self._uses.values())
            for choice in (choice for choice in choices if (choice.op, choice.shape) in timed):
                tiles.record_xla(*self._entry(choice), reason if wins(ratios) else None)
            if wins(ratios):
                print(f"- XLA wins {name}, and `tiles.json` now says so.")

    def _try_sizes(self, choices: list[KernelChoice], tile: str, sizes: tuple[int, ...]) -> None:
        current, results = dict(choices[0].backend.tiles).get(tile, sizes[0]), {}
        for size in (size for size in sizes if size != current):
            sized = functools.partial(tune_tiles.with_size, name=tile, size=size)
            results[size] = self._try(self._served_by(f"{choices[0].op.name}, {tile}={size}", choices, sized))
        for size in sorted(
            filter(lambda s: wins(results[s]), results), key=lambda s: sum(results[s].values())
        ):
            backends = [tune_tiles.with_size(choice.backend, tile, size) for choice in choices]
            if not any(problem_with(c.op, b, c.shape) for c, b in zip(choices, backends, strict=True)):
                for choice in choices:
                    tiles.record_size(*self._entry(choice), tile, size)
                print(f"- {choices[0].op.name} is faster with {tile}={size}, and `tiles.json` now says so.")
                return

    def _entry(self, choice: KernelChoice) -> tuple[Any, ...]:
        return self.machine.table, self.machine.device.device_kind, choice.op.name, choice.shape

    def _served_by(
        self, label: str, choices: list[KernelChoice], other: Callable[[Backend], Backend]
    ) -> Change:
        """With another back end for these choices, in each step that calls one of them."""
        changed = (
            dataclasses.replace(choice, backend=other(choice.backend)) if choice in choices else choice
            for choice in self.shapes.kernels.choices
        )
        uses = {(choice.op, choice.shape) for choice in choices}
        calling = [step for step in self.steps if uses & self._uses[step]]
        return Change(label, self._compiler_with(Kernels(tuple(changed))), calling)

    def _compiler_with(self, kernels: Kernels) -> Compiler:
        return Compiler(Shapes(self.model, self.shapes.sizes, kernels, self.shapes.mesh))

    @functools.cached_property
    def _uses(self) -> dict[Step, set[Use]]:
        """What each step calls, as a trace of it shows."""
        noted = {step: _NotingKernels(self.shapes.kernels.choices) for step in self.steps}
        for step, kernels in noted.items():
            self._compiler_with(kernels).lower("forward", *step.bucket(self.shapes.buckets).variant)
        return {step: kernels.used for step, kernels in noted.items()}

    @functools.cached_property
    def _state(self) -> DeviceState:
        return steps.new_state(self.shapes, steps.random_weights(self.model, self.shapes))

    def _try(self, change: Change) -> dict[Step, float]:
        """Returns each step's time with the change, over its time without."""

        def compiled(case: tuple[Compiler, Step]) -> Compiled:
            return case[0].program("forward", *case[1].bucket(self.shapes.buckets).variant)

        cases = [(compiler, step) for step in change.steps for compiler in (self.usual, change.compiler)]
        programs, ratios = self.machine.each(compiled, cases), {}
        if self.machine.absent:
            return {}
        for step, usual, changed in zip(change.steps, programs[::2], programs[1::2], strict=True):
            before, after, host = self._in_turns(step, usual, changed)
            ratio, note = after / before, "the host limits it" * (host > 0.8 * before)
            row(change.label, step, f"{1e3 * before:.3f}", f"{1e3 * after:.3f}", f"{ratio:.3f}", note)
            ratios[step] = max(ratio, 1) if note else ratio  # the host's time is too noisy to show a gain
        return ratios

    def _in_turns(self, step: Step, usual: Compiled, changed: Compiled) -> tuple[float, float, float]:
        """The best time of each, and the host's time for the first. They alternate, since clocks drift."""
        fresh = functools.partial(steps.forward, self._state, self.shapes, step)
        with alone():
            once = max(timers.seconds_per_call(fresh(program), 2) for program in (usual, changed))
            host = timers.host_seconds(fresh(usual), 3)
            calls = (
                1 if self.machine.tiny else min(max(round(_SECONDS_A_ROUND / once), 2), steps.MOST_CALLS - 1)
            )
            times = [
                [timers.seconds_per_call(fresh(p), calls) for p in (usual, changed)] for _ in range(_ROUNDS)
            ]
        before, after = map(min, zip(*times, strict=True))
        return before, after, host


def wins(ratios: dict[Step, float]) -> bool:
    return bool(ratios) and min(ratios.values()) < WINS and max(ratios.values()) < LOSES


def _small(machine: Machine) -> Subject:
    """It has enough layers that a decode of 1 outlasts the fixed part of its launch."""
    return subjects.few_layers(machine, subjects.SMALL, 8)


def _rehearsed(machine: Machine, *jobs: Iterable[Job]) -> Iterator[Job]:
    """A CPU tries only the first of each kind."""
    return (each for kind in jobs for each in list(kind)[: 1 if machine.tiny else None])


def small_choices(machine: Machine) -> Iterator[Job]:
    trials = Trials(machine, _small(machine), steps.usual_steps(machine, 1, 4, 64))
    decodes = steps.usual_steps(machine, 1, 64, prefill=False)
    yield from _rehearsed(machine, trials.of_ops(), trials.of_options(_DECODE_OPTIONS, decodes))
    if len(machine.devices(2)) == 2:
        pair = Trials(
            machine, subjects.few_layers(machine, subjects.SMALL, 8, tensor_parallel_size=2), decodes
        )
        yield from pair.of_options(
            {"on 2 devices, collectives outside the command buffer": _NO_COLLECTIVES}, decodes
        )


def dense_choices(machine: Machine) -> Iterator[Job]:
    wanted = steps.usual_steps(machine, 1, 256)
    trials = Trials(machine, subjects.few_layers(machine, subjects.DENSE, 4), wanted)
    tuned = trials.of_options({"matmuls autotuned": _TUNED}, wanted[-2:-1])
    return _rehearsed(
        machine, trials.of_ops(_small(machine)), tuned, trials.of_options(_PREFILL_OPTIONS, wanted[-1:])
    )


def expert_choices(machine: Machine) -> Iterator[Job]:
    subject = subjects.few_layers(machine, subjects.EXPERTS, 8)
    trials = Trials(machine, subject, steps.usual_steps(machine, 1, 128))
    yield job("FP8 weights widened", trials.try_widened)
    jobs = sorted(trials.of_ops(_small(machine)), key=lambda job: not job.label.startswith(TUNED_IN_A_STEP))
    yield from _rehearsed(machine, jobs)


def mtp_choices(machine: Machine) -> Iterator[Job]:
    subject = subjects.few_layers(machine, subjects.SMALL, 4, **subjects.MTP)
    trials = Trials(machine, subject, steps.usual_steps(machine, 1, 64))
    return _rehearsed(machine, trials.of_ops(_small(machine)))
