"""The size of a compiled program's arguments."""

import math

import jax


def nbytes(tree):
    """On one device."""
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))
