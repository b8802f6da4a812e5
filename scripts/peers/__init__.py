"""Times hybridserve beside other engines on a CPU; start with `python -m scripts.peers.compare --help`.

Only `compare` imports hybridserve. The others may run in another environment, on Python 3.11 or later.
"""
