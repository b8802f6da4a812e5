"""It has `LoRARequest` where vLLM has it."""
