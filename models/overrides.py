"""Applies `hf_overrides` to the keys of a `config.json`, and refuses those that would have no effect."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from hybridserve.models.config import ModelConfig
from hybridserve.models.families import read_config
from hybridserve.models.settings import FLAT_ROPE_KEYS

type Keys = dict[str, Any]

_ROPE, _TEXT, _FORMAT = "rope_parameters", "text_config", "quantization_config"
_ROPE_SECTIONS = _ROPE, "rope_scaling"
_UNSCALED_ROPE_KEYS = *FLAT_ROPE_KEYS, "mrope_section", "mrope_interleaved"
"""These belong to the model, whatever the scaling."""
_SCALING_KEYS = (
    *("factor", "original_max_position_embeddings", "attention_factor", "beta_fast", "beta_slow"),
    *("mscale", "mscale_all_dim", "truncate", "low_freq_factor", "high_freq_factor"),
)
_KINDS = {bool: "true or false", int: "a number", float: "a number", str: "a string", list: "a list"}
_MALFORMED = ValueError, TypeError, KeyError, AttributeError, ArithmeticError
"""A family's reader can raise any of these for a value that no checkpoint has."""


def apply_overrides(config: Keys, overrides: Mapping[str, Any] | None) -> Keys:
    """Returns a checked copy of `config` with the overrides.

    As in vLLM, `text_config` and `vision_config` are merged at every depth, and any other key is replaced.
    But a key reaches the text model at whichever level it is given, and new RoPE scaling keeps the base.
    A `quantization_config` that names no method is merged too.
    """
    if not overrides:
        return config
    try:
        before = _with_one_rope_section(config)
        after = copy.deepcopy(before)
        for key, value in overrides.items():
            if key != _TEXT:
                _set(after, key, value, merges=key == "vision_config" or _amends_format(key, value))
        for key, value in _section(_TEXT, overrides.get(_TEXT)).items():
            _set(after, key, value, merges=True)
        changes = list(_changes(_flat(before), _flat(after)))
        read_config(after)
    except _MALFORMED as error:
        raise ValueError(f"With hf_overrides applied: {str(error).rstrip('.')}.") from error
    for path, old, new in changes:
        if not (_only_for_images(path, new) or _is_read(_flat(after), path, old)):
            raise ValueError(
                f"hf_overrides sets {'.'.join(path)}, which has no effect on this {after['model_type']} "
                f"model here{_why_unread(_flat(after), path)}."
            )
    return after


def format_amendment(overrides: Mapping[str, Any] | None) -> Keys | None:
    """The keys that overrides set in the checkpoint's `quantization_config`. None if they replace it."""
    top = overrides or {}
    if _FORMAT in top and not _amends_format(_FORMAT, top[_FORMAT]):
        return None
    inner = _section(_TEXT, top.get(_TEXT)).get(_FORMAT, {})
    return top.get(_FORMAT, {}) | inner if isinstance(inner, dict) else None


def _amends_format(key: str, value: Any) -> bool:
    return key == _FORMAT and isinstance(value, dict) and bool(value) and "quant_method" not in value


def _why_unread(config: Keys, path: tuple[str, ...]) -> str:
    if path[0] == _ROPE and not _is_read(config, (_ROPE, "rope_type"), "nonsense"):
        return ", since it has no RoPE; leave it out"
    if path[0] == _ROPE and path[-1] in _SCALING_KEYS and config[_ROPE].get("rope_type") in (None, "default"):
        return ', since no scaling is chosen; also give a rope_type, such as "yarn"'
    return "; check its name, or leave it out"


def _levels(config: Keys) -> list[Keys]:
    """The top of a config, and then its `text_config` if it has one."""
    return [config, *filter(None, [_section(_TEXT, config.get(_TEXT))])]


def _flat(config: Keys) -> Keys:
    keys = {key: value for level in _levels(config) for key, value in level.items() if value is not None}
    keys.pop(_TEXT, None)
    return keys | {"model_type": config.get("model_type")}


def _section(key: str, value: Any) -> Keys:
    if not isinstance(value, dict | None):
        raise ValueError(f"{key} must be a JSON object, not {value!r}.")
    return value or {}


def _rope_section(key: str, value: Any) -> Keys:
    """Older configs say `type` for `rope_type`."""
    section = dict(_section(key, value))
    if "type" in section:
        section.setdefault("rope_type", section.pop("type"))
    return section


def _unscaled(rope: Keys) -> Keys:
    return {key: rope[key] for key in _UNSCALED_ROPE_KEYS if key in rope}


def _with_one_rope_section(config: Keys) -> Keys:
    """Gathers RoPE's keys in `rope_parameters`, so that no other spelling of one can hide an override."""
    flat, config = _flat(config), copy.deepcopy(config)
    newer, older = (_rope_section(key, flat.get(key)) for key in _ROPE_SECTIONS)
    for level in _levels(config):
        for key in *_ROPE_SECTIONS, *FLAT_ROPE_KEYS:
            level.pop(key, None)
    _levels(config)[-1][_ROPE] = _unscaled(flat) | _unscaled(newer) | (older or newer)
    return config


def _set(config: Keys, key: str, value: Any, *, merges: bool) -> None:
    text = _levels(config)[-1]
    if key in FLAT_ROPE_KEYS:
        text[_ROPE][key] = value
    elif key in _ROPE_SECTIONS:
        kept = text[_ROPE] if merges and value is not None else _unscaled(text[_ROPE])
        text[_ROPE] = kept | _rope_section(key, value)
    else:
        for level in [level for level in _levels(config) if key in level] or [config]:
            level[key] = _merged(level.get(key), value) if merges else value


def _merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: _merged(old.get(key), value) for key, value in new.items()}


def _changes(
    before: Keys, after: Keys, within: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], Any, Any]]:
    """Yields the path and both values of each key that is new or changed. It refuses a change of type."""
    for key, new in after.items():
        old, path = before.get(key), (*within, key)
        if new is None or new == old:
            continue
        kind = _KINDS.get(type(old), "a JSON object")
        if key == "eos_token_id":
            if not all(type(token) is int for token in (new if isinstance(new, list) else [new])):
                raise ValueError(f"{key} must be a token id or a list of them, not {new!r}.")
        elif old not in (None, "auto") and _KINDS.get(type(new), "a JSON object") != kind:
            raise ValueError(f"{'.'.join(path)} must be {kind}, not {new!r}.")
        # A format's section also has notes, such as who produced it.
        if isinstance(new, dict) and key != _FORMAT:
            yield from _changes(old if isinstance(old, dict) else {}, new, path)
        else:
            yield path, old, new


def _only_for_images(path: tuple[str, ...], value: Any) -> bool:
    """Published overrides repeat M-RoPE's keys. Text does not use them, and images always interleave."""
    return path == (_ROPE, "mrope_section") or (path == (_ROPE, "mrope_interleaved") and value is True)


def _is_read(config: Keys, path: tuple[str, ...], old: Any) -> bool:
    """Whether the family reads a key: whether another value is refused, or gives another model."""

    def read_with(value: Any) -> ModelConfig:
        for key in reversed(path):
            value = {key: value}
        return read_config(_merged(config, value))

    try:
        return any(read_with(other) != read_config(config) for other in (old, "nonsense", False))
    except _MALFORMED:
        return True
