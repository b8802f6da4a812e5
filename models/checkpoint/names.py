"""From the names that training tools give tensors to those of the published checkpoints."""

import re
from collections.abc import Iterable

_REWRITES = [
    # torch.compile, FSDP, activation checkpointing and PEFT each put a module inside one of their own.
    (r"(?<![^.])(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|base_layer)\.", ""),
    (r"^(?:module\.|base_model\.model\.)+", ""),
    # Some versions of transformers add this prefix once more at each save, and to the tower's names too.
    (r"^(?:model\.)?(?:language_model\.(?:model\.)?)+", "model.language_model."),
    (r"^(?:model\.language_model\.)?visual\.", "model.visual."),
    (r"^model\.language_model\.(lm_head|mtp)\.", r"\1."),
    (r"^(backbone|model)\.embedding\.", r"\1.embeddings."),
]


def published(name: str) -> str:
    """Of a tensor or a module."""
    name += "."
    for pattern, replacement in _REWRITES:
        name = re.sub(pattern, replacement, name)
    return name[:-1]


def by_published_name(stored: Iterable[str]) -> dict[str, str]:
    names: dict[str, str] = {}
    for name in sorted(stored):
        if (other := names.setdefault(published(name), name)) != name:
            raise ValueError(f"The tensors {other} and {name} stand for the same weight; remove one of them.")
    return names
