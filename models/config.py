"""A checkpoint's config, read once into one frozen value."""

import dataclasses

from hybridserve.models.parts import (
    AttentionConfig,
    ExpertsConfig,
    GatedStreams,
    LatentConfig,
    LayerConfig,
    MixedStreams,
    MtpConfig,
)
from hybridserve.models.quantisation import Quantisation, Scheme
from hybridserve.models.rope import Rope
from hybridserve.models.sharding import Layout
from hybridserve.pallas_kernels.common.states import Page


@dataclasses.dataclass(frozen=True)
class VisionConfig:
    name: str
    """How its tensors' names begin."""
    depth: int
    hidden_size: int
    mlp_size: int
    heads: int
    rope: Rope
    """The first half of its pairs turn with a patch's row, and the rest with its column."""
    patch_size: int
    frames: int
    merge_size: int
    """A token is a square of patches, with this many to a side."""
    table_side: int
    """Of the square table of learned positions."""
    output_size: int
    placeholder: int
    """The id of an image's tokens."""
    text_axes: tuple[int, ...]
    """What each pair of the text model's RoPE turns with: time (0), rows (1) or columns (2)."""

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.heads

    @property
    def patch_width(self) -> int:
        return 3 * self.frames * self.patch_size**2


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    family: str
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerConfig, ...]
    norm_eps: float
    tied_embeddings: bool
    context_length: int
    dtype: str
    end_tokens: tuple[int, ...]
    norm_offset: float = 0.0
    """Added to each stored norm weight."""
    streams: MixedStreams | GatedStreams | None = None
    embedding_name: str = "embed_tokens"
    final_norm_name: str = "norm"
    embedding_gain: float = 1.0
    logit_gain: float = 1.0
    mtp: MtpConfig | None = None
    """The checkpoint's own draft head, if it has one."""
    vision: VisionConfig | None = None
    quantisation: Quantisation | None = None
    """How its weights are stored."""
    kv_scales: str | None = None
    """The type of cache that it has scales for, such as FP8."""
    fp8_tables: bool = False
    """Whether its n-gram tables are in FP8, each with one scale."""

    @property
    def experts(self) -> ExpertsConfig | None:
        return next((layer.mlp for layer in self.layers if isinstance(layer.mlp, ExpertsConfig)), None)

    @property
    def is_recurrent(self) -> bool:
        mixers = (mixer for layer in self.layers for mixer in layer.mixers)
        return not all(isinstance(mixer, AttentionConfig | LatentConfig) for mixer in mixers)


@dataclasses.dataclass(frozen=True)
class Formats:
    """The dtypes, page size, quantisation and sharding with which a model is built."""

    dtype: str
    kv_dtype: str
    page_size: int
    window: int = 1
    """The tokens of a decode row: a request's last, and its drafts."""
    state_dtype: str = "float32"
    state_page: Page | None = None
    """The pages that hold the recurrent states. With none, states have pools to themselves."""
    layout: Layout = dataclasses.field(default_factory=Layout)
    quantisation: Quantisation | None = None
    bodies: tuple[str, ...] = ("",)
    layer: int | None = None
    """With `bodies`, what the blanks in a module's name may stand for."""
    lora: bool = False
    """Whether adapters may add to its projections, which then cannot be fused with what follows them."""

    def scheme(self, *names: str) -> Scheme | None:
        """How the module that has one of these names is quantised on the device. None if it is plain."""
        filled = [name.format(body=body, layer=self.layer) for name in names for body in self.bodies]
        scheme = self.quantisation.scheme(filled) if self.quantisation else None
        return scheme if scheme and scheme.has_matmul else None
