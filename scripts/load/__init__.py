"""The parts of `scripts.load_server`: good requests, malformed ones, the clients and the verdict."""
