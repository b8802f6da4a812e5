"""The static sizes of each family of ops, which decide their pools' layouts and their kernels."""

import dataclasses
import math
from typing import Literal

import jax
import numpy as np

from hybridserve.pallas_kernels.common.columns import Columns
from hybridserve.pallas_kernels.common.conv_inputs import ConvInputs
from hybridserve.pallas_kernels.common.states import Page

type Rule = Literal["delta", "kda", "mamba2"]
"""See `linear_recurrence`."""

_SUBLANES, _LANES = 8, 128
_MATRIX_ROWS = 64


@dataclasses.dataclass(frozen=True)
class AttentionShape:
    heads: int
    kv_heads: int
    head_dim: int
    page_size: int
    """A power of two, from 8 to 256."""
    dtype: str
    kv_dtype: str
    window: int = 1
    first: int = 0
    """The first position that is attended to."""
    gated: bool = False
    """Whether each head's output is multiplied by the sigmoid of a gate."""
    normed: bool = False
    """Whether query and key heads have an RMS norm."""
    rotated: int = 0
    """How many of a head's channels RoPE rotates."""
    scaled: bool = False
    """Whether the pool's keys and values each have a scale."""

    @property
    def page(self) -> tuple[int, int, int]:
        """Each entry is a key followed by its value, so one copy fetches both and fills a TPU's lanes."""
        return self.kv_heads, self.page_size, 2 * self.head_dim


@dataclasses.dataclass(frozen=True)
class LatentShape:
    heads: int
    latent_dim: int
    """The channels that serve every head as both key and value."""
    extra_dim: int
    """Further channels of the key alone."""
    page_size: int
    dtype: str
    kv_dtype: str
    window: int = 1
    first: int = 0

    @property
    def page(self) -> tuple[int, int, int]:
        """Each entry is a latent, its extra channels, and zeros up to whole lanes."""
        used = self.latent_dim + self.extra_dim
        return 1, self.page_size, used + -used % _LANES

    @property
    def as_written(self) -> AttentionShape:
        """`page_write` takes an entry's two halves for a key and a value, with no queries."""
        return AttentionShape(
            0, 1, self.page[2] // 2, self.page_size, self.dtype, self.kv_dtype, self.window, self.first
        )


@dataclasses.dataclass(frozen=True)
class RecurrentShape:
    key_heads: int
    value_heads: int
    """Consecutive value heads share a key head."""
    key_dim: int
    value_dim: int
    dtype: str
    window: int = 1
    state_dtype: str = "float32"
    """The pool's type. Arithmetic is in float32, and a state is rounded only when it is stored."""
    rule: Rule = "delta"
    page: Page | None = None
    """The pages that hold the states. None if these have a pool to themselves."""

    @property
    def state(self) -> tuple[int, int, int]:
        return self.value_heads, self.value_dim, self.key_dim

    @property
    def piece_bytes(self) -> int:
        """The most of a state that a kernel needs in one page: a matrix unit's rows of one head."""
        return min(self.value_dim, _MATRIX_ROWS) * self.key_dim * np.dtype(self.state_dtype).itemsize


@dataclasses.dataclass(frozen=True)
class ConvShape:
    inputs: ConvInputs
    width: int
    dtype: str
    window: int = 1
    bias: bool = False
    page: Page | None = None
    """As in `RecurrentShape`."""

    @property
    def channels(self) -> int:
        return self.inputs.channels

    @property
    def state(self) -> tuple[int, int, int]:
        """The last `width - 1` inputs, oldest first. Channels are folded so that a TPU pads nothing."""
        lanes = math.gcd(self.channels, _LANES)
        if lanes == _LANES and self.channels % (_SUBLANES * _LANES):  # one row of tiles, 1, 2 or 4 high
            lanes = self.channels // math.gcd(self.channels // _LANES, _SUBLANES)
        return self.width - 1, self.channels // lanes, lanes

    @property
    def window_inputs(self) -> tuple[int, int]:
        """A verify window's channels, token by token, and then its gates. They are padded to whole tiles."""
        numbers = self.window * (self.channels + self.inputs.gates.count)
        return -(-numbers // (_SUBLANES * _LANES)) * _SUBLANES, _LANES


@dataclasses.dataclass(frozen=True)
class ProjectionShape:
    outputs: int
    inputs: int
    dtype: str
    gated: bool = False
    """Whether the first half of the outputs gates the second."""

    @property
    def width(self) -> int:
        return self.outputs // (1 + self.gated)

    @property
    def window(self) -> int:
        return 1

    def __str__(self) -> str:
        return f"{self.outputs} x {self.inputs} {self.dtype}"


@dataclasses.dataclass(frozen=True)
class GatedNormShape:
    gate: Columns
    inputs: int
    """The width of the projection that holds the gate."""
    before_gate: bool
    dtype: str

    @property
    def window(self) -> int:
        return 1


@dataclasses.dataclass(frozen=True)
class MatmulShape:
    groups: int
    outputs: int
    inputs: int
    dtype: str
    weight_dtype: str
    """The model's type, "float8_e4m3fn" or "int8"; or "uint4" or "float4_e2m1fn", two to a byte."""
    block: tuple[int, int] | None
    """The outputs and inputs that share a scale, each a divisor of 128. None if there are no such scales.

    For four-bit weights it is (1, the group size).
    """
    fp8_activations: bool = False
    """Whether a back end that can multiply in FP8 quantises the rows, in the weights' blocks of inputs."""
    leading: int = 0
    """The given columns that come before the product's."""
    scale_dtype: str = "float32"
    zeros: bool = False
    """Whether each block of "uint4" weights has a zero point of its own, rather than 8."""
    row_scales: bool = False
    """Whether each output has a scale, which multiplies its sum."""
    float32_results: bool = False
    """Whether the sums are returned unrounded, as a head's logits are."""

    @property
    def is_four_bit(self) -> bool:
        return self.weight_dtype in ("uint4", "float4_e2m1fn")

    @property
    def matrix_bytes(self) -> int:
        """What one of the `groups` matrices takes in memory, with its scales and zero points."""
        count = self.outputs * self.inputs
        weights = count // 2 if self.is_four_bit else count * np.dtype(self.weight_dtype).itemsize
        blocks = count // math.prod(self.block) if self.block else 0
        scales = blocks * (np.dtype(self.scale_dtype).itemsize + self.zeros)
        return weights + scales + 4 * self.outputs * self.row_scales

    @property
    def window(self) -> int:
        """A matmul treats all tokens alike, so speculation asks nothing new of it."""
        return 1

    def __str__(self) -> str:
        return f"{self.groups} x {self.outputs} x {self.inputs} {self.weight_dtype}"


@dataclasses.dataclass(frozen=True)
class MlpShape:
    gate_up: MatmulShape
    down: MatmulShape
    limit: float | None = None
    """Clamps a SwiGLU's inputs."""
    chosen: int = 0
    """The groups that each token is routed to. It is 0 for a dense MLP."""
    shared: bool = False
    """Whether every token also goes through one more MLP of this shape."""

    @property
    def gated(self) -> bool:
        return self.gate_up.outputs == 2 * self.down.inputs

    @property
    def dtype(self) -> str:
        return self.down.dtype

    @property
    def window(self) -> int:
        return 1

    def __str__(self) -> str:
        return str(self.gate_up)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class RouterShape:
    experts: int
    chosen: int
    hidden: int
    weight_dtype: str
    sigmoid: bool = False
    """Whether scores are sigmoids, which have a bias that counts only for choosing. Otherwise, a softmax."""
    renormalise: bool = True
    gain: float = 1.0
    groups: int = 1
    chosen_groups: int = 1
    """A sigmoid router chooses only from its best groups. A group is as good as its best two experts."""
    shared_gate: bool = False

    @property
    def dtype(self) -> str:
        """Of the logits."""
        return "float32"

    @property
    def window(self) -> int:
        return 1
