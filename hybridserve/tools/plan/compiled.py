"""`plan --compile`: measures a step's memory with the real compiler, with no device and no weights."""

import dataclasses
import re
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.stages import Compiled

from hybridserve.pallas_kernels.common.dispatch import Kernels, choose_kernels
from hybridserve.runner.compiler import Compiler
from hybridserve.runner.program_table import PROGRAMS, Variant
from hybridserve.runner.state import Shapes
from hybridserve.setup.devices import mesh_of
from hybridserve.tools.plan import deviceless
from hybridserve.tools.plan.fit import Footprint, MemoryPlan

_KERNEL_CALL = re.compile(r'custom_call_target="(?:mosaic_gpu|tpu_custom_call)')
_COLLECTIVE = re.compile(
    r" (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\("
)
_COMPUTATION = re.compile(r"^(ENTRY )?(%\S+) [^\n]*\{\n(.*?)^\}$", re.MULTILINE | re.DOTALL)
_NAME = re.compile(r"%[\w.-]+")


class CompiledProgram(NamedTuple):
    compiled: Compiled
    seconds: float

    @property
    def scratch(self) -> int:
        """The bytes of its temporaries, and of the outputs that do not reuse a donated argument."""
        analysis = _analysis(self.compiled)
        return analysis.temp_size_in_bytes + analysis.output_size_in_bytes - analysis.alias_size_in_bytes

    @property
    def code(self) -> int:
        """The bytes of its generated code, which only a TPU's compiler reports."""
        return _analysis(self.compiled).generated_code_size_in_bytes


@dataclasses.dataclass(frozen=True)
class CompiledStep:
    kernels: Kernels
    programs: dict[str, CompiledProgram]
    footprint: Footprint


def compile_step(plan: MemoryPlan, starting: Callable[[str], None] = lambda _: None) -> CompiledStep:
    """Compiles each program of a step at its largest. They run in turn, so the step needs the most of any."""
    compiler, kernels = compiler_for(plan)
    programs = {}
    for name, variant in largest_programs(compiler.shapes).items():
        starting(name)
        start = time.perf_counter()
        try:
            with deviceless.compiling_for(plan.chip):
                compiled = compiler.program(name, *variant)
            programs[name] = CompiledProgram(compiled, time.perf_counter() - start)
        except jax.errors.JaxRuntimeError as error:  # a TPU's compiler refuses what would not fit
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise ValueError(f"The compiler for {plan.chip.name} refused {name} ({cause}).") from error
    scratch = max(program.scratch for program in programs.values())
    return CompiledStep(kernels, programs, Footprint._make([*resident_bytes(compiler, plan), scratch]))


def compiler_for(plan: MemoryPlan) -> tuple[Compiler, Kernels]:
    model = plan.model
    devices = deviceless.devices(plan.chip, model.layout.devices)
    kernels = choose_kernels(model.ops(), plan.options.kernels, devices[0], verify=lambda *_: None)
    return Compiler(Shapes(model, plan.sizes, kernels, mesh_of(devices, model.layout))), kernels


def largest_programs(shapes: Shapes) -> dict[str, Variant]:
    """The programs that may need the most scratch, each with its largest variant."""
    variants = {
        name: program.variants(shapes) for name, program in PROGRAMS.items() if program.in_plan(shapes)
    }
    return {name: found[-1] for name, found in variants.items() if found}


def resident_bytes(compiler: Compiler, plan: MemoryPlan) -> tuple[int, ...]:
    """Returns the bytes of the weights, the cache and the buffers, as the compiler lays them out."""
    shapes = compiler.shapes
    pools: dict[str, list[Any]] = {"paged": [], "state": [], "request_slot": []}
    for caches, layer in zip(plan.model.caches(), shapes.state.pools.arrays, strict=True):
        for name, pool in layer.items():
            pools[caches[name].kind].append(pool)
    masks = [shapes.array(*shapes.mask_shape(rows)) for rows in shapes.buckets.row_counts()]
    buffers = (
        pools["request_slot"],
        shapes.state.slot_pages,
        shapes.state.buffers,
        shapes.state.adapters,
        masks,
    )
    return tuple(map(_laid_out, (shapes.weights, pools["paged"] + pools["state"], buffers)))


def kernel_calls(program: Compiled) -> int:
    return len(_KERNEL_CALL.findall(_called_text(program)))


def collectives(program: Compiled) -> Counter[str]:
    """Counts a program's collectives by kind. Those in a loop count once."""
    return Counter(_COLLECTIVE.findall(_called_text(program)))


def _called_text(program: Compiled) -> str:
    """Returns the HLO that is reachable. XLA leaves a dead copy of each collective that it makes blocking."""
    found = _COMPUTATION.findall(program.as_text() or "")
    unseen = {name: body for entry, name, body in found if not entry}
    called = [body for entry, _, body in found if entry]
    if not called:
        raise ValueError("The compiled program's text has no entry computation.")
    for body in called:
        called.extend(unseen.pop(name) for name in _NAME.findall(body) if name in unseen)
    return "".join(called)


def _laid_out(tree: Any) -> int:
    if not (arrays := jax.tree.leaves(tree)):
        return 0
    holder = jax.jit(lambda _: jnp.zeros(()), keep_unused=True).lower(arrays).compile()
    return _analysis(holder).argument_size_in_bytes


def _analysis(program: Compiled) -> Any:
    return program.memory_analysis()
