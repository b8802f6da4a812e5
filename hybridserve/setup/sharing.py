"""Lets the engines of one process share compiled programs, even if their pools or step budgets differ."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from hybridserve.models.config import ModelConfig
from hybridserve.models.model import Model
from hybridserve.options import EngineOptions
from hybridserve.runner.compiler import ProgramStore
from hybridserve.runner.packing import Sizes
from hybridserve.setup.memory import plan_sizes


@dataclasses.dataclass(frozen=True, kw_only=True)
class SharedPrograms:
    """Compiled programs of one fixed size, for every engine that starts inside `with shared.in_use():`.

    Each engine loads its own weights and allocates its own arrays, at the size that `capacity` gives. It
    schedules within the smaller of that and what its own options ask for. Every step is padded to the full
    capacity, so there are few programs to compile.
    """

    capacity: EngineOptions
    """Only its limits on requests, tokens and memory are read."""
    decode_bucket: bool = True
    """If false, a step of decodes runs in the mixed bucket, which saves one more program."""
    xla_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    store: ProgramStore = dataclasses.field(default_factory=dict)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        token = CURRENT.set(self)
        try:
            yield
        finally:
            CURRENT.reset(token)

    def sizes(
        self, model: Model, config: ModelConfig, options: EngineOptions, devices: list[jax.Device]
    ) -> Sizes:
        """The sizes to compile for and to allocate, for an engine with these options."""
        capacity = dataclasses.replace(
            self.capacity, block_size=options.block_size, speculative_config=options.speculative_config
        )
        sizes = plan_sizes(model, config, capacity, devices)
        buckets = dataclasses.replace(
            sizes.buckets,
            min_rows=sizes.buckets.max_rows,
            min_tokens=sizes.buckets.max_tokens,
            decode_buckets=self.decode_bucket,
        )
        return dataclasses.replace(sizes, buckets=buckets)


CURRENT: contextvars.ContextVar[SharedPrograms | None] = contextvars.ContextVar("shared", default=None)
