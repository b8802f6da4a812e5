"""The most tokens a second that a device's bandwidth and arithmetic allow.

Links between devices, launches and drafts are not counted, and tokens choose their experts evenly.
"""

import math

from flax import nnx

from hybridserve.evals.planning.chips import Chip
from hybridserve.models.layers.attention import Attention
from hybridserve.models.layers.experts import MixtureOfExperts
from hybridserve.models.model import Model
from hybridserve.models.weights import weight_bytes, weights_of
from hybridserve.pallas_kernels.op import Work


def decode_rate(model: Model, chip: Chip, requests: int, length: int) -> float:
    """`requests` are spread over the ranks, and each has `length` tokens already."""
    rows = -(-requests // model.layout.data)
    return requests / _seconds(chip, step_work(model, rows, rows, requests, length, length))


def prefill_rate(model: Model, chip: Chip, length: int, max_tokens: int) -> float:
    """Every rank fills its steps with prompts of `length` tokens."""
    everyone, rows = max_tokens * model.layout.data, -(-max_tokens // length)
    read = (length + min(length, max_tokens)) / 2
    return everyone / _seconds(chip, step_work(model, rows, max_tokens, everyone, read, length / 2))


def step_work(
    model: Model, rows: int, tokens: int, everyone: int, read: float, attended: float
) -> list[Work]:
    """On one device, by kind of op. Its rank has `rows` and `tokens`, and all ranks have `everyone` tokens.

    A row reads the keys of `read` positions, and a token attends to `attended`.
    """
    target = model.target
    head = target.embedding if target.head is None else target.head
    mixtures = [block.mlp for block in target.blocks if isinstance(block.mlp, MixtureOfExperts)]
    experts = [matrices for mlp in mixtures for matrices in (mlp.gate_up, mlp.down)]
    expert_count, expert_bytes = sum(map(_parameters, experts)), sum(map(weight_bytes, experts))
    chance = mixtures[0].config.chosen / mixtures[0].config.count if mixtures else 0
    routed = everyone if model.layout.expert_parallel else tokens

    shapes = [block.mixer.shape for block in target.blocks if isinstance(block.mixer, Attention)]
    caches = [cache for layer in target.caches() for cache in layer.values()]
    entry = sum(cache.nbytes / cache.shape[1] for cache in caches if cache.kind == "paged")
    state = sum(cache.nbytes for cache in caches if cache.kind == "state")
    kinds = (
        (
            2 * tokens * (_parameters(target.blocks) - expert_count),
            weight_bytes(target.blocks) - expert_bytes,
        ),
        (2 * routed * chance * expert_count, (1 - (1 - chance) ** routed) * expert_bytes),
        (4 * tokens * attended * sum(s.heads * s.head_dim for s in shapes), rows * read * entry),
        (0, 2 * rows * state),
        (2 * rows * _parameters(head), weight_bytes(head)),
    )
    return [Work(round(flops), round(nbytes)) for flops, nbytes in kinds]


def _seconds(chip: Chip, works: list[Work]) -> float:
    return sum(max(w.bytes / chip.bytes_per_second, w.flops / chip.flops_per_second) for w in works)


def _parameters(module: nnx.Module) -> int:
    return sum(math.prod(w.source.shape) for w in weights_of(module) if w.source.scaling is None)
