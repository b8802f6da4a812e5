"""What a measurement must do about tiers, which outlive a reset, and a store, which outlives the engine."""

from hybridserve.async_llm import AsyncLLM
from hybridserve.engine.core import Engine
from hybridserve.llm import LLM


def forget_every_prefix(engine: Engine) -> None:
    engine.reset_prefix_cache()
    if engine.tiers:
        engine.tiers.start_afresh()


def start_afresh(llm: LLM | AsyncLLM) -> None:
    llm._thread.call(lambda: forget_every_prefix(llm._engine)).result()
