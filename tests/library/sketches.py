"""A few numbers that stand for a whole tensor in a fixture. The recorder uses this too."""

import zlib

import numpy as np


def sketch(name, tensor):
    """Its norm, and its products with two random vectors. An error moves each by about the error's norm."""
    flat = np.asarray(tensor, np.float64).ravel()
    # NumPy promises that RandomState's numbers never change.
    vectors = np.random.RandomState(zlib.crc32(name.encode())).standard_normal((2, flat.size))
    return [float(f"{number:.7g}") for number in (np.linalg.norm(flat), *vectors @ flat)]


def token_batch():
    """Longer than two chunks of a recurrence, a tile of attention's queries, and an indexer's budget."""
    return np.random.RandomState(0).randint(3, 250, (2, 141))
