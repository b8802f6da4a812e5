"""An inference engine for hybrid models, in JAX and Pallas."""

import importlib
from typing import TYPE_CHECKING, Any

from hybridserve.inputs import TextPrompt, TokensPrompt
from hybridserve.lora.request import LoRARequest
from hybridserve.outputs import CompletionOutput, RequestOutput
from hybridserve.sampling_params import SamplingParams, StructuredOutputsParams

__all__ = [
    "LLM",
    "AsyncLLM",
    "CompletionOutput",
    "LoRARequest",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "__version__",
    "load_model",
    "ops",
]

if TYPE_CHECKING:
    from hybridserve import ops
    from hybridserve.async_llm import AsyncLLM
    from hybridserve.library import load_model
    from hybridserve.llm import LLM

    __version__: str
else:  # a type checker that saw `__getattr__` would accept any misspelt import
    _NEEDING_JAX = {
        "LLM": "hybridserve.llm",
        "AsyncLLM": "hybridserve.async_llm",
        "load_model": "hybridserve.library",
    }

    def __getattr__(name: str) -> Any:
        """Imports what is slow on first use, so that `--help` does not wait seconds for jax."""
        if name in _NEEDING_JAX:
            return getattr(importlib.import_module(_NEEDING_JAX[name]), name)
        if name == "ops":
            return importlib.import_module("hybridserve.ops")
        if name == "__version__":
            metadata = importlib.import_module("importlib.metadata")
            try:
                return metadata.version("hybridserve")
            except metadata.PackageNotFoundError:  # a clone that is only on the path
                return "0+unknown"
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
