"""Indexers, which keep one small key for each block of tokens and choose the blocks that a query attends to.

A block's key is written with its last token. A hit that ends inside a block resumes from the raw keys
that its snapshot holds, and a key that a rejected draft completed is written again before it is read.
"""

import abc

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from hybridserve.models.config import Formats, ModelConfig
from hybridserve.models.interface import MIXER_COPIES, ForwardBatch, Layer
from hybridserve.models.layers.basic import LayerNorm, RMSNorm
from hybridserve.models.layers.history import History
from hybridserve.models.layers.linear import Linear
from hybridserve.models.parts import IndexerConfig
from hybridserve.models.pools import Cache, LayerPools
from hybridserve.models.rope import Rope
from hybridserve.models.weights import weight
from hybridserve.pallas_kernels.common.xla_attention import QUERY_TILE
from hybridserve.pallas_kernels.common.xla_sparse_attention import (
    GATHERED_QUERIES,
    SCORED_BLOCKS,
    choose_blocks,
)
from hybridserve.pallas_kernels.common.xla_support import product

type ChosenBlocks = Int[Array, "T count"]


def gathered_scratch(config: IndexerConfig | None, page: tuple[int, ...]) -> int:
    """The elements that sparse attention copies out of its pages at a time, whatever the step's size."""
    if config is None:
        return 0
    kv_heads, _, width = page
    return MIXER_COPIES * GATHERED_QUERIES * (config.budget + config.block_size) * kv_heads * width


class Indexer(Layer):
    """Chooses blocks for sparse attention. Each device of a rank holds all of it, so all choose alike."""

    def __init__(self, config: IndexerConfig, raw_width: int, formats: Formats) -> None:
        if formats.page_size % config.block_size:
            raise ValueError(
                f"block_size must be a multiple of {config.block_size}, the tokens in one of this model's "
                f"indexed blocks, and is {formats.page_size}."
            )
        self.config, self.per_page = config, formats.page_size // config.block_size
        self.open_block = History(
            "open_block", max(config.block_size - 1, 1), raw_width, formats.dtype, formats.window
        )

    @abc.abstractmethod
    def pooled(
        self, raw: Float[Array, "n block_size raw_width"], starts: Int[Array, "n"]
    ) -> Float[Array, "n dim"]:
        """The keys of the blocks that begin at `starts`."""

    def caches(self) -> dict[str, Cache]:
        """In a tier, each of a block's tokens carries a part of its key."""
        dim, dtype = self.config.head_dim, self.open_block.dtype
        keys = Cache("paged", (self.per_page, dim), dtype, content=(dim // self.config.block_size,))
        return {"block_keys": keys} | self.open_block.caches()

    def scratch(self, tokens: int, platform: str) -> int:
        """Its queries and chosen blocks, and one tile's scores. Those two take four bytes each."""
        config = self.config
        per_token = MIXER_COPIES * config.heads * config.head_dim + 2 * config.budget // config.block_size
        return tokens * per_token + 2 * min(tokens, QUERY_TILE) * config.heads * SCORED_BLOCKS

    def choose(
        self, q: Array, head_weights: Array, raw: Array, pools: LayerPools, batch: ForwardBatch
    ) -> tuple[ChosenBlocks, LayerPools]:
        size, table, keys = self.config.block_size, batch.table, pools["block_keys"]
        recent, pools = self.open_block(raw, pools, batch)
        positions = table.contexts[recent.tokens.row] + recent.tokens.offset
        closes = recent.tokens.live & ((positions + 1) % size == 0)
        (last,) = jnp.nonzero(closes, size=min(len(raw) // size + len(table.owners), len(raw)))
        index, offset = jnp.divmod(positions[last] // size, self.per_page)
        page = table.pages[table.owners[recent.tokens.row[last]], index]
        page = jnp.where(jnp.arange(len(last)) < closes.sum(), page, len(keys))
        pooled = self.pooled(recent.before(last, range(size)[::-1]), batch.positions[last] + 1 - size)
        keys = keys.at[page, offset].set(pooled.astype(keys.dtype), mode="drop")
        count = self.config.budget // size
        blocks = choose_blocks(keys, q, head_weights, batch.rows, table, block_size=size, count=count)
        return blocks, pools.put("block_keys", keys)


class MeanIndexer(Indexer):
    """A block's key is the mean of its tokens', rotated at its start. All heads count alike."""

    def __init__(
        self, name: str, config: IndexerConfig, rope: Rope, model: ModelConfig, formats: Formats
    ) -> None:
        dim, self.rope = config.head_dim, rope
        super().__init__(config, dim, formats)
        self.project = Linear(model.hidden_size, {f"{name}.index_qk_proj": (config.heads + 1) * dim}, formats)
        self.q_norm = RMSNorm(f"{name}.q_layernorm", dim, model.norm_eps, model.norm_offset)
        self.k_norm = RMSNorm(f"{name}.k_layernorm", dim, model.norm_eps, model.norm_offset)

    def __call__(
        self, x: Float[Array, "T hidden"], pools: LayerPools, batch: ForwardBatch
    ) -> tuple[ChosenBlocks, LayerPools]:
        q, k = jnp.split(self.project(x, batch.kernels), [self.config.heads * self.config.head_dim], axis=-1)
        q = self.rope(self.q_norm(q.reshape(len(x), self.config.heads, -1)), batch.positions)
        return self.choose(q, jnp.ones(q.shape[:2]), k, pools, batch)

    def pooled(self, raw: Array, starts: Array) -> Array:
        return self.rope(self.k_norm(raw.mean(axis=1, keepdims=True, dtype=jnp.float32)), starts)[:, 0]


class GatedIndexer(Indexer):
    """A block's key is a softmax over its tokens' in each channel. Each token weighs the heads for itself."""

    def __init__(
        self, name: str, config: IndexerConfig, query_rank: int, hidden: int, formats: Formats
    ) -> None:
        dim = config.head_dim
        super().__init__(config, 2 * dim, formats)
        self.queries = Linear(query_rank, {f"{name}.wq_b": config.heads * dim}, formats)
        self.project = Linear(hidden, {f"{name}.wk": dim, f"{name}.weights_proj": config.heads}, formats)
        self.k_norm = LayerNorm(f"{name}.k_norm", dim, eps=1e-6)
        self.gate = weight({f"{name}.index_kpool_compress_gate": (dim, hidden)}, formats.dtype)
        self.place_bias = weight({f"{name}.index_kpool_compress_ape": (config.block_size, dim)}, "float32")

    def __call__(
        self, x: Float[Array, "T hidden"], query_latent: Array, pools: LayerPools, batch: ForwardBatch
    ) -> tuple[ChosenBlocks, LayerPools]:
        q = self.queries(query_latent, batch.kernels).reshape(len(x), self.config.heads, -1)
        k, head_weights = self.project.parts(x, batch.kernels)
        gates = product("ti,oi->to", x, self.gate[...]).astype(x.dtype)
        return self.choose(q, head_weights, jnp.concatenate([self.k_norm(k), gates], axis=-1), pools, batch)

    def pooled(self, raw: Array, starts: Array) -> Array:
        keys, gates = jnp.split(raw.astype(jnp.float32), 2, axis=-1)
        return jnp.sum(jax.nn.softmax(gates + self.place_bias[...], axis=1) * keys, axis=1)
