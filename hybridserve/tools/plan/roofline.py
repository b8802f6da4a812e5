"""The roofline: the most tokens a second that a device's bandwidth and arithmetic allow.

Links between devices, launches and drafts are not counted, and tokens choose their experts evenly.
"""

import math

import numpy as np
from flax import nnx

from hybridserve.models.layers.attention import Attention
from hybridserve.models.layers.experts import MixtureOfExperts
from hybridserve.models.layers.latent_attention import LatentAttention
from hybridserve.models.layers.matrices import Matrices
from hybridserve.models.model import Model
from hybridserve.models.weights import weight_bytes, weights_of
from hybridserve.pallas_kernels.common.op import Work
from hybridserve.pallas_kernels.common.shapes import LatentShape
from hybridserve.tools.plan.chips import Chip
from hybridserve.tools.plan.fit import MemoryPlan


def decode_rate(plan: MemoryPlan, requests: int, length: int) -> float:
    """Decode tokens a second, for `requests` of `length` tokens that are spread over the ranks."""
    rows = -(-requests // plan.model.layout.data)
    work = step_work(plan.model, rows, rows, requests, length, length, _has_fp8(plan))
    return requests / _seconds(plan.chip, work)


def prefill_rate(plan: MemoryPlan, length: int, max_tokens: int) -> float:
    """Prefill tokens a second, when every rank fills its steps with prompts of `length` tokens."""
    all_tokens, rows = max_tokens * plan.model.layout.data, -(-max_tokens // length)
    read = (length + min(length, max_tokens)) / 2
    work = step_work(plan.model, rows, max_tokens, all_tokens, read, length / 2, _has_fp8(plan))
    return all_tokens / _seconds(plan.chip, work)


def step_work(
    model: Model, rows: int, tokens: int, all_tokens: int, read: float, attended: float, fp8: bool = False
) -> list[Work]:
    """Returns one device's operations and bytes in a step, for each kind of op.

    Its rank has `rows` and `tokens`, and all ranks have `all_tokens`. A row reads the keys of `read`
    positions, and a token attends to `attended`. With `fp8`, a product in FP8 counts as half an operation.
    """
    target = model.target
    head = target.embedding if target.head is None else target.head
    mixtures = [block.mlp for block in target.blocks if isinstance(block.mlp, MixtureOfExperts)]
    experts = [matrices for mlp in mixtures for matrices in (mlp.gate_up, mlp.down)]
    expert_count = sum(_parameters(matrices) - fp8 * _in_fp8(matrices) / 2 for matrices in experts)
    expert_bytes = sum(map(weight_bytes, experts))
    chance = mixtures[0].config.chosen / mixtures[0].config.count if mixtures else 0
    routed = all_tokens if model.layout.expert_parallel else tokens

    mixers = (mixer for block in target.blocks for mixer in block.mixers)
    layers = (mixer for mixer in mixers if isinstance(mixer, Attention | LatentAttention))
    attending = [_attention_work(layer, read, attended) for layer in layers]
    caches = [cache for layer in target.caches() for cache in layer.values()]
    state = sum(cache.nbytes for cache in caches if cache.kind == "state")
    dense_count = _parameters(target.blocks) - fp8 * _in_fp8(target.blocks) / 2 - expert_count
    kinds = (
        (2 * tokens * dense_count, weight_bytes(target.blocks) - expert_bytes),
        (2 * routed * chance * expert_count, (1 - (1 - chance) ** routed) * expert_bytes),
        (tokens * sum(flops for flops, _ in attending), rows * sum(nbytes for _, nbytes in attending)),
        (0, 2 * rows * state),
        (2 * rows * _parameters(head), weight_bytes(head)),
    )
    return [Work(round(flops), round(nbytes)) for flops, nbytes in kinds]


def _attention_work(layer: Attention | LatentAttention, read: float, attended: float) -> tuple[float, float]:
    """Returns an attention layer's operations for a token, and its bytes for a row."""
    shape, indexer = layer.shape, layer.config.indexer
    channels = (
        2 * shape.latent_dim + shape.extra_dim if isinstance(shape, LatentShape) else 2 * shape.head_dim
    )
    most = indexer.budget if indexer else math.inf
    flops = 2 * min(attended, most) * shape.heads * channels
    nbytes = min(read, most) * shape.page[0] * shape.page[2] * np.dtype(shape.kv_dtype).itemsize
    if indexer and layer.indexer:
        flops += 2 * attended / indexer.block_size * indexer.heads * indexer.head_dim
        nbytes += read / indexer.block_size * indexer.head_dim * np.dtype(shape.dtype).itemsize
    return flops, nbytes


def _seconds(chip: Chip, works: list[Work]) -> float:
    return sum(max(w.bytes / chip.bytes_per_second, w.flops / chip.flops_per_second) for w in works)


def _has_fp8(plan: MemoryPlan) -> bool:
    """Whether the engine can multiply in FP8, at twice bfloat16's rate. Only our Hopper kernels do."""
    return bool(plan.chip.gpu and plan.chip.gpu.wgmma) and plan.options.kernels in ("auto", "gpu")


def _in_fp8(module: nnx.Module) -> int:
    """The parameters that such an engine multiplies in FP8."""
    nodes = (node for _, node in nnx.iter_graph(module) if isinstance(node, Matrices))
    return sum(_parameters(node) for node in nodes if node.shape.fp8_activations)


def _parameters(module: nnx.Module) -> int:
    sources = (weight.source for weight in weights_of(module))
    return sum(source.parameters for source in sources if not source.on_host)
