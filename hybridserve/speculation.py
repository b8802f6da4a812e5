"""`speculative_config`, checked."""

import dataclasses
import json
import os
import re
from collections.abc import Mapping
from typing import Any, Self

from hybridserve.utils import checks

MAX_DRAFTS = 8

_MTP_SPELLINGS = re.compile(r"\A(nextn|\w+_mtp)\Z")
"""SGLang's name, and vLLM's for each family."""
_COMMON_KEYS = "method", "num_speculative_tokens", "draft_cache"
_OWN_KEYS = {
    "mtp": (),
    "draft_model": ("model",),
    "eagle3": ("model",),
    "ngram": ("prompt_lookup_min", "prompt_lookup_max"),
}
_LONGEST_LOOKUP = 16


@dataclasses.dataclass(frozen=True)
class Speculation:
    method: str
    drafts: int
    """How many tokens are drafted for each step."""
    sidecar: bool
    """Whether the drafter's pages are a cache group of their own."""
    model: str | None
    lookup: tuple[int, int]
    """The shortest and longest match that `ngram` looks for."""

    @classmethod
    def from_config(cls, config: Any) -> Self:
        """From a dict, or from its JSON."""
        values = {key: value for key, value in _as_mapping(config).items() if value is not None}
        every_key = {*_COMMON_KEYS, *(key for keys in _OWN_KEYS.values() for key in keys)}
        checks.known_names("speculative_config key", values, every_key)
        if not values.keys() & {"method", "model"}:
            raise ValueError(f'speculative_config needs a "method": one of {", ".join(_OWN_KEYS)}.')
        method: Any = values.get("method", "draft_model")
        method = _MTP_SPELLINGS.sub("mtp", method.lower()) if isinstance(method, str) else method
        checks.one_of("speculative_config's method", method, list(_OWN_KEYS))
        if stray := values.keys() - {*_COMMON_KEYS, *_OWN_KEYS[method]}:
            raise ValueError(f"The speculative method {method} takes no {min(stray)}.")

        model = values.get("model")
        if "model" in _OWN_KEYS[method] and not isinstance(model, str | os.PathLike):
            raise ValueError(f'The speculative method {method} needs a "model": a hub name or a folder.')
        caches = ["sidecar"] if method == "draft_model" else ["packed", "sidecar"]
        cache = values.get("draft_cache", caches[0])
        checks.one_of(f"With {method}, draft_cache", cache, caches)
        drafts = checks.integer(
            "num_speculative_tokens", values.get("num_speculative_tokens", 1), 1, MAX_DRAFTS
        )
        shortest = checks.integer("prompt_lookup_min", values.get("prompt_lookup_min", 1), 1, _LONGEST_LOOKUP)
        longest = values.get("prompt_lookup_max", max(shortest, 5))
        longest = checks.integer("prompt_lookup_max", longest, shortest, _LONGEST_LOOKUP)
        return cls(method, drafts, cache == "sidecar", model and os.fspath(model), (shortest, longest))


def _as_mapping(config: Any) -> Mapping[str, Any]:
    try:
        values = json.loads(config) if isinstance(config, str) else config
    except ValueError:
        values = None
    if not isinstance(values, Mapping):
        raise ValueError(
            f'speculative_config must be a dict or JSON object like {{"method": "mtp"}}, not {config!r}.'
        )
    return values
