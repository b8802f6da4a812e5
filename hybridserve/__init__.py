"""An inference engine for hybrid models, in JAX and Pallas."""

import importlib
from typing import TYPE_CHECKING, Any

from hybridserve.outputs import CompletionOutput, RequestOutput
from hybridserve.sampling_params import SamplingParams

__all__ = ["LLM", "AsyncLLM", "CompletionOutput", "RequestOutput", "SamplingParams"]

if TYPE_CHECKING:
    from hybridserve.async_llm import AsyncLLM
    from hybridserve.llm import LLM
else:  # a type checker that saw `__getattr__` would accept any misspelt import
    _NEEDING_JAX = {"LLM": "hybridserve.llm", "AsyncLLM": "hybridserve.async_llm"}

    def __getattr__(name: str) -> Any:
        """Imports the front ends on first use, so that `--help` does not wait seconds for jax."""
        if name in _NEEDING_JAX:
            return getattr(importlib.import_module(_NEEDING_JAX[name]), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
