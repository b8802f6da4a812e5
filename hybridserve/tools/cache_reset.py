"""What a measurement must do about tiers, which outlive a reset, and a store, which outlives the engine."""

import dataclasses
import os
from typing import Any

from hybridserve.async_llm import AsyncLLM
from hybridserve.engine.core import Engine
from hybridserve.llm import LLM
from hybridserve.options import EngineOptions
from hybridserve.tiers.stores import redacted


def forget_every_prefix(engine: Engine) -> None:
    engine.reset_prefix_cache()
    if engine.tiers:
        engine.tiers.start_afresh()


def start_afresh(llm: LLM | AsyncLLM) -> None:
    llm._thread.call(lambda: forget_every_prefix(llm._engine)).result()


def without_secrets(options: EngineOptions) -> dict[str, Any]:
    """For a file that may be passed on."""
    location = options.hicache_storage and redacted(os.fspath(options.hicache_storage))
    return dataclasses.asdict(options) | {"hicache_storage": location}
