"""The sampling values that a request gets when it gives none, from the checkpoint and the options."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from hybridserve.options import EngineOptions
from hybridserve.sampling_params import FROM_CHECKPOINT, SamplingParams
from hybridserve.utils import checks
from hybridserve.utils.console import log

_NEUTRAL = {name: getattr(SamplingParams, name) for name in FROM_CHECKPOINT}
_LENGTH = "max_new_tokens"


@dataclasses.dataclass(frozen=True)
class ReplyLength:
    """What max_new_tokens does. As in vLLM, a checkpoint's is a default, and the user's a limit too."""

    default: int | None = None
    limit: int | None = None

    def allowed(self, max_tokens: int | None) -> int | None:
        wanted = self.default if max_tokens is None else max_tokens
        return wanted if wanted is None or self.limit is None else min(wanted, self.limit)


class GenerationConfig:
    """Reads and checks `generation_config` and `override_generation_config`, which needs no checkpoint."""

    def __init__(self, options: EngineOptions) -> None:
        source = options.generation_config
        self._uses_checkpoint = source == "auto"
        self._given: dict[str, Any] = {}
        if source not in ("auto", "vllm"):
            if not (folder := Path(source).expanduser()).is_dir():
                raise ValueError(f"generation_config must be auto, vllm or a folder, not {source!r}.")
            path = folder / "generation_config.json"
            self._given = _checked(checks.read_json(path), str(path))
        overrides = cast(Mapping[str, Any], options.override_generation_config or {})
        checks.known_names("override_generation_config key", overrides, [*_NEUTRAL, _LENGTH, "do_sample"])
        self._given |= _checked(overrides, "override_generation_config")
        self._removed = {name for name, value in overrides.items() if value is None}

    def defaults(self, checkpoints: Mapping[str, Any]) -> tuple[dict[str, Any], ReplyLength]:
        """Returns each sampling value, and the length of a reply. It takes the checkpoint's own config."""
        inherited = _checked(checkpoints, "generation_config.json") if self._uses_checkpoint else {}
        values = {
            name: value for name, value in (inherited | self._given).items() if name not in self._removed
        }
        if changed := [f"{name}={value}" for name, value in values.items() if value != _NEUTRAL.get(name)]:
            source = "The" if self._given else "The checkpoint's"
            log.info(
                f"{source} sampling defaults ({', '.join(changed)}) apply on the server, in commands, "
                "and to calls with no SamplingParams."
            )
        length = values.pop(_LENGTH, None)
        return _NEUTRAL | values, ReplyLength(length, length if _LENGTH in self._given else None)


def _checked(config: Mapping[str, Any], source: str) -> dict[str, Any]:
    values = {name: value for name in _NEUTRAL if (value := config.get(name)) is not None}
    if config.get("do_sample") is False:
        values["temperature"] = 0.0
    try:
        SamplingParams(**values)
        if config.get(_LENGTH) is not None:
            values[_LENGTH] = checks.integer(_LENGTH, config[_LENGTH], low=1)
    except ValueError as error:
        raise ValueError(f"In {source}, {error}") from error
    return values
