"""The vision tower: a transformer over one image's patches, which gives a vector for each of its tokens."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from hybridserve.models.config import Formats, VisionConfig
from hybridserve.models.layers.basic import LayerNorm
from hybridserve.models.layers.linear import Linear
from hybridserve.models.sharding import Axis
from hybridserve.models.weights import weight
from hybridserve.pallas_kernels.common.dispatch import Kernels
from hybridserve.pallas_kernels.common.xla_support import product

_EPS = 1e-6
_MOST_QUERIES, _MOST_SCORES = 512, 1 << 26
"""At one time. All the scores of the largest image would take 256 GiB."""

type Patches = Float[Array, "N width"]


class Tower(nnx.Module):
    """The vision encoder. It is built with shapes in place of weights, which are always plain."""

    def __init__(self, config: VisionConfig, formats: Formats) -> None:
        name, hidden, side = config.name, config.hidden_size, config.patch_size
        self.config, self.dtype = config, formats.dtype
        self.patch_kernel = weight(
            {f"{name}patch_embed.proj.weight": (hidden, 3, config.frames, side, side)}, formats.dtype
        )
        self.patch_bias = weight({f"{name}patch_embed.proj.bias": (hidden,)}, "float32")
        self.places = weight({f"{name}pos_embed.weight": (config.table_side**2, hidden)}, formats.dtype)
        self.blocks = nnx.List([_Block(config, formats) for _ in range(config.depth)])
        self.norm = LayerNorm(f"{name}merger.norm", hidden, _EPS)
        merged = hidden * config.merge_size**2
        self.merger = _Mlp(f"{name}merger", (merged, merged, config.output_size), formats, approximate=False)

    def __call__(
        self, patches: Patches, grid: Int[Array, "2"], kernels: Kernels
    ) -> Float[Array, "tokens outputs"]:
        """`grid` is the rows and columns of patches. Those past its end are padding."""
        config, cells = self.config, self._cells(len(patches), grid)
        kernel = self.patch_kernel[...].reshape(config.hidden_size, -1)
        x = product("ti,oi->to", patches.astype(self.dtype), kernel) + self.patch_bias[...]
        x = (x + self._place_vectors(cells, grid)).astype(self.dtype)
        positions = jnp.repeat(cells, len(config.rope.frequencies) // 2, axis=1)
        live = jnp.arange(len(patches)) < grid[0] * grid[1]
        for block in self.blocks:
            x = block(x, positions, live, kernels)
        return self.merger(self.norm(x).reshape(len(x) // config.merge_size**2, -1), kernels)

    def scratch_bytes(self, tokens: int) -> int:
        """An upper estimate, for an image of that many tokens."""
        config, block = self.config, self.blocks[0]
        patches, itemsize = tokens * config.merge_size**2, jnp.dtype(self.dtype).itemsize
        scores = block.heads * _queries_at_once(block.heads, patches) * patches
        widest = max(6 * block.heads * config.head_dim, block.mlp.width)
        return patches * (config.patch_width + 4 * config.hidden_size + widest) * itemsize + 12 * scores

    def _cells(self, count: int, grid: Int[Array, "2"]) -> Int[Array, "N 2"]:
        """Each patch's row and column. The patches of one token are consecutive."""
        merge = self.config.merge_size
        token, within = jnp.divmod(jnp.arange(count), merge**2)
        corners = jnp.stack(jnp.divmod(token, jnp.maximum(grid[1] // merge, 1)), axis=1) * merge
        return corners + jnp.stack(jnp.divmod(within, merge), axis=1)

    def _place_vectors(self, cells: Int[Array, "N 2"], grid: Int[Array, "2"]) -> Float[Array, "N hidden"]:
        """The learned square table, stretched bilinearly so that its corners meet the image's."""
        side = self.config.table_side
        below, rest = jnp.divmod(cells * (side - 1), steps := jnp.maximum(grid - 1, 1))
        taps = [(jnp.minimum(below + n, side - 1), (rest if n else steps - rest) / steps) for n in range(2)]
        corners = [
            self.places[...][rows[:, 0] * side + columns[:, 1]] * (down[:, :1] * across[:, 1:])
            for rows, down in taps
            for columns, across in taps
        ]
        return sum(corners[1:], corners[0])


class _Block(nnx.Module):
    def __init__(self, config: VisionConfig, formats: Formats) -> None:
        name, hidden = config.name + "blocks.{layer}", config.hidden_size
        heads = _divided(Axis("attention heads", config.heads, config.head_dim), formats)
        self.rope, self.heads = config.rope, formats.layout.size(heads) // config.head_dim
        fused = (heads,) * 3 if isinstance(heads, Axis) else 3 * heads
        self.attention_norm = LayerNorm(f"{name}.norm1", hidden, _EPS)
        self.qkv = Linear(hidden, {f"{name}.attn.qkv": fused}, formats, bias=True)
        self.out = Linear(heads, {f"{name}.attn.proj": hidden}, formats, bias=True)
        self.mlp_norm = LayerNorm(f"{name}.norm2", hidden, _EPS)
        self.mlp = _Mlp(f"{name}.mlp", (hidden, config.mlp_size, hidden), formats, approximate=True)

    @jax.jit(static_argnums=4)  # so that it is traced once
    def __call__(
        self, x: Patches, positions: Int[Array, "N pairs"], live: Bool[Array, "N"], kernels: Kernels
    ) -> Patches:
        fused = self.qkv(self.attention_norm(x), kernels)
        q, k, v = jnp.unstack(fused.reshape(len(x), 3, self.heads, -1), axis=1)
        mixed = _attend(self.rope(q, positions), self.rope(k, positions), v, live)
        x += self.out(mixed.reshape(len(x), -1), kernels)
        return x + self.mlp(self.mlp_norm(x), kernels)


class _Mlp(nnx.Module):
    def __init__(
        self, name: str, sizes: tuple[int, int, int], formats: Formats, *, approximate: bool
    ) -> None:
        inputs, width, outputs = sizes
        channels = _divided(Axis("MLP channels", width), formats)
        self.width, self.approximate = formats.layout.size(channels), approximate
        self.up = Linear(inputs, {f"{name}.linear_fc1": channels}, formats, bias=True)
        self.down = Linear(channels, {f"{name}.linear_fc2": outputs}, formats, bias=True)

    def __call__(self, x: Patches, kernels: Kernels) -> Patches:
        return self.down(jax.nn.gelu(self.up.partial(x, kernels), self.approximate).astype(x.dtype), kernels)


def _divided(axis: Axis, formats: Formats) -> Axis | int:
    """What a rank's devices cannot share evenly, each holds whole, so the tower rules out no mesh."""
    return axis.count * axis.width if axis.count % formats.layout.tensor else axis


def _queries_at_once(heads: int, patches: int) -> int:
    fitting = max(_MOST_SCORES // (heads * patches), 1)
    return min(1 << fitting.bit_length() - 1, _MOST_QUERIES, patches)


def _attend(q: Array, k: Array, v: Array, live: Bool[Array, "N"]) -> Float[Array, "N heads dim"]:
    patches, heads, dim = q.shape
    k, v = k.swapaxes(0, 1), v.swapaxes(0, 1)

    def from_one(query: Float[Array, "heads dim"]) -> Float[Array, "heads dim"]:
        scores = product("hd,hnd->hn", query, k) * dim**-0.5
        weights = jax.nn.softmax(jnp.where(live, scores, jnp.finfo(scores.dtype).min))
        return product("hn,hnd->hd", weights.astype(v.dtype), v).astype(v.dtype)

    return jax.lax.map(from_one, q, batch_size=_queries_at_once(heads, patches))
