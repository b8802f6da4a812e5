"""Times one op's back ends on the same made-up batch."""

import collections
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.stages import Compiled

from hybridserve.pallas_kernels.common import examples
from hybridserve.pallas_kernels.common.examples import Scenario
from hybridserve.pallas_kernels.common.op import Backend, Op
from scripts.device.machine import Machine
from scripts.device.processes import alone
from scripts.device.timers import device_seconds

L2_BYTES = 60 << 20
"""An H200's. An H100 has 50 MiB."""
_MOST_COPIES, _MOST_BYTES = 128, 2 << 30


def workloads(machine: Machine, op: Op[Any], shape: Any) -> dict[str, Scenario]:
    batch, context, prompt = (2, 32, 64) if machine.tiny else (64, 2048, 8192)
    found = {}
    if op.applies_to(shape, examples.DECODES):
        found[f"{batch} decodes at {context}"] = examples.decodes(*[context] * batch)
        found[f"1 decode at {16 * context}"] = examples.decodes(16 * context)
    if "prefill" in op.serves and (shape.window == 1 or not found):
        found[f"prefill of {prompt}"] = examples.prefill(prompt)
    wanted = list(found.items())[: 1 if machine.tiny else None]
    return {label: rows.widened(shape.window, op.serves) for label, rows in wanted}


def copies_for(touched: int, held: int) -> int:
    """How many copies of `held` bytes flush the cache, if a call touches only some of them."""
    return max(min(math.ceil(4 * L2_BYTES / touched), _MOST_COPIES, _MOST_BYTES // held), 1)


class OpTimer:
    """Calls take turns among copies of the example, or each would find the last one's bytes in the cache."""

    def __init__(self, machine: Machine, op: Op[Any], shape: Any, scenario: Scenario) -> None:
        self._machine, self._op, self.work = machine, op, op.work(shape, scenario)
        self._pool, *self._inputs = op.example(shape, scenario)
        self._compiled: dict[Backend, Compiled] = {}
        self._by_text: dict[str, Compiled] = {}
        """Back ends that make the same program share it, and get the same time."""
        held = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(machine.abstract(self._example("xla"))))
        self.copies = 2 if machine.tiny else copies_for(self.work.bytes, held)

    @property
    def fits_in_cache(self) -> bool:
        """Even with all its copies, as where a call touches very few bytes. Most are read and written."""
        return self.copies * self.work.bytes < 2 * L2_BYTES

    def compile(self, backend: Backend) -> None:
        if backend in self._compiled:
            return
        run, arguments = self._op.implementation(backend), self._machine.abstract(self._example(backend.name))
        results, pool = jax.eval_shape(run, *arguments), _outline(arguments[0])

        def call(pool_in: Any, *inputs: Any) -> tuple[Any, Any]:
            """Returns the pool, so that it is updated in place as in a step. Weights pass through."""
            out = run(pool_in, *inputs)
            if _outline(results) == pool:
                return out, None
            updates = isinstance(results, tuple) and _outline(results[0]) == pool
            return (out[0], out[1:]) if updates else (pool_in, out)

        lowered = jax.jit(call, donate_argnums=0).lower(*arguments)
        if (text := lowered.as_text()) not in self._by_text:
            self._by_text[text] = lowered.compile()
        self._compiled[backend] = self._by_text[text]

    def seconds(self, backends: Sequence[Backend]) -> list[float]:
        """The time of a call on each back end, all in one turn. It holds device memory only meanwhile."""
        for backend in backends:
            self.compile(backend)
        # The order of a TPU's states matters to their values, and not to the time.
        placed = jax.device_put(self._example("xla"))
        turns = collections.deque(jax.tree.map(jnp.copy, placed) for _ in range(self.copies - 1))
        turns.append(jax.block_until_ready(placed))

        def time(backend: Backend) -> float:
            compiled, layout = self._compiled[backend], self._compiled[backend].in_tree

            def launch() -> Any:
                (pool, *inputs), _ = jax.tree.unflatten(layout, jax.tree.leaves(turns.popleft()))
                pool, out = compiled(pool, *inputs)
                turns.append((pool, *inputs))
                return pool, out

            return device_seconds(launch, 3 if backend.name == "xla" else max(self.copies, 10))

        with alone():
            distinct = {self._compiled[backend]: backend for backend in backends}
            times = {compiled: time(backend) for compiled, backend in distinct.items()}
        return [times[self._compiled[backend]] for backend in backends]

    def _example(self, backend: str) -> tuple[Any, ...]:
        return examples.pool_for(backend, self._pool), *self._inputs


def _outline(tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]
