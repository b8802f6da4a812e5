"""A checkpoint's generation settings, from where transformers takes them."""

from pathlib import Path
from typing import Any

from hybridserve.models.checkpoint.files import read_json
from hybridserve.utils.console import log

_FORMER_DEFAULTS = {"do_sample": False, "top_k": 50}
"""Older versions of transformers wrote these into config.json, whether or not anyone chose them."""
_NOT_APPLIED = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(
        ("no_repeat_ngram_size", "min_length", "min_new_tokens", "epsilon_cutoff", "eta_cutoff"), 0
    ),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias")),
    **dict.fromkeys(("stop_strings", "forced_bos_token_id", "forced_eos_token_id", "top_h")),
}
"""Each with the value at which it does nothing."""


def generation_settings(folder: Path) -> dict[str, Any]:
    if (path := folder / "generation_config.json").exists():
        settings = read_json(path)
    else:
        given = read_json(path := folder / "config.json")
        settings = {
            key: value for key, value in given.items() if (key, value) not in _FORMER_DEFAULTS.items()
        }
    if unused := [key for key, idle in _NOT_APPLIED.items() if settings.get(key) not in (None, [], idle)]:
        log.warning(
            f"{path.name} sets {', '.join(unused)}, which transformers would use. That is not applied here; "
            "give each request the sampling parameters that it needs."
        )
    return settings
