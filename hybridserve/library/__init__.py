"""The engine's models as plain Flax modules, for training and for other people's tests."""

from hybridserve.library.causal_lm import CausalLM, CausalLMOutput
from hybridserve.library.loading import load_model

__all__ = ["CausalLM", "CausalLMOutput", "load_model"]
