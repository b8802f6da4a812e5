"""An upper estimate of the temporary bytes of a step's programs, on one device.

Programs run in turn, and so do layers, so it is that of the hungriest. Which arrays exist at one time is
as the GPU's and the TPU's compilers arrange them; `hybridserve plan --compile` shows both figures.
"""

import numpy as np
from flax import nnx

from hybridserve.models.layers.attention import Attention
from hybridserve.models.layers.experts import MixtureOfExperts
from hybridserve.models.layers.gated_delta_net import GatedDeltaNet
from hybridserve.models.layers.kda import Kda
from hybridserve.models.layers.latent_attention import LatentAttention
from hybridserve.models.layers.linear import Linear
from hybridserve.models.layers.mamba import Mamba2
from hybridserve.models.layers.mlp import Mlp
from hybridserve.models.layers.ngram_embedding import NgramEmbedding
from hybridserve.models.model import Model
from hybridserve.pallas_kernels.common.xla_sparse_attention import GATHERED_QUERIES
from hybridserve.runner.packing import Buckets
from hybridserve.runner.programs import SCORED_AT_ONCE

_SMALL_ARRAYS = 64 << 20
"""Indices, the kernels' plans and partial sums, and the libraries' workspaces."""

_HIDDEN_COPIES = 6
"""The residual, its norm, a layer's summands, and the embeddings that a drafter reads last."""

_MIXER_COPIES = 3
"""A mixer's projections, what its kernels take of them, and what they give."""

_DECAY_COPIES = 8
"""A decay for each channel is in float32, and so are its running sums."""

_NGRAM_COPIES = 8
"""Of the streams: keys, gated values in float32, and the convolution's shifted inputs."""

_STREAM_COPIES = 4
"""The streams before and after a sublayer, and their norm in float32."""

_SAMPLER_COPIES = 3.5
"""Of one place's logits: adjusted, scaled and weighed, and the masks."""


def scratch_bytes(model: Model, buckets: Buckets, platform: str) -> int:
    return _SMALL_ARRAYS + max(part(model, buckets, platform) for part in (_forward_bytes, _sampling_bytes))


def _forward_bytes(model: Model, buckets: Buckets, platform: str) -> int:
    embedding, taps = model.target.embedding, model.drafter.taps if model.drafter else ()
    hidden, itemsize = embedding.hidden_size, np.dtype(embedding.dtype).itemsize
    widest = max(
        buckets.max_tokens * _layer_width(layer, hidden, platform) + _gathered(layer)
        for _, layer in nnx.iter_modules(model)
    )
    copies = (
        _HIDDEN_COPIES + 2 * len(taps) + _STREAM_COPIES * model.target.streams * (model.target.streams > 1)
    )
    return (widest + buckets.max_tokens * copies * hidden) * itemsize


def _gathered(layer: nnx.Module) -> int:
    """The numbers that sparse attention copies out of its pages at a time, however many tokens there are."""
    if not (isinstance(layer, Attention | LatentAttention) and (indexer := layer.config.indexer)):
        return 0
    kv_heads, _, width = layer.shape.page
    return _MIXER_COPIES * GATHERED_QUERIES * (indexer.budget + indexer.block_size) * kv_heads * width


def _layer_width(layer: nnx.Module, hidden: int, platform: str) -> int:
    """The numbers that it holds at once, for each of a rank's tokens."""
    match layer:
        case Attention():
            return _MIXER_COPIES * _outputs(layer.qkv)
        case LatentAttention():
            return _MIXER_COPIES * layer.shape.heads * layer.shape.page[2] + _outputs(layer.queries)
        case GatedDeltaNet() | Mamba2():
            return _MIXER_COPIES * _outputs(layer.project)
        case Kda():
            return _MIXER_COPIES * _outputs(layer.project) + _DECAY_COPIES * _outputs(layer.decay)
        case NgramEmbedding():
            return _NGRAM_COPIES * _outputs(layer.project)
        case Mlp():
            return 2 * _outputs(layer.gate_up)
        case MixtureOfExperts():
            # Every choice has a row, whichever device holds its expert. A GPU sums the rows as it gathers
            # them, and a TPU gathers them first.
            row = (1 + (platform == "tpu")) * hidden + layer.gate_up.shape.outputs + layer.down.shape.inputs
            ranks = layer.layout.data if layer.layout.expert_parallel else 1
            return ranks * layer.config.chosen * row + 2 * (ranks - 1) * hidden
    return 0


def _outputs(layer: Linear) -> int:
    plain = 0 if layer.kernel is None else layer.kernel.source.shape[0]
    return plain + (layer.quantised.shape.outputs if layer.quantised else 0)


def _sampling_bytes(model: Model, buckets: Buckets, platform: str) -> int:
    """A whole window's logits exist at once, and the sampler works through one place at a time."""
    tensor, rows = model.layout.tensor, buckets.max_rows
    logits = max(rows * buckets.window, SCORED_AT_ONCE)
    sampler = _SAMPLER_COPIES * max(rows, SCORED_AT_ONCE / 2)
    # Logits that were gathered from a rank's devices are then transposed. A GPU reuses that room.
    gathered = logits * (1 + 1 / tensor) * (tensor > 1)
    beside = sampler + gathered if platform == "tpu" else max(sampler, gathered)
    return int((logits + beside) * model.target.embedding.vocab_size * 4)
