"""Norms and rotates a step's queries and keys, stores its keys and values in place, and returns the queries.

    run(pages, qkv, norms, rotation, rows, table) -> pages, queries

    pages            [pages, kv_heads, page_size, 2 * head_dim]
    norms, rotation  None where the model has none
    queries          None if `qkv` has no query heads

Each live token's entry goes to its position in its row's pages. It is rounded to `qkv`'s type, divided by any
`qkv.kv_scales`, and rounded to the pool's type; in FP8, saturating. The keys' scale multiplies the queries.

No two rows write to one page. Every other entry keeps its bits. It treats all kinds of row alike, and
asks less of them than `Rows` promises: any row may be empty, or start some tokens late.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from hybridserve.pallas_kernels.common.examples import MIXED, Scenario, decodes
from hybridserve.pallas_kernels.common.gpus import Gpu
from hybridserve.pallas_kernels.common.op import Op, Work
from hybridserve.pallas_kernels.common.qkv import QkNorms, Qkv, Queries, Rotation
from hybridserve.pallas_kernels.common.shapes import AttentionShape

type Written = tuple[Array, Queries | None]
type Entries = Float[Array, "T kv_heads 2*head_dim"]


def prepare(
    pages: Array, qkv: Qkv, norms: QkNorms | None, rotation: Rotation | None
) -> tuple[Entries, Queries | None]:
    """The op's arithmetic in plain JAX. An entry is a key followed by its value, in the pool's type."""
    q, (k, v) = qkv.queries(), qkv.keys_and_values()
    if norms:
        q, k = norms(q, norms.q_scale), norms(k, norms.k_scale)
    if rotation:
        q, k = rotation(q), rotation(k)
    if qkv.kv_scales is not None:
        q = (q.astype(jnp.float32) * qkv.kv_scales[0]).astype(q.dtype)
        k, v = k.astype(jnp.float32) / qkv.kv_scales[0], v.astype(jnp.float32) / qkv.kv_scales[1]
    entries = saturated(jnp.concatenate([k, v], axis=-1), pages.dtype)
    return entries, Queries.of(q, pages.shape[1]) if qkv.heads else None


def saturated(x: Array, dtype: DTypeLike) -> Array:
    """`x` in the pool's type."""
    if dtype == jnp.float8_e4m3fn:  # it has no infinity, so an overflow would become NaN
        limit = float(jnp.finfo(dtype).max)
        x = jnp.clip(x, -limit, limit)
    return x.astype(dtype)


def _example(shape: AttentionShape, scenario: Scenario) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    pages, table = scenario.pages(rng, shape.page, shape.kv_dtype, written=False)
    scales: Any = rng.uniform(-0.5, 0.5, (2, shape.head_dim)).astype(np.float32)
    angles: Any = rng.uniform(-np.pi, np.pi, (scenario.padded_tokens, shape.rotated // 2)).astype(np.float32)
    norms = QkNorms(scales[0], scales[1], eps=0.1, offset=1.0) if shape.normed else None
    rotation = Rotation(np.cos(angles), np.sin(angles)) if shape.rotated else None
    return pages, Qkv.example(shape, scenario, rng), norms, rotation, scenario.layout(), table


def _work(shape: AttentionShape, scenario: Scenario) -> Work:
    channels = sum(row.length for row in scenario.rows) * 2 * shape.head_dim
    sizes = np.dtype(shape.dtype).itemsize, np.dtype(shape.kv_dtype).itemsize
    return Work(0, channels * (shape.heads * sizes[0] + shape.kv_heads * sum(sizes)))


def _gpu_checks(shape: AttentionShape, gpu: Gpu) -> list[tuple[AttentionShape, Scenario]]:
    """A lone row's queries are taken a token at a time, whatever its window."""
    return [(shape, decodes(7)), (shape, MIXED)]


OP = Op("page_write", _example, _work, serves=("decode", "window", "prefill"), gpu_checks=_gpu_checks)
