"""Measures the peak host memory of loading and of converting, on a generated checkpoint of many files.

    python -m scripts.bench_loading [--layers 8] [--experts apart]

Each case runs in a process of its own, on Linux. Its figure is the growth of the peak resident set, mapped
files included, from just before the checkpoint is opened. The devices are simulated, so the weights that
they hold count too. The exit status is 1 if a case takes more than its weights' size plus one file.
"""

import argparse
import json
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
from safetensors.numpy import save_file

from hybridserve.models.checkpoint import loading
from hybridserve.models.checkpoint.files import find_checkpoint, read_model_config
from hybridserve.models.weights import weights_of
from hybridserve.options import EngineOptions
from hybridserve.setup.devices import mesh_of
from hybridserve.setup.model import abstract_model, plan_model
from hybridserve.tools.convert import convert

MIB = 1 << 20
CONFIG = {
    "model_type": "qwen3_5_moe_text",
    "dtype": "bfloat16",
    "vocab_size": 32768,
    "max_position_embeddings": 4096,
    "hidden_size": 1024,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}


def tensor_shapes(folder: Path, experts: str) -> dict[str, tuple[int, ...]]:
    """Lists the checkpoint's tensors in layer order, as published checkpoints have them."""
    shapes: dict[str, tuple[int, ...]] = {}
    model = abstract_model(read_model_config(folder), EngineOptions()).target
    for param, layer in loading._params(model):
        spelling = loading._filled(param.source.spellings[0 if experts == "fused" else -1], "model.", layer)
        for name, shape in param.source.stored(spelling).items():
            if "*" in name:
                shapes |= {name.replace("*", str(expert)): shape[1:] for expert in range(shape[0])}
            else:
                shapes[name] = shape
    return shapes


def generate(folder: Path, config: dict[str, Any], experts: str, file_bytes: int) -> None:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    noise = np.random.default_rng(0).normal(0, 0.02, 100_003).astype("bfloat16")
    files: list[dict[str, tuple[int, ...]]] = [{}]
    for name, shape in tensor_shapes(folder, experts).items():
        if files[-1] and 2 * sum(map(math.prod, (*files[-1].values(), shape))) > file_bytes:
            files.append({})
        files[-1][name] = shape
    for number, shapes in enumerate(files):
        tensors = {name: np.resize(noise, shape) for name, shape in shapes.items()}
        save_file(tensors, folder / f"model-{number:05}.safetensors")


def status(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) << 10


def measure(source: str, out: str | None = None, **options: Any) -> dict[str, float]:
    """Converts if there is an `out`, and otherwise loads."""
    if out is None:
        jax.device_put(np.zeros(1)).block_until_ready()  # starts JAX
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, start, weights = status("VmRSS"), time.perf_counter(), 0
    if out:
        convert(source, out, **options)
    else:
        folder = find_checkpoint(source, weights=True)
        model, loads = plan_model(read_model_config(folder), EngineOptions(**options), folder)
        loading.load_weights(loads, mesh_of(jax.devices(), model.layout), lambda _: None)
        weights = sum(s.data.nbytes for w in weights_of(model) for s in w.get_value().addressable_shards)
    return {"peak": status("VmHWM") - before, "weights": weights, "seconds": time.perf_counter() - start}


def in_a_process(**case: Any) -> dict[str, float]:
    devices = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(case.get("tensor_parallel_size", 1))}
    command = [sys.executable, "-m", "scripts.bench_loading", "--case", json.dumps(case, default=str)]
    done = subprocess.run(command, env=os.environ | devices, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    result: dict[str, float] = json.loads(done.stdout)
    return result


def run_cases(scratch: Path) -> bool:
    source, plain, small = scratch / "source", scratch / "plain", scratch / "int8"
    sizes = [path.stat().st_size for path in source.glob("*.safetensors")]
    print(f"{sum(sizes) / MIB:.0f} MiB in {len(sizes)} files of at most {max(sizes) / MIB:.0f} MiB\n")
    cases: dict[str, dict[str, Any]] = {
        "convert": {"source": source, "out": plain},
        "convert to int8": {"source": source, "out": small, "quantization": "int8"},
    }
    for name, case in {
        "safetensors": {"source": source},
        "safetensors, quantised while loading": {"source": source, "quantization": "int8"},
        "converted": {"source": plain},
        "converted to int8": {"source": small},
    }.items():
        cases |= {f"load {name}, on {n}": case | {"tensor_parallel_size": n} for n in (1, 8)}
    print("| Case | Weights held (MiB) | Peak growth (MiB) | Bound (MiB) | Seconds |\n|---|---|---|---|---|")
    within = True
    for name, case in cases.items():
        result = in_a_process(**case)
        bound = (result["weights"] or sum(sizes)) + max(sizes)
        within &= result["peak"] < bound
        figures = " | ".join(f"{n / MIB:.0f}" for n in (result["weights"], result["peak"], bound))
        print(f"| {name} | {figures} | {result['seconds']:.1f} |", flush=True)
    return within


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--layers", type=int, default=8, help="of about 110 MiB each")
    parser.add_argument("--experts", choices=("fused", "apart"), default="fused")
    parser.add_argument("--file-mib", type=int, default=128)
    parser.add_argument("--case", type=json.loads, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.case:
        print(json.dumps(measure(**given.case)))
        return
    with tempfile.TemporaryDirectory() as scratch:
        config = CONFIG | {"num_hidden_layers": given.layers}
        generate(Path(scratch, "source"), config, given.experts, given.file_mib * MIB)
        sys.exit(0 if run_cases(Path(scratch)) else 1)


if __name__ == "__main__":
    main()
