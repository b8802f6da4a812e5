"""An EAGLE-3 head's config, as the method's authors, SpecForge or the speculators library write it."""

import dataclasses
from collections.abc import Collection
from typing import Any, Self

from hybridserve.models.config import ModelConfig
from hybridserve.models.families import llama
from hybridserve.models.parts import AttentionConfig, MlpConfig
from hybridserve.models.settings import Settings

_TAPS = "eagle_aux_hidden_state_layer_ids"
_PLAIN = {
    "use_aux_hidden_state": True,
    "norm_before_fc": False,
    "fc_norm": False,
    "norm_output": False,
    "use_sliding_window": False,
    "logit_scale": 1,
    "spec_config": None,
}
"""Settings of later variants, some of which no tensor gives away, with the values of the original."""


@dataclasses.dataclass(frozen=True)
class Eagle3Config:
    layer: ModelConfig
    attention: AttentionConfig
    mlp: MlpConfig
    taps: tuple[int, ...]
    """The target's layers whose inputs it reads. One past the last stands for the last one's output."""
    draft_vocab_size: int
    norm_before_residual: bool
    layer_name: str
    own_embedding: bool
    maps_tokens: bool

    @classmethod
    def read(cls, raw: dict[str, Any], tensors: Collection[str], target: ModelConfig) -> Self:
        """With random weights there are no `tensors`, and the head has only what it must."""
        nested, of_layer = (_section(raw, key) for key in ("eagle_config", "transformer_layer_config"))
        settings = Settings(raw | nested | of_layer)
        if settings.size("num_hidden_layers", 1) > 1:
            raise ValueError("An EAGLE-3 head has one layer. For a whole model, use the method draft_model.")
        for key, supported in _PLAIN.items():
            settings.require(key, supported)
        layer = llama.with_any_rope(settings)
        (attention,), mlp = layer.layers[0].mixers, layer.layers[0].mlp
        assert isinstance(attention, AttentionConfig) and isinstance(mlp, MlpConfig)
        if target.streams:
            raise ValueError(f"EAGLE-3 reads one residual stream, and a {target.family} model has several.")
        made_for = settings.size("target_hidden_size", layer.hidden_size)
        if made_for != target.hidden_size:
            raise ValueError(
                f"It is made for a hidden size of {made_for}, and the model's is {target.hidden_size}."
            )
        draft_vocab_size = settings.size("draft_vocab_size", layer.vocab_size)
        return cls(
            layer=layer,
            attention=attention,
            mlp=mlp,
            taps=_taps(raw.get(_TAPS), nested.get(_TAPS), len(target.layers)),
            draft_vocab_size=draft_vocab_size,
            norm_before_residual=settings.get("norm_before_residual", False),
            layer_name="layers.0" if "layers.0.hidden_norm.weight" in tensors else "midlayer",
            own_embedding=layer.hidden_size != made_for or "embed_tokens.weight" in tensors,
            maps_tokens=draft_vocab_size != layer.vocab_size or "d2t" in tensors,
        )


def _section(raw: dict[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(section := raw.get(key) or {}, dict):
        raise ValueError(f"{key} in config.json must be a JSON object.")
    return section


def _taps(inputs: Any, outputs: Any, layers: int) -> tuple[int, ...]:
    """Top-level ids name layers' inputs. SpecForge's, under `eagle_config`, name their outputs."""
    given, shift = (inputs, 0) if inputs or not outputs else (outputs, 1)
    ids = given or sorted({2, layers // 2, layers - 3})
    if not given and (len(ids) < 3 or ids[0] < 0):
        raise ValueError(f"A model of {layers} layers has no default {_TAPS}, so config.json must give them.")
    if (
        not isinstance(ids, list)
        or len(ids) != 3
        or not all(type(n) is int and 0 <= n + shift <= layers for n in ids)
    ):
        raise ValueError(f"{_TAPS} must name three of the model's {layers} layers, not {ids!r}.")
    return tuple(n + shift for n in ids)
