"""The layers that targets and draft heads are made of. Arrays are `[tokens, ...]`, from position 0."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16, which safetensors needs)
import numpy as np
from safetensors.numpy import load_file


def read_config(folder):
    return json.loads((Path(folder) / "config.json").read_text())


def read_tensors(folder):
    tensors = load_file(Path(folder) / "model.safetensors")
    return {name: x if x.dtype.kind in "ib" else x.astype(np.float64) for name, x in tensors.items()}


@dataclass(frozen=True)
class Module:
    """The tensors under one prefix of a checkpoint, and the settings that say how to apply them."""

    config: dict
    tensors: dict
    prefix: str = ""

    @property
    def is_qwen3_5(self):
        return self.config["model_type"].startswith("qwen3_5")

    def child(self, name):
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __getitem__(self, name):
        return self.tensors[self.prefix + name]

    def linear(self, name, x):
        return x @ self[f"{name}.weight"].T

    def norm(self, name, x):
        weight = self[f"{name}.weight"]
        return unit_rms(x, self.config["rms_norm_eps"]) * (1 + weight if self.is_qwen3_5 else weight)


def unit_rms(x, eps):
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps)


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2  # cannot overflow


def silu(x):
    return x * sigmoid(x)


def log_softmax(x):
    shifted = x - x.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def rope_frequencies(config):
    rope = config | (config.get("rope_parameters") or config.get("rope_scaling") or {})
    pairs = int(config["head_dim"] * rope.get("partial_rotary_factor", 1)) // 2
    frequencies = rope.get("rope_theta", 10000.0) ** (-np.arange(pairs) / pairs)
    kind = rope.get("rope_type", "default")
    if kind == "default":
        return frequencies
    assert kind == "llama3", kind
    turns_in_training = frequencies * rope["original_max_position_embeddings"] / (2 * np.pi)
    unscaled_share = np.interp(turns_in_training, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return frequencies * (unscaled_share + (1 - unscaled_share) / rope["factor"])


def rotate(x, positions, frequencies):
    """Rotate-half RoPE on the leading channels of `[tokens, heads, head_dim]`."""
    first, second, rest = np.split(x, [len(frequencies), 2 * len(frequencies)], axis=-1)
    turned = (first + 1j * second) * np.exp(1j * positions[:, None, None] * frequencies)
    return np.concatenate([turned.real, turned.imag, rest], axis=-1)


def attention(module, x, rows=slice(None)):
    """Causal grouped-query attention over all of `x`, for the queries in `rows`."""
    config = module.config
    heads, head_dim = config["num_attention_heads"], config["head_dim"]
    positions = np.arange(len(x))
    q = module.linear("q_proj", x[rows]).reshape(len(x[rows]), heads, -1)
    k, v = (module.linear(name, x).reshape(len(x), -1, head_dim) for name in ("k_proj", "v_proj"))
    output_gate = 1
    if module.is_qwen3_5:
        q, output_gate = q[..., :head_dim], sigmoid(q[..., head_dim:])
        q, k = module.norm("q_norm", q), module.norm("k_norm", k)
    frequencies = rope_frequencies(config)
    q, k = rotate(q, positions[rows], frequencies), rotate(k, positions, frequencies)
    k, v = (np.repeat(each, heads // each.shape[1], axis=1) for each in (k, v))
    scores = np.einsum("qhd,khd->hqk", q, k) / np.sqrt(head_dim)
    scores = np.where(positions <= positions[rows, None], scores, -np.inf)
    mixed = np.einsum("hqk,khd->qhd", np.exp(log_softmax(scores)), v) * output_gate
    return module.linear("o_proj", mixed.reshape(len(q), -1))


def gated_delta_net(module, x):
    config, count = module.config, len(x)
    key_heads, key_dim = config["linear_num_key_heads"], config["linear_key_head_dim"]
    heads, value_dim = config["linear_num_value_heads"], config["linear_value_head_dim"]

    def unit_length_per_value_head(flat):
        split = np.repeat(flat.reshape(count, key_heads, key_dim), heads // key_heads, axis=1)
        return split / np.sqrt(np.sum(split * split, axis=-1, keepdims=True) + 1e-6)

    filters = module["conv1d.weight"][:, 0].T  # the last one weighs the current token
    padded = np.pad(module.linear("in_proj_qkv", x), [(len(filters) - 1, 0), (0, 0)])
    convolved = silu(sum(weight * padded[i : i + count] for i, weight in enumerate(filters)))
    q, k, v = np.split(convolved, [key_heads * key_dim, 2 * key_heads * key_dim], axis=-1)
    q, k = unit_length_per_value_head(q) / np.sqrt(key_dim), unit_length_per_value_head(k)
    v = v.reshape(count, heads, value_dim)
    step = np.logaddexp(0, module.linear("in_proj_a", x) + module["dt_bias"])
    decay = np.exp(-np.exp(module["A_log"]) * step)
    beta = sigmoid(module.linear("in_proj_b", x))

    state, read = np.zeros((heads, key_dim, value_dim)), np.empty_like(v)
    for t in range(count):
        state *= decay[t, :, None, None]
        surprise = v[t] - np.einsum("hk,hkv->hv", k[t], state)
        state += np.einsum("h,hk,hv->hkv", beta[t], k[t], surprise)
        read[t] = np.einsum("hk,hkv->hv", q[t], state)
    normed = unit_rms(read, config["rms_norm_eps"]) * module["norm.weight"]  # the one norm without `1 +`
    return module.linear("out_proj", normed.reshape(count, -1) * silu(module.linear("in_proj_z", x)))


def swiglu(module, x):
    return module.linear("down_proj", silu(module.linear("gate_proj", x)) * module.linear("up_proj", x))


def expert(module, number, x):
    if f"{module.prefix}gate_up_proj" not in module.tensors:
        return swiglu(module.child(number), x)
    gate, up = np.split(x @ module["gate_up_proj"][number].T, 2, axis=-1)
    return (silu(gate) * up) @ module["down_proj"][number].T


def mixture(module, x):
    """Every expert sees every token, and those not chosen weigh nothing."""
    shares = np.exp(log_softmax(module.linear("gate", x)))
    shares *= shares >= np.sort(shares)[:, [-module.config["num_experts_per_tok"]]]
    shares /= shares.sum(axis=1, keepdims=True)
    routed = sum(share[:, None] * expert(module.child("experts"), n, x) for n, share in enumerate(shares.T))
    return routed + sigmoid(module.linear("shared_expert_gate", x)) * swiglu(module.child("shared_expert"), x)


def add_mlp(layer, residual):
    x = layer.norm("post_attention_layernorm", residual)
    return residual + (mixture if "num_experts" in layer.config else swiglu)(layer.child("mlp"), x)


def decoder_layer(layer, kind, x, rows=slice(None)):
    normed = layer.norm("input_layernorm", x)
    if kind == "linear_attention":
        mixed = gated_delta_net(layer.child("linear_attn"), normed)[rows]
    else:
        mixed = attention(layer.child("self_attn"), normed, rows)
    return add_mlp(layer, x[rows] + mixed)
