"""OpenAI's Responses API. `api.py` has its request and exchange, and is the place to start."""
