"""OpenAI's `/v1/chat/completions` and `/v1/completions`, with vLLM's further fields."""
