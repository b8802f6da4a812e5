"""An upper estimate of the temporary memory that a step's programs need on one device.

Programs run in turn, and so do layers, so the largest counts. Each layer declares its own (`Layer.scratch`).
The estimates follow what the GPU's and the TPU's compilers do; `hybridserve plan --compile` shows both.
"""

import numpy as np

from hybridserve.models.model import Model
from hybridserve.runner.packing import Buckets
from hybridserve.runner.programs import SCORED_AT_ONCE

_SMALL_ARRAYS = 64 << 20
"""Indices, the kernels' plans and partial sums, and the libraries' workspaces."""

_HIDDEN_COPIES = 6
"""The residual, its norm, a layer's summands, and the embeddings that a drafter reads last."""

_STREAM_COPIES = 4
"""The streams before and after a sublayer, and their norm in float32."""

_SAMPLER_COPIES = 3.5
"""Of one place's logits: adjusted, scaled and weighed, and the masks."""


def scratch_bytes(model: Model, buckets: Buckets, platform: str) -> int:
    return _SMALL_ARRAYS + max(part(model, buckets, platform) for part in (_forward_bytes, _sampling_bytes))


def _forward_bytes(model: Model, buckets: Buckets, platform: str) -> int:
    embedding, streams, tokens = model.target.embedding, model.target.streams, buckets.max_tokens
    taps = model.drafter.taps if model.drafter else ()
    copies = _HIDDEN_COPIES + 2 * len(taps) + _STREAM_COPIES * streams * (streams > 1)
    elements = model.scratch(tokens, platform) + tokens * copies * embedding.hidden_size
    return elements * np.dtype(embedding.dtype).itemsize


def _sampling_bytes(model: Model, buckets: Buckets, platform: str) -> int:
    """A whole window's logits exist at once, and the sampler works through one place at a time."""
    tensor, rows = model.layout.tensor, buckets.max_rows
    logits = max(rows * buckets.window, SCORED_AT_ONCE)
    sampler = _SAMPLER_COPIES * max(rows, SCORED_AT_ONCE / 2)
    # Logits that were gathered from a rank's devices are then transposed. A GPU reuses that room.
    gathered = logits * (1 + 1 / tensor) * (tensor > 1)
    beside = sampler + gathered if platform == "tpu" else max(sampler, gathered)
    return int((logits + beside) * model.target.embedding.vocab_size * 4)
