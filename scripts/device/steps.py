"""Runs a model's compiled steps again and again on a made-up batch, with no scheduler around them."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Compiled

from hybridserve.models.checkpoint import loading
from hybridserve.models.model import Model
from hybridserve.pallas_kernels.common.rows import NULL_SLOT
from hybridserve.runner.batch import DecodeRow, PrefillRow, Sampling, ScheduledBatch
from hybridserve.runner.memory_orders import put_in_order
from hybridserve.runner.packing import Bucket, Buckets, pack, pack_settings
from hybridserve.runner.program_table import PROGRAMS
from hybridserve.runner.state import DeviceState, Shapes, zeros
from hybridserve.setup.devices import mesh_of
from hybridserve.setup.memory import sizes_without_pools
from hybridserve.setup.model import abstract_model
from scripts.device.machine import Machine
from scripts.device.subjects import Subject
from scripts.device.timers import Launch

MOST_CALLS = 200
"""Of one `Launch`. Each decode adds to its context, and there are pages for only so many."""


class Step(NamedTuple):
    rows: int
    length: int
    """Each row's context, or its prompt."""
    decodes: bool

    def __str__(self) -> str:
        if self.decodes:
            return f"decode of {self.rows} at {self.length:,} tokens"
        return f"prefill of {self.rows} x {self.length:,}"

    def bucket(self, buckets: Buckets) -> Bucket:
        return buckets.decoding(self.rows) if self.decodes else buckets.mixed(self.rows * self.length)

    def reach(self, window: int) -> int:
        """The most tokens that a row will have."""
        return self.length + MOST_CALLS + 1 + window if self.decodes else self.length


def usual_steps(machine: Machine, *decodes: int, prefill: bool = True) -> list[Step]:
    """Decodes of these sizes, and a full step of prompts."""
    if machine.tiny:
        return [Step(1, 8, True), *[Step(2, 8, False)] * prefill]
    return [*(Step(rows, 1024, True) for rows in decodes), *[Step(8, 1024, False)] * prefill]


def model_and_shapes(machine: Machine, subject: Subject, steps: list[Step]) -> tuple[Model, Shapes]:
    """The subject with no weights yet, and a cache that just holds these steps."""
    config, rows = subject.config, max(step.rows for step in steps)
    longest = max(step.reach(subject.options.window) for step in steps)
    options = dataclasses.replace(subject.options, max_num_seqs=rows, max_model_len=longest)
    model = abstract_model(config, options, machine.device.platform)
    sizes = sizes_without_pools(model, config, options, machine.device.platform)
    pages = rows * (-(-longest // sizes.page_size) + sizes.state_pages)
    sizes = dataclasses.replace(sizes, num_pages=1 + pages, num_slots=rows)
    mesh = mesh_of(machine.devices(model.layout.devices), model.layout)
    return model, Shapes(model, sizes, machine.kernels(model.ops()), mesh)


def random_weights(model: Model, shapes: Shapes) -> list[jax.Array]:
    loading.load_weights(loading.plan_random_loads(model, 0), shapes.mesh, lambda _: None)
    put_in_order(model, shapes.model)
    return jax.tree.leaves(model)


def new_state(shapes: Shapes, weights: list[jax.Array]) -> DeviceState:
    """Its pools hold random numbers, since a GPU runs faster on zeros."""

    def filled(like: Any) -> jax.Array:
        page = np.random.default_rng(0).standard_normal(like.shape[1:], np.float32).astype(like.dtype)
        return jax.jit(lambda page: jnp.broadcast_to(page, like.shape), out_shardings=like.sharding)(page)

    like = shapes.state
    pools = dataclasses.replace(
        like.pools, arrays=jax.tree.map(filled, like.pools.arrays), slot_pages=zeros(like.slot_pages)
    )
    return DeviceState(weights, pools, *zeros(like.buffers), like.paged)


def forward(state: DeviceState, shapes: Shapes, step: Step, compiled: Compiled) -> Launch:
    """Fills the first request slots for this step. Whatever the pages held is taken for their cache."""
    sizes, window, rng = shapes.sizes, shapes.buckets.window, np.random.default_rng(0)
    key_pages = -(-step.reach(window) // sizes.page_size)
    pages = np.arange(step.rows * (key_pages + sizes.state_pages)).reshape(step.rows, -1)
    if pages.size > sizes.num_pages or key_pages > sizes.max_pages or step.rows > sizes.buckets.max_rows:
        raise ValueError(f"The cache has no room for a {step}.")

    def placed(like: Any, first: Any) -> jax.Array:
        """Zeros, but for its first rows and columns."""
        array, first = np.zeros(like.shape, like.dtype), np.asarray(first)
        array[tuple(map(slice, first.shape))] = first
        return jax.device_put(array, like.sharding)

    state.table = placed(shapes.state.table, pages[:, :key_pages])
    if sizes.state_pages:
        state.slot_pages = placed(shapes.state.slot_pages, pages[:, key_pages:])
    settings = pack_settings(Sampling(prompt_length=step.length, max_length=1 << 30))
    values = {
        "computed": step.length * step.decodes,
        "verify_window": rng.integers(shapes.vocab_size, size=(step.rows, window)),
        "num_drafts": window - 1,
        "settings": np.tile(settings, (step.rows, 1)),
    }
    like = shapes.state.request_slots
    state.request_slots = like._make(placed(x, values.get(name, 0)) for name, x in like._asdict().items())

    slots, prompts = range(step.rows), rng.integers(shapes.vocab_size, size=(step.rows, step.length))
    if step.decodes:
        batch = ScheduledBatch((), [], [], [DecodeRow(slot, slot, slot) for slot in slots], [])
    else:
        rows = [PrefillRow(slot, 0, prompts[slot].tolist(), NULL_SLOT, slot, (), True, []) for slot in slots]
        batch = ScheduledBatch((), [], [], [], rows)
    return launcher(state, "forward", compiled, pack(batch, step.bucket(shapes.buckets)))


def launcher(state: DeviceState, name: str, compiled: Compiled, upload: Any) -> Launch:
    """Launches as the model runner does, so that the host's time is the same."""
    program = PROGRAMS[name]

    def launch() -> Any:
        returned = compiled(*(getattr(state, taken) for taken in program.takes), upload)
        for donated, array in zip(program.donates, returned, strict=False):
            setattr(state, donated, array)
        return returned[len(program.donates) :]

    return launch
