"""Stores each live token's key and value at its position in its row's pages, in place.

    run(pages, k, v, rows, table) -> pages

    pages  [pages, kv_heads, page_size, 2 * head_dim]
    k, v   [T, kv_heads, head_dim], rounded to the pool's type on the way; in FP8, unscaled and saturating

No two rows write to one page. Every other entry keeps its bits. It treats all kinds of row alike, and
asks less of them than `Rows` promises: any row may be empty, or start some tokens late.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from hybridserve.pallas_kernels.common.examples import Scenario
from hybridserve.pallas_kernels.common.op import Op, Work
from hybridserve.pallas_kernels.common.shapes import AttentionShape


def entries_for(pages: Array, k: Array, v: Array) -> Array:
    """Each key followed by its value, as `pages` holds them."""
    entries = jnp.concatenate([k, v], axis=-1)
    if pages.dtype == jnp.float8_e4m3fn:  # it has no infinity, so an overflow would become NaN
        limit = float(jnp.finfo(pages.dtype).max)
        entries = jnp.clip(entries, -limit, limit)
    return entries.astype(pages.dtype)


def _example(shape: AttentionShape, scenario: Scenario) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    pages, table = scenario.pages(rng, shape.page, shape.kv_dtype, written=False)
    new = rng.standard_normal((2, scenario.padded_tokens, shape.kv_heads, shape.head_dim), np.float32)
    return pages, *(scenario.activations(x, shape.dtype) for x in new), scenario.layout(), table


def _work(shape: AttentionShape, scenario: Scenario) -> Work:
    numbers = sum(row.length for row in scenario.rows) * shape.kv_heads * 2 * shape.head_dim
    return Work(0, numbers * (np.dtype(shape.dtype).itemsize + np.dtype(shape.kv_dtype).itemsize))


OP = Op("page_write", _example, _work, serves=("decode", "window", "prefill"))
