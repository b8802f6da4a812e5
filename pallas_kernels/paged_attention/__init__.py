"""Causal attention for a ragged batch of decodes and prefill chunks, over paged keys and values.

    run(pages, queries, gates, rows, table) -> out

    pages    [pages, kv_heads, page_size, 2 * head_dim], which already holds this step's tokens
    queries  consecutive heads share a KV head; scores are scaled by head_dim ** -0.5
    gates    the `Qkv` that they came from, whose gates and values' scale, if any, multiply the output
    out      [T, heads, head_dim]

A token attends to every position of its row from `table.first` up to its own, and one that lies before
`table.first` attends to itself. What lies past a row's last token, even in the same page, may be NaN.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hybridserve.pallas_kernels.common.examples import DECODES, MIXED, ExampleRow, Scenario
from hybridserve.pallas_kernels.common.gpus import Gpu
from hybridserve.pallas_kernels.common.op import Op, Work
from hybridserve.pallas_kernels.common.qkv import Qkv, Queries
from hybridserve.pallas_kernels.common.shapes import AttentionShape


def _example(shape: AttentionShape, scenario: Scenario) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    pages, table = scenario.pages(rng, shape.page, shape.kv_dtype, written=True)
    q = 2 * rng.standard_normal((scenario.padded_tokens, shape.heads, shape.head_dim), np.float32)
    queries = jax.device_get(Queries.of(jnp.asarray(scenario.activations(q, shape.dtype)), shape.kv_heads))
    values: Any = queries.values.copy()
    values[:, queries.tokens :] = np.nan  # a GPU's page write leaves the padding unwritten
    queries = Queries(values, queries.tokens)
    table = dataclasses.replace(table, first=shape.first)
    return pages, queries, Qkv.example(shape, scenario, rng), scenario.layout(), table


def _work(shape: AttentionShape, scenario: Scenario) -> Work:
    rows = scenario.of_kind(*OP.serves)
    pairs = sum(row.length * (2 * row.context + row.length + 1) // 2 for row in rows)
    keys = sum(row.context + row.length for row in rows) * shape.kv_heads * np.dtype(shape.kv_dtype).itemsize
    queries = sum(row.length for row in rows) * shape.heads * np.dtype(shape.dtype).itemsize
    return Work(
        4 * pairs * shape.heads * shape.head_dim, shape.head_dim * (2 * keys + (2 + shape.gated) * queries)
    )


def _gpu_checks(shape: AttentionShape, gpu: Gpu) -> list[tuple[AttentionShape, Scenario]]:
    """One context has more pieces than the merge loads at once."""
    rows = *DECODES.rows, ExampleRow("decode", 1, 500)
    return [(shape, dataclasses.replace(DECODES, rows=rows)), (shape, MIXED)]


OP = Op("paged_attention", _example, _work, serves=("decode", "window", "prefill"), gpu_checks=_gpu_checks)
