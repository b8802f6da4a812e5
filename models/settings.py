"""The keys of a `config.json`, read with clear errors."""

from collections.abc import Mapping
from typing import Any

from hybridserve.models.rope import Rope

FLAT_ROPE_KEYS = "rope_theta", "partial_rotary_factor"
"""Older configs have these beside `rope_scaling`, and newer ones inside `rope_parameters`."""

_REQUIRED: Any = object()


class Settings:
    """The keys of a `config.json`, wherever they are nested. Those in `text_config` win."""

    def __init__(self, raw: dict[str, Any]) -> None:
        nested = raw.get("text_config") or {}
        if not isinstance(nested, dict):
            raise ValueError("text_config in config.json must be a JSON object.")
        self._values = {key: value for key, value in (*raw.items(), *nested.items()) if value is not None}
        self._levels = nested, raw
        self.model_type = raw.get("model_type")

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        if key not in self._values and default is _REQUIRED:
            raise ValueError(f"config.json has no {key}, which a {self.model_type} model needs.")
        value = self._values.get(key, default)
        if isinstance(default, bool) and value not in (True, False):
            raise ValueError(f"{key} in config.json must be true or false, not {value!r}.")
        return value

    def at_every_level(self, key: str) -> list[Any]:
        """Its values in `text_config` and at the top, in that order."""
        return [level[key] for level in self._levels if level.get(key) is not None]

    def size(self, key: str, default: Any = _REQUIRED) -> int:
        value = self.get(key, default)
        if type(value) is not int or value < 1:
            raise ValueError(f"{key} in config.json must be a positive integer, not {value!r}.")
        return value

    def optional_size(self, key: str) -> int | None:
        return self.size(key) if self.get(key, 0) else None

    def number(self, key: str, default: Any = _REQUIRED) -> float:
        if type(value := self.get(key, default)) not in (int, float):
            raise ValueError(f"{key} in config.json must be a number, not {value!r}.")
        return float(value)

    def numbers(self, key: str, default: tuple[float, ...]) -> tuple[float, ...]:
        """As many as `default` has. Transformers writes an infinity as {"__float__": "Infinity"}."""
        given = self.get(key, default)
        try:
            values = tuple(float(x["__float__"] if isinstance(x, dict) else x) for x in given)
        except (KeyError, TypeError, ValueError):
            values = ()
        if len(values) != len(default):
            raise ValueError(f"{key} in config.json must list {len(default)} numbers, not {given!r}.")
        return values

    def spelling(self, *keys: str) -> str:
        """Whichever of a setting's names is used."""
        return next((key for key in keys if key in self._values), keys[0])

    def section(self, key: str) -> "Settings":
        if not isinstance(values := self.get(key, {}), dict):
            raise ValueError(f"{key} in config.json must be a JSON object.")
        return Settings(values | {"model_type": self.model_type})

    def by_layer[Part](self, key: str, parts: Mapping[str, Part], default: Any = _REQUIRED) -> list[Part]:
        """Looks up a list, or a string of letters, that names the kind of each layer."""
        kinds = self.get(key, default)
        is_list = isinstance(kinds, list | str) and all(isinstance(k, str) and k in parts for k in kinds)
        layers = self.size("num_hidden_layers", (is_list and len(kinds)) or 1)
        if not is_list or len(kinds) != layers:
            raise ValueError(f"{key} in config.json must list {layers} of {' and '.join(parts)}.")
        return [parts[kind] for kind in kinds]

    def require(self, key: str, supported: Any) -> None:
        """Refuses a setting that would change the mathematics in a way that is not implemented."""
        if (value := self.get(key, supported)) != supported:
            raise ValueError(f"config.json sets {key} to {value!r}, and only {supported!r} is supported.")

    def rope(self, head_dim: int, *, default_fraction: float = 1.0) -> Rope:
        flat = {key: self._values[key] for key in FLAT_ROPE_KEYS if key in self._values}
        nested = self.get("rope_scaling", None) or self.get("rope_parameters", {})
        if not isinstance(nested, dict) or any(isinstance(value, dict) for value in nested.values()):
            raise ValueError(
                "config.json must give one set of RoPE parameters, not one for each kind of layer."
            )
        length = self.get("max_position_embeddings", None)
        defaults = {"partial_rotary_factor": default_fraction, "original_max_position_embeddings": length}
        given = flat | {key: value for key, value in nested.items() if value is not None}
        rope, replaced = Rope.from_parameters(defaults | given, head_dim), self.section("rope_parameters")
        for key in FLAT_ROPE_KEYS:
            lost = {key: value} if (value := replaced.get(key, None)) else {}
            if Rope.from_parameters(defaults | lost | given, head_dim) != rope:
                raise ValueError(
                    f"config.json has rope_scaling, which replaces its rope_parameters, but lacks their "
                    f"{key}; move its keys into rope_parameters."
                )
        return rope
