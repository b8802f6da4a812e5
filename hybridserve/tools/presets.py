"""Presets: the configs of real models, for timing and compiling with random weights and no download."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def _qwen3_5(
    layers: int, hidden: int, mlp: int, heads: int, kv_heads: int, value_heads: int
) -> dict[str, Any]:
    return {
        "model_type": "qwen3_5_text",
        "dtype": "bfloat16",
        "vocab_size": 248320,
        "max_position_embeddings": 262144,
        "tie_word_embeddings": True,
        "num_hidden_layers": layers,
        "layer_types": [*["linear_attention"] * 3, "full_attention"] * (layers // 4),
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "rms_norm_eps": 1e-6,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 256,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10_000_000, "partial_rotary_factor": 0.25},
        "linear_num_key_heads": 16,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "mtp_num_hidden_layers": 1,
    }


def _with_experts(dense: dict[str, Any], count: int, chosen: int) -> dict[str, Any]:
    """Turns a dense config into a mixture of experts, each as wide as the dense MLP."""
    kept = dict(dense)
    width = kept.pop("intermediate_size")
    return kept | {
        "model_type": "qwen3_5_moe_text",
        "tie_word_embeddings": False,
        "num_experts": count,
        "num_experts_per_tok": chosen,
        "moe_intermediate_size": width,
        "shared_expert_intermediate_size": width,
    }


_BLOCK_FP8 = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
    "modules_to_not_convert": [
        *("lm_head", "embed_tokens", "conv1d", "in_proj_a", "in_proj_b"),
        *("mlp.gate", "shared_expert_gate", "mtp.fc"),
    ],
}
_35B_A3B = _with_experts(
    _qwen3_5(layers=40, hidden=2048, mlp=512, heads=16, kv_heads=2, value_heads=32), count=256, chosen=8
)
_27B = _qwen3_5(layers=64, hidden=5120, mlp=17408, heads=24, kv_heads=4, value_heads=48) | {
    "tie_word_embeddings": False
}
_INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {
        "linears": {"targets": ["Linear"], "weights": {"type": "int", "num_bits": 4, "group_size": 128}}
    },
    "ignore": ["lm_head", "re:.*in_proj_[ab]$", "re:mtp"],
}
_GPTQ_EXPERTS = {
    "quant_method": "gptq",
    "bits": 4,
    "group_size": 128,
    "dynamic": {"-:.*(attn|shared_expert|mtp)": {}},
}


def _in_fp8_and_nvfp4(config: dict[str, Any]) -> dict[str, Any]:
    """As NVIDIA releases Qwen3.6: the mixers' wide projections in FP8, and the MLPs and the head in NVFP4."""
    mixers = [f"self_attn.{part}_proj" for part in "qkvo"]
    mixers += [f"linear_attn.{part}" for part in ("in_proj_qkv", "in_proj_z", "out_proj")]
    dense = "mlp.shared_expert" if "num_experts" in config else "mlp"
    mlps = ["mlp.experts", *(f"{dense}.{part}_proj" for part in ("gate", "up", "down"))]
    algorithms = {"lm_head": "W4A16_NVFP4"} | {
        f"model.layers.{layer}.{module}": algorithm
        for layer in range(config["num_hidden_layers"])
        for modules, algorithm in ((mixers, "FP8"), (mlps, "W4A16_NVFP4"))
        for module in modules
    }
    layers = {module: {"quant_algo": algorithm} for module, algorithm in algorithms.items()}
    mixed = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    return config | {"quantization_config": mixed}


BENCH_PRESET, DOCTOR_PRESET = "qwen3.5-0.8b", "qwen3.5-4b"
PRESETS = {
    "qwen3.5-0.8b": _qwen3_5(layers=24, hidden=1024, mlp=3584, heads=8, kv_heads=2, value_heads=16),
    "qwen3.5-4b": _qwen3_5(layers=32, hidden=2560, mlp=9216, heads=16, kv_heads=4, value_heads=32),
    "qwen3.5-9b": _qwen3_5(layers=32, hidden=4096, mlp=12288, heads=16, kv_heads=4, value_heads=32)
    | {"tie_word_embeddings": False},
    "qwen3.5-27b": _27B,
    "qwen3.5-27b-int4": _27B | {"quantization_config": _INT4},
    "qwen3.6-27b-nvfp4": _in_fp8_and_nvfp4(_27B),
    "qwen3.5-35b-a3b": _35B_A3B,
    "qwen3.5-35b-a3b-fp8": _35B_A3B | {"quantization_config": _BLOCK_FP8},
    "qwen3.5-35b-a3b-gptq-int4": _35B_A3B | {"quantization_config": _GPTQ_EXPERTS},
    "qwen3.6-35b-a3b-nvfp4": _in_fp8_and_nvfp4(_35B_A3B),
    "qwen3.5-397b-a17b-fp8": _with_experts(
        _qwen3_5(layers=60, hidden=4096, mlp=1024, heads=32, kv_heads=2, value_heads=64), count=512, chosen=10
    )
    | {"quantization_config": _BLOCK_FP8},
}
_AS_NVIDIAS = "its mixers in FP8, and its MLPs and head in NVFP4, as in NVIDIA's release"
_AS_QWENS = "its projections in block FP8, as in Qwen's release"
_WEIGHTS = {
    "qwen3.5-27b-int4": "attention and MLPs alike in INT4, unlike Qwen's larger GPTQ-Int4 release",
    "qwen3.5-35b-a3b-gptq-int4": "only its routed experts in INT4, as in Qwen's release",
    **dict.fromkeys(("qwen3.6-27b-nvfp4", "qwen3.6-35b-a3b-nvfp4"), _AS_NVIDIAS),
    **dict.fromkeys(("qwen3.5-35b-a3b-fp8", "qwen3.5-397b-a17b-fp8"), _AS_QWENS),
}


def is_preset(name: str) -> bool:
    """A folder wins over a preset."""
    return name.lower() in PRESETS and not Path(name).is_dir()


def describe_preset(name: str) -> str:
    weights = _WEIGHTS.get(name.lower(), "its weights in bfloat16")
    return (
        f"This preset has {weights}.\n"
        "It has no vision tower, so the real checkpoint needs --language-model-only to match."
    )


@contextlib.contextmanager
def model_or_preset(name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the model to give `LLM`, and any options that it needs."""
    if not is_preset(name):
        yield name, {}
        return
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(PRESETS[name.lower()]))
        yield folder, {"load_format": "dummy"}
