"""Lowers programs for a TPU with jax alone, and adds up the on-chip memory that their kernels need.

Lowering is Pallas's half of the compiler. It rejects illegal blocks, and operations that Mosaic lacks. The
other half is libtpu's, which checks layouts and memory, so memory is counted here from each kernel's call.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax.experimental.pallas import tpu as pltpu
from jax.extend import core
from jax.sharding import AbstractDevice, AbstractMesh, AxisType
from jax.stages import Traced

from hybridserve.models.sharding import MESH_AXES, Layout
from hybridserve.pallas_kernels.common.dispatch import choose_kernels
from hybridserve.pallas_kernels.common.mosaic_tpu import LANES, SUBLANES, round_up
from hybridserve.runner.state import Shapes
from hybridserve.tools.plan.fit import MemoryPlan

KINDS = {"v5e": "TPU v5 lite", "v6e": "TPU v6 lite", "tpu7x": "TPU7x"}
_DEFAULT_VMEM_LIMIT = 16 << 20
"""The least that any of these chips gives a kernel that names no limit."""


class KernelMemory(NamedTuple):
    """One kernel's bytes on the chip."""

    name: str
    blocks: int
    """Of its operands and results, with every buffer of the pipeline."""
    scratch: int
    values: int
    """The most that its arrays take at once, as if no register held any."""
    vmem_limit: int
    """What the kernel asks for, or the chip's VMEM if that is less."""
    smem: int
    smem_limit: int

    @property
    def vmem(self) -> int:
        return self.blocks + self.scratch + self.values

    @property
    def fits(self) -> bool:
        return self.vmem <= self.vmem_limit and self.smem <= self.smem_limit


def device(chip: str) -> Any:
    return AbstractDevice(device_kind=KINDS[chip], num_cores=1, platform="tpu")


@contextlib.contextmanager
def lowering_for(chip: str, layout: Layout = Layout()) -> Iterator[Any]:  # noqa: B008  (frozen)
    """Trace and lower inside this, so that Pallas knows the chip. It yields the mesh."""
    mesh = AbstractMesh(
        (layout.data, layout.tensor), MESH_AXES, (AxisType.Auto,) * 2, abstract_device=device(chip)
    )
    with jax.sharding.use_abstract_mesh(mesh):
        yield mesh


def shapes_of(plan: MemoryPlan, mesh: Any) -> Shapes:
    """With the kernels that the plan's chip would choose."""
    chosen = choose_kernels(plan.model.ops(), plan.options.kernels, device(plan.chip.name), lambda *_: None)
    shapes = Shapes(plan.model, plan.sizes, chosen, mesh)
    # JAX needs a real device to lower a weight that has its own order in memory.
    shapes.state.model = jax.tree.map(
        lambda w: jax.ShapeDtypeStruct(w.shape, w.dtype, sharding=w.sharding), shapes.model
    )
    return shapes


def lowered_kernels(traced: Traced) -> list[KernelMemory]:
    """Lowers a program, which raises if Pallas refuses a kernel. Returns the memory of each kernel in it."""
    traced.lower(lowering_platforms=("tpu",))
    return [_memory_of(call) for call in _calls_in(traced.jaxpr.jaxpr)]


def _calls_in(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    for equation in jaxpr.eqns:
        if equation.primitive.name == "pallas_call":
            yield equation
        else:
            for inner in core.jaxprs_in_params(equation.params):
                yield from _calls_in(inner)


def _memory_of(call: core.JaxprEqn) -> KernelMemory:
    kernel, grid, chip = call.params["jaxpr"], call.params["grid_mapping"], pltpu.get_tpu_info()
    refs = [variable.aval for variable in kernel.invars]
    blocks = sum(
        _bytes_in("vmem", block.block_aval) * (block.pipeline_mode.buffer_count if block.pipeline_mode else 2)
        for block in grid.block_mappings
    )
    asked = getattr(call.params["compiler_params"], "vmem_limit_bytes", None) or _DEFAULT_VMEM_LIMIT
    return KernelMemory(
        name=call.params["name"] or kernel.debug_info.func_name,
        blocks=blocks,
        scratch=sum(_bytes_in("vmem", ref) for ref in refs[grid.slice_scratch_ops]),
        values=_peak_of_values(kernel),
        vmem_limit=min(asked, chip.vmem_capacity_bytes),
        smem=sum(_bytes_in("smem", ref) for ref in refs),
        smem_limit=chip.smem_capacity_bytes,
    )


def _bytes_in(memory: str, aval: Any) -> int:
    """What a reference or an array takes of "vmem" or "smem"."""
    space = str(aval.memory_space).lower() if isinstance(aval, jax.ref.AbstractRef) else "vmem"
    if memory != ("vmem" if space in ("none", "default") else space) or not aval.shape:
        return 0
    if memory == "smem":
        return int(4 * aval.size)
    # The last two axes are padded to whole registers. A mask is kept in 32 bits.
    itemsize = 4 if aval.dtype == bool else aval.dtype.itemsize
    *outer, rows, lanes = [1, *map(int, aval.shape)]
    return math.prod(outer) * round_up(rows * itemsize, 4 * SUBLANES) * round_up(lanes, LANES)


def _peak_of_values(jaxpr: core.Jaxpr) -> int:
    """An array lives from its equation to its last use. Scratch that is allocated in a scope counts too."""
    live: dict[Any, int] = {}

    def use(variables: Any) -> None:
        made = (v for v in variables if isinstance(v, core.Var) and v not in jaxpr.invars)
        live.update({v: _bytes_in("vmem", v.aval) for v in made if v not in jaxpr.constvars})

    use(jaxpr.outvars)
    peak = 0
    for equation in reversed(jaxpr.eqns):
        inner = list(core.jaxprs_in_params(equation.params))
        scoped = inner[0].invars if equation.primitive.name == "run_scoped" else ()
        within = max(map(_peak_of_values, inner), default=0) + sum(_bytes_in("vmem", v.aval) for v in scoped)
        use(equation.invars)
        peak = max(peak, sum(live.values()) + within)
        for variable in equation.outvars:
            live.pop(variable, None)
    return peak
