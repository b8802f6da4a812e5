"""Sizes the cache: what a device has left after weights and working memory is one pool of pages.

Working memory is an upper estimate, since no program has been compiled yet. `hybridserve plan --compile`
shows it beside what the GPU's and the TPU's compilers use.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import numpy as np

from hybridserve.cache.coordinator import CacheLayout
from hybridserve.cache.pages import PagedSpec
from hybridserve.models.config import ModelConfig
from hybridserve.models.layers.experts import MixtureOfExperts
from hybridserve.models.model import Model
from hybridserve.models.pools import Cache
from hybridserve.models.weights import weight_bytes
from hybridserve.options import DEFAULT_UTILIZATION, EngineOptions
from hybridserve.runner import images
from hybridserve.runner.packing import SETTINGS_WIDTH, Buckets, Sizes
from hybridserve.runner.programs import SCORED_AT_ONCE
from hybridserve.runner.transfers import STAGING_BYTES
from hybridserve.setup.devices import Memory, memory_of
from hybridserve.utils import console, host_memory
from hybridserve.utils.console import log

_RESERVE = 256 << 20

_STEP_DIVISORS = 1, 2, 4
_MOST_FOR_WORK = 1 / 3
"""The default step shrinks by those divisors until it takes only this share of what the weights leave."""

_CPU_BUDGET = 2 << 30
_CPU_TOKENS, _CPU_SLOTS = 65536, 512
"""Enough for a tiny model, which then takes less than the whole budget."""

_MOST_TOKENS, _MOST_SLOTS = 1 << 24, 1 << 14
"""More would be of no use, and would overflow 32-bit indices on a tiny model."""

_SMALL_ARRAYS = 64 << 20
"""Indices, the kernels' plans and partial sums, and the libraries' workspaces."""

_HIDDEN_COPIES = 6
"""The residual, its norm, a layer's summands, and the embeddings that a drafter reads last."""

_STREAM_COPIES = 4
"""The streams before and after a sublayer, and their norm in float32."""

_SAMPLER_COPIES = 3.5
"""Copies of one position's logits: adjusted, scaled and weighted, and the masks."""


class UnitBytes(NamedTuple):
    """The bytes of one page and of one state, over all layers, on one device."""

    page: int
    state: int


def plan_sizes(model: Model, config: ModelConfig, options: EngineOptions, devices: list[jax.Device]) -> Sizes:
    """Chooses one rank's pool sizes and buckets, to fit this process's `devices`."""
    platform = devices[0].platform
    found = None if platform == "cpu" else memory_of(devices[0])
    sizes = sizes_without_pools(model, config, options, platform, found)
    if platform == "cpu":
        budget = _cpu_budget(model, sizes, options, len(devices))
    else:
        budget = min(_device_budget(model, sizes, options, device) for device in devices)
    return with_pools(model, sizes, platform, budget)


def longest_request(config: ModelConfig, options: EngineOptions) -> int:
    max_length = options.fixed_model_len or config.context_length
    if max_length > config.context_length:
        raise ValueError(
            f"max_model_len ({max_length}) is past the model's context length ({config.context_length}). "
            "A model that has RoPE can be extended with YaRN, through hf_overrides."
        )
    return max_length


def sizes_without_pools(
    model: Model, config: ModelConfig, options: EngineOptions, platform: str, found: Memory | None = None
) -> Sizes:
    """Given the device's memory, the default step is smaller where the weights nearly fill it."""
    room = allowed_bytes(found, options) - weight_bytes(model) if found else math.inf
    for divisor in _STEP_DIVISORS:
        sizes = _sizes_of_a_step(model, config, options, platform, divisor)
        if not found or working_bytes(model, sizes, platform) <= _MOST_FOR_WORK * room:
            break
    return sizes


def _sizes_of_a_step(
    model: Model, config: ModelConfig, options: EngineOptions, platform: str, divisor: int
) -> Sizes:
    on_cpu, max_length = platform == "cpu", longest_request(config, options)
    tokens, rows = (512, 32) if on_cpu else (8192, 256)
    rows = options.max_num_seqs or rows // divisor
    max_tokens = options.max_num_batched_tokens or min(max(tokens // divisor, rows * options.window), tokens)
    max_rows = min(rows, max_tokens // options.window)
    page_size = model.target.page_size
    pages_per_row = len(model.paged_groups) * -(-options.window // page_size)
    image_tokens = min(options.max_image_tokens, max_length) if model.vision else 0
    few, ratio = platform == "gpu", _expert_ratio(model)
    buckets = Buckets(
        max_rows, max_tokens, options.window, pages_per_row, image_tokens, few=few, expert_ratio=ratio
    )
    return Sizes(0, page_size, 0, max_length, buckets, model.state_layout().state_pages)


def _expert_ratio(model: Model) -> int:
    blocks = model.target.blocks
    mixtures = [block.mlp for block in blocks if isinstance(block.mlp, MixtureOfExperts)]
    experts = sum(weight_bytes(mlp.gate_up) + weight_bytes(mlp.down) for mlp in mixtures)
    return experts // (weight_bytes(blocks) - experts)


def with_pools(model: Model, sizes: Sizes, platform: str, budget: int) -> Sizes:
    """Spends a budget on pages, which states share. A model with no attention spends it on states."""
    page, state = unit_bytes(model, platform)
    if sizes.state_pages or not state:
        num_pages, least = budget // page, (sizes.state_pages + 2) * page
        num_slots = min(num_pages // sizes.state_pages, _MOST_SLOTS) if state else 0
    else:  # any pages are a drafter's, and the states leave them room for a request
        for_pages = (sizes.max_pages + 1) * page
        num_slots, least = min((budget - for_pages) // state, _MOST_SLOTS), state + for_pages
        num_pages = (budget - num_slots * state) // page if page else _MOST_TOKENS
    if budget < least:
        raise ValueError(
            f"A cache of {budget:,} bytes is too small for one request, which needs {least:,}; "
            "raise kv_cache_memory_bytes or gpu_memory_utilization."
        )
    num_pages = min(num_pages, _MOST_TOKENS // sizes.page_size + num_slots * sizes.state_pages)
    return dataclasses.replace(sizes, num_pages=num_pages, num_slots=num_slots)


def cache_layout(model: Model, sizes: Sizes) -> CacheLayout:
    paged = tuple(map(PagedSpec._make, model.paged_specs()))
    return CacheLayout(
        sizes.num_pages, sizes.page_size, sizes.num_slots, model.drafts, paged, sizes.state_pages
    )


def pool_bytes(model: Model, sizes: Sizes, platform: str = "cpu") -> int:
    """What the pages and states take on one device."""
    page, state = unit_bytes(model, platform)
    return sizes.num_pages * page + (0 if sizes.state_pages else sizes.num_slots * state)


def describe_room(sizes: Sizes) -> str:
    tokens = f"{sizes.num_pages * sizes.page_size:,} tokens"
    if sizes.state_pages:
        return f"{tokens}, of which a state takes {sizes.state_pages * sizes.page_size:,}"
    return f"{sizes.num_slots:,} states" if sizes.num_slots else tokens


def allowed_bytes(found: Memory, options: EngineOptions) -> int:
    return found.limit if options.kv_cache_memory_bytes else int(found.total * options.gpu_memory_utilization)


def cache_budget(model: Model, sizes: Sizes, options: EngineOptions, platform: str, found: Memory) -> int:
    """The bytes that an accelerator has left for pages and states."""
    working = working_bytes(model, sizes, platform) + reserve_bytes(options)
    exact = options.kv_cache_memory_bytes
    free = min(allowed_bytes(found, options), found.limit) - found.in_use
    _require_room(model, working + (exact or 0), free)
    return exact or free - weight_bytes(model) - working


def _device_budget(model: Model, sizes: Sizes, options: EngineOptions, device: jax.Device) -> int:
    if device.platform == "gpu":
        host_memory.require_room_for_table(weight_bytes(model, on_host=True))
    if (found := memory_of(device)) is None:
        if options.kv_cache_memory_bytes is None:
            raise ValueError(f"JAX does not report {device.device_kind}'s memory; set kv_cache_memory_bytes.")
        return options.kv_cache_memory_bytes
    if allowed_bytes(found, options) > 1.01 * found.limit:
        log.warning(f"JAX was already limited to {console.size(found.limit)}, under gpu_memory_utilization.")
    return cache_budget(model, sizes, options, device.platform, found)


def _cpu_budget(model: Model, sizes: Sizes, options: EngineOptions, devices: int) -> int:
    budget = options.kv_cache_memory_bytes or _default_cpu_budget(unit_bytes(model), sizes, options, devices)
    _require_room(model, budget, host_memory.host_bytes() // devices)
    return budget


def _default_cpu_budget(units: UnitBytes, sizes: Sizes, options: EngineOptions, devices: int) -> int:
    state = sizes.state_pages * units.page or units.state
    ample = units.page * _CPU_TOKENS // sizes.page_size + state * _CPU_SLOTS
    return int(min(_CPU_BUDGET // devices, ample) * options.gpu_memory_utilization / DEFAULT_UTILIZATION)


def _require_room(model: Model, other_bytes: int, free: int) -> None:
    weights = weight_bytes(model)
    for_images = "max_image_tokens, language_model_only, " * bool(model.vision)
    if weights + other_bytes >= free:
        raise ValueError(
            f"The weights ({console.size(weights)}) and {console.size(other_bytes)} of cache and working "
            f"memory do not fit in {console.size(max(free, 0))}; see gpu_memory_utilization, "
            f"{for_images}kv_cache_memory_bytes and max_num_batched_tokens."
        )


def unit_bytes(model: Model, platform: str = "cpu") -> UnitBytes:
    return UnitBytes(_cache_bytes(model, "paged", platform), _cache_bytes(model, "state", platform))


def _cache_bytes(model: Model, kind: str, platform: str) -> int:
    caches = [cache for layer in model.caches() for cache in layer.values() if cache.kind == kind]
    return sum(_tiled_bytes(cache) if platform == "tpu" else cache.nbytes for cache in caches)


def _tiled_bytes(cache: Cache) -> int:
    """A TPU holds arrays in tiles of 128 lanes. They are 8 rows high, or as low as one 32-bit word."""
    *outer, rows, lanes = 1, *cache.shape
    itemsize = np.dtype(cache.dtype).itemsize
    if len(cache.shape) > 1:  # otherwise the units themselves are the rows
        rows += -rows % next(n for n in (1, 2, 4, 8) if n == 8 or n >= max(rows, 4 // itemsize))
    return math.prod(outer) * rows * (lanes + -lanes % 128) * itemsize


def reserve_bytes(options: EngineOptions) -> int:
    """The bytes left free on an accelerator, for uploads, results, fragmentation and tier copies."""
    return _RESERVE + 2 * STAGING_BYTES * options.tiered


def working_bytes(model: Model, sizes: Sizes, platform: str) -> int:
    """An upper estimate of what programs hold besides weights and pools."""
    for_text = buffer_bytes(model, sizes, platform) + scratch_bytes(model, sizes.buckets, platform)
    return for_text + image_bytes(model, sizes, platform)


def image_bytes(model: Model, sizes: Sizes, platform: str) -> int:
    """The vision tower, one image's vectors, waiting uploads, and its scratch beyond a step's."""
    if not model.vision:
        return 0
    tower, buckets = model.tower(), sizes.buckets
    held = buckets.max_image_tokens * model.vision.output_size * np.dtype(tower.dtype).itemsize
    uploads = 4 * math.prod(images.upload_shape(model.vision, buckets.max_image_tokens + buckets.max_tokens))
    scratch = tower.scratch_bytes(buckets.max_image_tokens) - scratch_bytes(model, buckets, platform)
    return weight_bytes(tower) + held + uploads + max(scratch, 0)


def buffer_bytes(model: Model, sizes: Sizes, platform: str) -> int:
    """The arrays kept between steps: hidden vectors, token counts, page tables, masks and adapters."""
    buckets, embedding = sizes.buckets, model.target.embedding
    hidden = buckets.max_tokens * embedding.hidden_size * np.dtype(embedding.dtype).itemsize
    request_slot = 4 * (embedding.vocab_size + len(model.paged_groups) * sizes.max_pages + SETTINGS_WIDTH)
    masks = sum(buckets.row_counts()) * buckets.window * embedding.vocab_size // 8
    request_slot += _cache_bytes(model, "request_slot", platform)
    adapters = lora.nbytes if (lora := model.lora_layout()) else 0
    return (
        hidden + buckets.max_rows * request_slot + masks + 4 * sizes.num_slots * sizes.state_pages + adapters
    )


def scratch_bytes(model: Model, buckets: Buckets, platform: str) -> int:
    """A step's temporary memory. Programs run in turn, and so do layers, so the largest counts."""
    return _SMALL_ARRAYS + max(part(model, buckets, platform) for part in (_forward_bytes, _sampling_bytes))


def _forward_bytes(model: Model, buckets: Buckets, platform: str) -> int:
    embedding, streams, tokens = model.target.embedding, model.target.streams, buckets.max_tokens
    taps = model.drafter.taps if model.drafter else ()
    copies = _HIDDEN_COPIES + 2 * len(taps) + _STREAM_COPIES * streams * (streams > 1)
    elements = model.scratch(tokens, platform) + tokens * copies * embedding.hidden_size
    adapters = lora.scratch_bytes(tokens) if (lora := model.lora_layout()) else 0
    return elements * np.dtype(embedding.dtype).itemsize + adapters


def _sampling_bytes(model: Model, buckets: Buckets, platform: str) -> int:
    """A whole verify window's logits exist at once, and the sampler takes one position at a time."""
    tensor, rows = model.layout.tensor, buckets.max_rows
    logits = max(rows * buckets.window, SCORED_AT_ONCE)
    sampler = _SAMPLER_COPIES * max(rows, SCORED_AT_ONCE / 2)
    # Logits that were gathered from a rank's devices are then transposed. A GPU reuses that room.
    gathered = logits * (1 + 1 / tensor) * (tensor > 1)
    beside = sampler + gathered if platform == "tpu" else max(sampler, gathered)
    return int((logits + beside) * model.target.embedding.vocab_size * 4)
