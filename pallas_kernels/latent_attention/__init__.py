"""Causal attention in which all heads read one paged latent, as both key and value.

    run(pages, q, extra, rows, table) -> out

    pages   [pages, *LatentShape.page], which already holds this step's tokens
    q, out  [T, heads, latent_dim]
    extra   [T, heads, extra_dim], the queries' part that meets an entry's extra channels

Queries are already scaled. What a token attends to is as in `paged_attention`. An entry's padding holds
numbers, which must not count.
"""

import dataclasses
from typing import Any

import numpy as np

from hybridserve.pallas_kernels.common.examples import Scenario
from hybridserve.pallas_kernels.common.op import Op, Work
from hybridserve.pallas_kernels.common.shapes import LatentShape


def _example(shape: LatentShape, scenario: Scenario) -> tuple[Any, ...]:
    rng, used = np.random.default_rng(0), shape.latent_dim + shape.extra_dim
    pages, table = scenario.pages(rng, shape.page, shape.kv_dtype, written=True)
    q = 2 * used**-0.5 * rng.standard_normal((scenario.padded_tokens, shape.heads, used), np.float32)
    queries = (scenario.activations(x, shape.dtype) for x in np.split(q, [shape.latent_dim], axis=-1))
    return pages, *queries, scenario.layout(), dataclasses.replace(table, first=shape.first)


def _work(shape: LatentShape, scenario: Scenario) -> Work:
    rows, used = scenario.of_kind(*OP.serves), shape.latent_dim + shape.extra_dim
    pairs = sum(row.length * (2 * row.context + row.length + 1) // 2 for row in rows)
    entries = sum(row.context + row.length for row in rows) * used * np.dtype(shape.kv_dtype).itemsize
    queries = sum(row.length for row in rows) * shape.heads * np.dtype(shape.dtype).itemsize
    channels = used + shape.latent_dim
    return Work(2 * pairs * shape.heads * channels, entries + queries * channels)


OP = Op("latent_attention", _example, _work, serves=("decode", "window", "prefill"))
