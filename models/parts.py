"""The parts that families are built from, as frozen values. `layers/` has a module for each.

A part's `name` is its place in a layer of the checkpoint. A gain multiplies a projection's output.
"""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Literal

from hybridserve.models.rope import Rope


@dataclasses.dataclass(frozen=True)
class IndexerConfig:
    """Chooses the blocks of earlier tokens that a query attends to."""

    heads: int
    head_dim: int
    block_size: int
    budget: int
    """In tokens."""

    def __post_init__(self) -> None:
        if self.budget % self.block_size or self.head_dim % self.block_size:
            raise ValueError(
                f"config.json gives the indexer blocks of {self.block_size} tokens, which must divide its "
                f"budget of {self.budget} and its {self.head_dim} channels."
            )


@dataclasses.dataclass(frozen=True)
class AttentionConfig:
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None
    bias: bool
    gated: bool = False
    qk_norm: bool = False
    indexer: IndexerConfig | None = None
    gains: tuple[float, float, float, float] = 1.0, 1.0, 1.0, 1.0
    """Of queries, keys, values and the output."""
    name: str = "self_attn"

    def __post_init__(self) -> None:
        _require_shared(self.heads, self.kv_heads, "KV heads")


@dataclasses.dataclass(frozen=True)
class LatentConfig:
    """Multi-head latent attention, with no positional encoding."""

    heads: int
    latent_dim: int
    key_dim: int
    extra_dim: int
    """Key channels that are cached as they are, and that all heads share."""
    value_dim: int
    query_rank: int | None
    norm_eps: float
    indexer: IndexerConfig | None = None
    reuses_blocks: bool = False
    """Whether it has no indexer's weights, and attends to what the last such layer chose."""
    name: str = "self_attn"


@dataclasses.dataclass(frozen=True)
class DeltaConfig:
    """Gated DeltaNet."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    gate: Literal["silu", "sigmoid"] = "silu"
    by_key_head: bool = False
    """Whether the projections are stored fused, with each key head's rows together."""
    name: str = "linear_attn"

    def __post_init__(self) -> None:
        _require_shared(self.value_heads, self.key_heads, "recurrent key heads")


@dataclasses.dataclass(frozen=True)
class KdaConfig:
    """Kimi Delta Attention."""

    heads: int
    head_dim: int
    conv_width: int
    least_log_decay: float | None = None
    """If given, the decay is a sigmoid with this bound."""
    padded_rates: bool = False
    """Whether `A_log` is stored as [1, 1, heads, 1]."""
    name: str = "self_attn"


@dataclasses.dataclass(frozen=True)
class MambaConfig:
    """Mamba-2."""

    heads: int
    head_dim: int
    groups: int
    state_dim: int
    conv_width: int
    conv_bias: bool
    bias: bool
    step_limits: tuple[float, float] = 0.0, math.inf
    norm: Literal["after gate", "before gate"] | None = "after gate"
    input_gains: tuple[float, ...] = (1.0,) * 5
    """Of z, x, B, C and dt."""
    output_gain: float = 1.0
    name: str = "mamba"

    def __post_init__(self) -> None:
        _require_shared(self.heads, self.groups, "Mamba groups")


type MixerConfig = AttentionConfig | LatentConfig | DeltaConfig | KdaConfig | MambaConfig


@dataclasses.dataclass(frozen=True)
class MlpForm:
    """What an MLP, or an expert, computes between its projections, and what those are called."""

    gated: bool = True
    """SwiGLU, or else a squared ReLU."""
    limit: float | None = None
    """Clamps a SwiGLU's inputs."""
    inputs: tuple[str, ...] = "gate_proj", "up_proj"
    """A SwiGLU with one has both in it, the gate's rows first."""
    output: str = "down_proj"


@dataclasses.dataclass(frozen=True)
class MlpConfig:
    size: int
    form: MlpForm = MlpForm()
    bias: bool = False
    gains: tuple[float, float] = 1.0, 1.0
    """Of the gate and the output."""
    name: str = "mlp"


@dataclasses.dataclass(frozen=True)
class RouterConfig:
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    """A sigmoid router has a bias, which counts only for choosing."""
    renormalise: bool = True
    gain: float = 1.0
    groups: int = 1
    chosen_groups: int = 1
    name: str = "gate"


@dataclasses.dataclass(frozen=True)
class ExpertsConfig:
    count: int
    chosen: int
    """For each token."""
    size: int
    shared: MlpConfig | None
    router: RouterConfig = RouterConfig()
    form: MlpForm = MlpForm()
    stacked: tuple[str, str] = "experts.gate_up_proj", "experts.down_proj"
    """The names of the input and output projections, where all experts are in one tensor."""
    shared_gate: bool = False
    latent_size: int | None = None
    """If given, the routed experts work on a projection of this width."""
    name: str = "mlp"

    def __post_init__(self) -> None:
        groups = self.router.groups
        if self.count % groups or self.router.chosen_groups > groups:
            raise ValueError(
                f"config.json cannot choose {self.router.chosen_groups} of {groups} equal groups "
                f"from {self.count} experts."
            )
        if self.chosen > (offered := self.count // groups * self.router.chosen_groups):
            raise ValueError(f"config.json chooses {self.chosen} experts for each token, of only {offered}.")


@dataclasses.dataclass(frozen=True)
class NgramConfig:
    """Embeddings of the last few tokens, hashed into one large table."""

    longest: int
    head_rows: tuple[int, ...]
    """A prime for each head. Each length of n-gram, from 2 up, has as many heads."""
    rows: int
    """With padding."""
    size: int
    """Of all heads together."""
    conv_width: int
    end_token: int
    name: str = "ple"


@dataclasses.dataclass(frozen=True)
class MixedStreams:
    """Residual streams that each sublayer mixes by a doubly stochastic matrix."""

    count: int
    iterations: int
    eps: float


@dataclasses.dataclass(frozen=True)
class GatedStreams:
    """Residual streams that each sublayer reads through a low-rank gate, in place of a norm."""

    count: int
    rank: int


@dataclasses.dataclass(frozen=True)
class LayerConfig:
    mixers: tuple[MixerConfig, ...]
    """They read one input, and their outputs are added."""
    mlp: MlpConfig | ExpertsConfig | None
    norms: tuple[str, str] = "input_layernorm", "post_attention_layernorm"
    """The names of what comes before the mixers, and before the MLP."""
    ngrams: NgramConfig | None = None


@dataclasses.dataclass(frozen=True)
class MtpNames:
    """Where a checkpoint keeps its MTP head. A name may start with `{body}`."""

    modules: tuple[str, ...] = ("mtp",)
    """They hold all of its tensors, and no others."""
    unused: tuple[str, ...] = ()
    """Within those: its later layers, and copies of what it shares with the model."""
    input_norms: tuple[str, str] = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden"
    mix: tuple[str, ...] = ("mtp.fc",)
    """One projection of the embedding and the hidden vector end to end. With streams, one of each."""
    layer: str = "mtp.layers.0"
    norms: tuple[str, str] = LayerConfig.norms
    """In `layer`, as the attention's and the MLP's names are."""
    final_norm: str = "mtp.norm"


@dataclasses.dataclass(frozen=True)
class MtpConfig:
    depth: int
    attention: AttentionConfig | LatentConfig
    mlp: MlpConfig | ExpertsConfig
    names: MtpNames = MtpNames()
    streams: GatedStreams | None = None
    """If given, the head reads the model's streams in place of its final vector, and carries them on."""
    declared: bool = True
    """Whether config.json says that the head exists. If not, only the tensors can tell."""
    refusal: str | None = None
    """Why this head cannot run, though the model can."""

    @property
    def indexer_name(self) -> str:
        return f"{self.names.layer}.{self.attention.name}.indexer"


def tensors_in(modules: Sequence[str], bodies: Sequence[str]) -> str:
    """A pattern for the names of the modules' tensors, whichever of `bodies` the checkpoint uses."""
    names = dict.fromkeys(re.escape(module.format(body=body)) for module in modules for body in bodies)
    return rf"(?:{'|'.join(names)})\..*"


def _require_shared(heads: int, groups: int, what: str) -> None:
    if heads % groups:
        raise ValueError(f"config.json has {heads} heads, which {groups} {what} cannot share.")
