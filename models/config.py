"""A checkpoint's config, read once into one frozen value."""

import dataclasses
from typing import Any

from hybridserve.models.quantisation import Quantisation
from hybridserve.models.rope import Rope
from hybridserve.models.sharding import Layout

_REQUIRED: Any = object()


class Settings:
    """The keys of a `config.json`, wherever they are nested. Those in `text_config` win."""

    def __init__(self, raw: dict[str, Any]) -> None:
        nested = raw.get("text_config") or {}
        if not isinstance(nested, dict):
            raise ValueError("text_config in config.json must be a JSON object.")
        self._values = {key: value for key, value in (*raw.items(), *nested.items()) if value is not None}
        self.model_type = raw.get("model_type")

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        if key not in self._values and default is _REQUIRED:
            raise ValueError(f"config.json has no {key}, which a {self.model_type} model needs.")
        return self._values.get(key, default)

    def size(self, key: str, default: Any = _REQUIRED) -> int:
        value = self.get(key, default)
        if type(value) is not int or value < 1:
            raise ValueError(f"{key} in config.json must be a positive integer, not {value!r}.")
        return value

    def require(self, key: str, supported: Any) -> None:
        """Refuses a setting that would change the mathematics in a way that is not implemented."""
        if (value := self.get(key, supported)) != supported:
            raise ValueError(f"config.json sets {key} to {value!r}, and only {supported!r} is supported.")

    def rope(self, head_dim: int, *, default_fraction: float = 1.0) -> Rope:
        flat = {
            key: self._values[key] for key in ("rope_theta", "partial_rotary_factor") if key in self._values
        }
        nested = self.get("rope_scaling", None) or self.get("rope_parameters", {})
        return Rope.from_parameters({"partial_rotary_factor": default_fraction, **flat, **nested}, head_dim)


@dataclasses.dataclass(frozen=True)
class AttentionConfig:
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    bias: bool
    gated: bool = False
    qk_norm: bool = False

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(
                f"config.json has {self.heads} heads, which {self.kv_heads} KV heads cannot share."
            )


@dataclasses.dataclass(frozen=True)
class DeltaConfig:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int


@dataclasses.dataclass(frozen=True)
class ExpertsConfig:
    count: int
    chosen: int
    """For each token."""
    size: int

    def __post_init__(self) -> None:
        if self.chosen > self.count:
            raise ValueError(
                f"config.json chooses {self.chosen} experts for each token, of only {self.count}."
            )


@dataclasses.dataclass(frozen=True)
class MtpConfig:
    depth: int
    attention: AttentionConfig
    own_embedding: bool


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    family: str
    vocab_size: int
    hidden_size: int
    mlp_size: int
    """With experts, the shared one's."""
    mixers: tuple[AttentionConfig | DeltaConfig, ...]
    """One for each layer."""
    norm_eps: float
    norm_offset: float
    """Added to each stored norm weight."""
    tied_embeddings: bool
    context_length: int
    dtype: str
    end_tokens: tuple[int, ...]
    mlp_bias: bool = False
    mtp: MtpConfig | None = None
    """The checkpoint's own draft head, if it has one."""
    experts: ExpertsConfig | None = None
    quantisation: Quantisation | None = None
    """How its weights are stored."""


def mtp_config(settings: Settings, attention: AttentionConfig) -> MtpConfig | None:
    for key in "mtp_num_hidden_layers", "num_nextn_predict_layers":
        if settings.get(key, 0):
            return MtpConfig(
                settings.size(key), attention, settings.get("mtp_use_dedicated_embeddings", False)
            )
    return None


def common_fields(settings: Settings, mlp_key: str = "intermediate_size") -> dict[str, Any]:
    """The fields of `ModelConfig` that families spell alike."""
    settings.require("hidden_act", "silu")
    end = settings.get("eos_token_id", [])
    return {
        "vocab_size": settings.size("vocab_size"),
        "hidden_size": settings.size("hidden_size"),
        "mlp_size": settings.size(mlp_key),
        "norm_eps": settings.get("rms_norm_eps", 1e-6),
        "tied_embeddings": settings.get("tie_word_embeddings", False),
        "context_length": settings.size("max_position_embeddings"),
        "dtype": settings.get("dtype", settings.get("torch_dtype", "float32")),
        "end_tokens": tuple(end) if isinstance(end, list) else (end,),
    }


@dataclasses.dataclass(frozen=True)
class Formats:
    """How the engine wants a model's numbers and pages held and divided."""

    dtype: str
    kv_dtype: str
    page_size: int
    window: int = 1
    """The tokens of a decode row: a request's last, and its drafts."""
    state_dtype: str = "float32"
    layout: Layout = dataclasses.field(default_factory=Layout)
    quantisation: Quantisation | None = None
    bodies: tuple[str, ...] = ("",)
    layer: int | None = None
    """With `bodies`, what the blanks in a module's name may stand for."""

    def quantises(self, module: str) -> bool:
        names = (module.format(body=body, layer=self.layer) for body in self.bodies)
        return self.quantisation is not None and not any(map(self.quantisation.skips, names))
