"""Shows how the time and memory of `load_model` grow with ten times the length, forward and with gradients.

Usage: python -m scripts.bench_library [--length N] [--rounds N]

Each model is two layers of one kind, with random float32 weights. Memory is the temporary memory that XLA
allocates for the program. It exits non-zero if a recurrent model grows by more than LINEAR allows.
"""

import argparse
import json
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from hybridserve import load_model
from hybridserve.library import CausalLM
from hybridserve.tools.presets import BENCH_PRESET, PRESETS
from hybridserve.tools.reporting import table
from hybridserve.utils.console import size
from scripts.timing import in_turns

LINEAR = {"time": 15.0, "memory": 11.0}
"""A quadratic cost grows 100 times. Time has more room, since a longer sequence leaves the CPU's caches."""

_SMALL = {"num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 256, "vocab_size": 256}
"""So that the mixers, whose heads have their real sizes, take most of the time."""
_QWEN = PRESETS[BENCH_PRESET] | {"num_attention_heads": 2, "num_key_value_heads": 1}
_QWEN |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}


def _fixture(family: str) -> dict[str, Any]:
    config = json.loads((Path(__file__).parents[1] / "tests/fixtures" / family / "config.json").read_text())
    return config | {"max_position_embeddings": 1 << 20, "model_max_length": 1 << 20}


def configs() -> dict[str, dict[str, Any]]:
    kda = {"kda_layers": [1, 2], "full_attn_layers": [], "num_heads": 4, "head_dim": 128}
    mamba2 = {"mamba_num_heads": 8, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 1}
    return {
        "Gated DeltaNet": _QWEN | {"layer_types": ["linear_attention"] * 2},
        "KDA": _fixture("kimi_linear")
        | {"linear_attn_config": kda | {"short_conv_kernel_size": 4}, "first_k_dense_replace": 2},
        "Mamba-2": _fixture("nemotron_h") | mamba2 | {"hybrid_override_pattern": "MM"},
        "Attention": _QWEN | {"layer_types": ["full_attention"] * 2},
    }


def loss(model: CausalLM, tokens: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(tokens)[:, :-1], tokens[:, 1:]).mean()


def compiled(function: Callable[..., Any], model: CausalLM, length: int) -> tuple[Callable[[], object], int]:
    """A call of it, and its memory."""
    tokens = np.random.default_rng(0).integers(model.vocab_size, size=(1, length), dtype=np.int32)
    program = jax.jit(function).lower(model, tokens).compile()
    return lambda: jax.block_until_ready(program(model, tokens)), program.memory_analysis().temp_size_in_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--length", type=int, default=1024, help="the shorter of the two")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    rows, too_steep = [], []
    for kind, config in configs().items():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config | _SMALL))
            model = load_model(folder, load_format="dummy")
        for name, function in ("forward", loss), ("gradient", jax.grad(loss)):
            (short, less), (long, more) = (compiled(function, model, n * args.length) for n in (1, 10))
            times = in_turns(short, long, args.rounds)
            growth = {"time": statistics.median(b / a for a, b in times), "memory": more / less}
            seconds = " to ".join(f"{statistics.median(each):.2f}" for each in zip(*times, strict=True))
            memory = f"{size(less)} to {size(more)}"
            rows.append(
                (f"{kind}, {name}", seconds, f"{growth['time']:.1f}x", memory, f"{growth['memory']:.1f}x")
            )
            if kind != "Attention":
                too_steep += [f"{kind}'s {name} {cost}" for cost in LINEAR if growth[cost] > LINEAR[cost]]
    print(f"From {args.length:,} to {10 * args.length:,} tokens, on {jax.devices()[0].device_kind}:\n")
    print(table(("Layers", "Seconds", "Growth", "Memory", "Growth"), rows))
    if too_steep:
        raise SystemExit(f"More than linear: {', '.join(too_steep)}.")


if __name__ == "__main__":
    main()
