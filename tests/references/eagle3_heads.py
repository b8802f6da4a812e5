"""Tiny random EAGLE-3 heads, written as the published ones are."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from tests.references.drafts import default_taps, eagle3_taps
from tests.references.targets import Target

HEADS, KV_HEADS, HEAD_DIM, INTERMEDIATE_SIZE = 4, 2, 32, 160


def write_head(
    folder,
    target_folder,
    *,
    layout,
    seed=0,
    aux_layer_ids=None,
    own_embedding=None,
    norm_before_residual=None,
    draft_vocab_size=None,
) -> Path:
    """Writes config.json and model.safetensors, and returns the folder.

    `aux_layer_ids` go into the config as given, so they name layers' outputs in the "eagle" layout and
    layers' inputs in the "speculators" one. Without them the config names none, unless the target is too
    shallow for the default: then it names the inputs of layers 1, 2 and 3. `own_embedding` and
    `norm_before_residual` default to what is usual: off for "eagle", on for "speculators".
    """
    assert layout in ("eagle", "speculators"), layout
    is_speculators = layout == "speculators"
    assert is_speculators or not norm_before_residual, "only the speculators layout has norm_before_residual"
    own_embedding = is_speculators if own_embedding is None else own_embedding
    target = Target(target_folder)
    draft_vocab_size = draft_vocab_size or len(target.embedding) // 2
    low, middle, high = default_taps(target.num_layers)
    if aux_layer_ids is None and not low < middle < high:
        aux_layer_ids = [1, 2, 3] if is_speculators else [0, 1, 2]

    if is_speculators:
        config = _speculators_config(target, target_folder, aux_layer_ids, norm_before_residual is not False)
    else:
        config = _eagle_config(target, aux_layer_ids)
    config |= {"draft_vocab_size": draft_vocab_size, "torch_dtype": "bfloat16"}

    rng = np.random.default_rng(seed)
    size = target.config["hidden_size"]
    layer_name = "layers.0" if is_speculators else "midlayer"
    weights = {f"{layer_name}.{name}": weight for name, weight in _layer_weights(rng, size).items()}
    weights["fc"] = _fc_weight(rng, target, eagle3_taps(config, target.num_layers))
    weights["norm"] = _norm_weight(rng, size)
    weights["lm_head"] = _matrix(rng, draft_vocab_size, size, gain=3)
    vocabulary_maps = _vocabulary_maps(rng, len(target.embedding), draft_vocab_size)
    if own_embedding:  # unlike the target's, so that reading the wrong one shows
        weights["embed_tokens"] = rng.normal(size=target.embedding.shape)
    tensors = {f"{name}.weight": weight.astype(ml_dtypes.bfloat16) for name, weight in weights.items()}

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
    save_file(tensors | vocabulary_maps, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def _layer_config(target):
    return {
        "model_type": "llama",
        "num_hidden_layers": 1,
        "vocab_size": len(target.embedding),
        "hidden_size": target.config["hidden_size"],
        "intermediate_size": INTERMEDIATE_SIZE,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD_DIM,
        "hidden_act": "silu",
        "attention_bias": False,
        "max_position_embeddings": target.config["max_position_embeddings"],
        "rms_norm_eps": 1e-5,
        "rope_theta": 500.0,  # no target's, so that borrowing the target's RoPE shows
        "rope_scaling": None,
    }


def _eagle_config(target, aux_layer_ids):
    config = _layer_config(target) | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "tie_word_embeddings": False,
    }
    if aux_layer_ids is not None:
        config["eagle_config"] = {
            "eagle_aux_hidden_state_layer_ids": list(aux_layer_ids),
            "use_aux_hidden_state": True,
        }
    return config


def _speculators_config(target, target_folder, aux_layer_ids, norm_before_residual):
    proposal = {
        "proposal_type": "greedy",
        "speculative_tokens": 3,
        "verifier_accept_k": 1,
        "accept_tolerance": 0.0,
    }
    config = {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [proposal],
            "verifier": {"architectures": [], "name_or_path": str(target_folder)},
        },
        "norm_before_residual": norm_before_residual,
        "target_hidden_size": None,
        "transformer_layer_config": _layer_config(target) | {"mlp_bias": False},
    }
    if aux_layer_ids is not None:
        config["eagle_aux_hidden_state_layer_ids"] = list(aux_layer_ids)
    return config


def _matrix(rng, outputs, inputs, gain=1.0):
    return rng.normal(scale=gain / np.sqrt(inputs), size=(outputs, inputs))


def _norm_weight(rng, size):
    return rng.uniform(0.4, 1.6, size)  # far from 1, so that a norm skipped, swapped or repeated shows


def _layer_weights(rng, size):
    # The token reaches the output only through attention, which must be sharp and loud for it to matter.
    return {
        "input_layernorm": _norm_weight(rng, size),
        "hidden_norm": _norm_weight(rng, size),
        "post_attention_layernorm": _norm_weight(rng, size),
        "self_attn.q_proj": _matrix(rng, HEADS * HEAD_DIM, 2 * size, gain=2),
        "self_attn.k_proj": _matrix(rng, KV_HEADS * HEAD_DIM, 2 * size),
        "self_attn.v_proj": _matrix(rng, KV_HEADS * HEAD_DIM, 2 * size),
        "self_attn.o_proj": _matrix(rng, size, HEADS * HEAD_DIM, gain=3),
        "mlp.gate_proj": _matrix(rng, INTERMEDIATE_SIZE, size),
        "mlp.up_proj": _matrix(rng, INTERMEDIATE_SIZE, size),
        "mlp.down_proj": _matrix(rng, size, INTERMEDIATE_SIZE, gain=2),
    }


def _fc_weight(rng, target, taps):
    """Gives each tap an equal say, although the residual stream grows with depth."""
    size = target.config["hidden_size"]
    stream = target.forward(rng.integers(len(target.embedding), size=16)).layer_inputs
    return np.hstack([_matrix(rng, size, size, gain=1 / stream[tap].std()) for tap in taps])


def _vocabulary_maps(rng, vocab_size, draft_vocab_size):
    target_ids = np.sort(rng.choice(vocab_size, draft_vocab_size, replace=False))
    return {
        "d2t": (target_ids - np.arange(draft_vocab_size)).astype(np.int64),  # offsets, not ids
        "t2d": np.isin(np.arange(vocab_size), target_ids),
    }
