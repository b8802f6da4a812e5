"""Loads any OpenAI-compatible server and times it. Needs neither jax nor a tokenizer."""
