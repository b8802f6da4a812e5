"""`hybridserve audit`: checks an engine's answers against a cold one, with no cache and no speculation.

`workload` generates the cases, `driver` runs them, and `judge` compares each answer with that of `cold`.
"""
