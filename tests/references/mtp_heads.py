"""Seeded MTP heads in the published layouts, for the fixtures that have none.

`scripts/fixtures/record_drafts.py` records their drafts, so after any change here it must run again.
"""

import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import safe_open

HIDDEN, STREAMS = 64, 4
_BODY = "model.language_model."
_GLM = f"{_BODY}layers.5."


class Layout(NamedTuple):
    config: dict
    """What a published config.json says of the head."""
    like: dict[str, str]
    """The head's modules, each with one of the model's that has the same tensors."""
    mixing: dict[str, tuple[int, ...]]
    """The other tensors' shapes, by the names of their modules."""
    norm_centre: float


LAYOUTS = {
    "qwen3_next": Layout(
        {},
        {"mtp.layers.0.": "model.layers.3.", "mtp.norm.": "model.norm."},
        {
            "mtp.pre_fc_norm_embedding": (HIDDEN,),
            "mtp.pre_fc_norm_hidden": (HIDDEN,),
            "mtp.fc": (HIDDEN, 2 * HIDDEN),
        },
        0.0,
    ),
    "nemotron_h": Layout(
        {"num_nextn_predict_layers": 1, "mtp_hybrid_override_pattern": "*E"},
        {
            "mtp.layers.0.": "backbone.layers.3.",
            "mtp.layers.1.": "backbone.layers.1.",
            "mtp.layers.1.final_layernorm.": "backbone.norm_f.",
        },
        {
            "mtp.layers.0.enorm": (HIDDEN,),
            "mtp.layers.0.hnorm": (HIDDEN,),
            "mtp.layers.0.eh_proj": (HIDDEN, 2 * HIDDEN),
        },
        1.0,
    ),
    "glm5_next": Layout(
        {"num_nextn_predict_layers": 1},
        {
            f"{_GLM}{part}.": f"{_BODY}layers.1.{part}."
            for part in ("input_layernorm", "self_attn", "post_attention_layernorm", "mlp")
        }
        | {f"{_GLM}shared_head.norm.": f"{_BODY}norm."},
        {f"{_GLM}enorm": (HIDDEN,), f"{_GLM}hnorm": (HIDDEN,), f"{_GLM}eh_proj": (HIDDEN, 2 * HIDDEN)},
        1.0,
    ),
    "qwen4_exp": Layout(
        {"mtp_num_hidden_layers": 1},
        {
            "mtp.layers.0.": f"{_BODY}layers.1.",
            "mtp.hyper_connection_mixer.": f"{_BODY}hyper_connection_mixer.",
        },
        {
            "mtp.pre_fc_norm_embedding": (HIDDEN,),
            "mtp.pre_fc_norm_hidden": (STREAMS * HIDDEN,),
            "mtp.fc_embedding": (HIDDEN, HIDDEN),
            "mtp.fc_hidden": (HIDDEN, HIDDEN),
        },
        0.0,
    ),
}


def counterparts(fixture: Path, layout: Layout) -> dict[str, str]:
    """For each of the head's tensors that has one, the model's tensor of the same kind."""
    with safe_open(fixture / "model.safetensors", "numpy") as file:
        names = file.keys()
    return {
        own + name.removeprefix(other): name
        for own, other in layout.like.items()
        for name in names
        if name.startswith(other)
    }


def head_tensors(fixture: Path, layout: Layout | None = None) -> dict[str, np.ndarray]:
    layout = layout or LAYOUTS[fixture.name]
    like = counterparts(fixture, layout)
    with safe_open(fixture / "model.safetensors", "numpy") as file:
        shapes = {own: file.get_slice(other).get_shape() for own, other in like.items()}
    shapes |= {f"{module}.weight": shape for module, shape in layout.mixing.items()}
    return {name: _draw(name, shape, layout).astype(np.float32) for name, shape in shapes.items()}


def _draw(name, shape, layout):
    noise = np.random.RandomState(zlib.crc32(name.encode())).randn(*shape)  # this generator never changes
    if name.endswith("bias"):
        return 0.1 * noise
    return layout.norm_centre + 0.3 * noise if len(shape) == 1 else noise / np.sqrt(shape[-1])
