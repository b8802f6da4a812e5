"""The OpenAI-compatible HTTP server. `lifecycle` runs it, and `app` has its routes."""
