"""Time hybridserve, llama.cpp, transformers and XLA's matmuls alone on this CPU, one after another.

Usage: python -m scripts.peers.compare --torch-python PATH --llama-cpp BIN_DIR [--config CONFIG_JSON]

All get the same shapes, random bfloat16 weights and every usable core. The report goes to stdout.
PATH is a Python with torch, transformers 5.27, gguf and ml_dtypes. Build llama.cpp on this machine, since
a generic build can be ten times slower. In the source package of llama-cpp-python 0.3.38:

    cmake -S vendor/llama.cpp -B build -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DLLAMA_OPENSSL=OFF \\
        -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_SERVER=OFF -DLLAMA_BUILD_EXAMPLES=OFF
    cmake --build build --target llama-bench llama-batched-bench      # BIN_DIR is build/bin
"""

import argparse
import importlib.metadata
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from hybridserve.tools.bench.engine import EngineFigures
from hybridserve.tools.presets import PRESETS
from hybridserve.tools.reporting import table
from scripts.peers.random_model import Config, read_config
from scripts.peers.workload import (
    BATCH_SIZES,
    DECODE_STEPS,
    PREFILL_TOKENS,
    Rates,
    timing_parser,
    usable_cores,
)

PRESET = "qwen3.5-0.8b"
REPOSITORY = Path(__file__).resolve().parents[2]


def run_timing(name: str, python: str | Path, module: str, *arguments: object) -> str:
    """Runs a module in a process of its own, and returns the JSON that it prints last."""
    print(f"Timing {name}.", file=sys.stderr)
    start = time.perf_counter()
    done = subprocess.run(
        [python, "-m", module, *map(str, arguments)],
        cwd=REPOSITORY,
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        stdout=subprocess.PIPE,
        text=True,
    )
    if done.returncode:
        raise SystemExit(f"Timing {name} failed with exit status {done.returncode}.")
    result = done.stdout.splitlines()[-1]
    print(f"{name} took {time.perf_counter() - start:.0f} s: {result}", file=sys.stderr)
    return result


def time_hybridserve(config_path: Path, repeats: int) -> EngineFigures:
    flags = [
        "--json",
        "--load-format=dummy",
        "--dtype=bfloat16",
        f"--input-len={PREFILL_TOKENS}",
        f"--output-len={DECODE_STEPS}",
        f"--repeats={repeats}",
        f"--kv-cache-memory-bytes={4 << 30}",  # a state and a snapshot for each of the largest batch
        *(f"--batch-size={batch}" for batch in BATCH_SIZES),
    ]
    fields = json.loads(
        run_timing("hybridserve", sys.executable, "hybridserve", "bench", config_path.parent, *flags)
    )
    decode = {int(batch): rate for batch, rate in fields["decode_tokens_per_second"].items()}
    return EngineFigures(**fields | {"decode_tokens_per_second": decode})


def time_peers(config_path: Path, repeats: int, torch_python: Path, llama_cpp: Path) -> dict[str, Rates]:
    commands = {
        "llama.cpp": (torch_python, "scripts.peers.time_llama_cpp", config_path, llama_cpp),
        "transformers": (torch_python, "scripts.peers.time_transformers", config_path),
        "XLA's matmuls alone": (sys.executable, "scripts.peers.time_xla_matmuls", config_path),
    }
    return {
        name: Rates.from_json(run_timing(name, *command, f"--repeats={repeats}"))
        for name, command in commands.items()
    }


def cpu_model() -> str:
    info = Path("/proc/cpuinfo")
    found = info.exists() and re.search(r"^model name\s*: (.+)$", info.read_text(), re.MULTILINE)
    return found[1] if found else platform.processor() or platform.machine()


def markdown_table(title: str, rows: dict[str, list[str]]) -> str:
    header = [title, f"Prefill, {PREFILL_TOKENS}", *(f"Decode, batch {batch}" for batch in BATCH_SIZES)]
    return table(header, ([name, *cells] for name, cells in rows.items()))


def report(model: str, repeats: int, figures: EngineFigures, peers: dict[str, Rates]) -> str:
    version = f"hybridserve {importlib.metadata.version('hybridserve')}"
    ours = Rates(version, figures.prefill_tokens_per_second, figures.decode_tokens_per_second)
    engines = {"hybridserve": ours, **peers}
    rates = {
        name: [each.prefill, *(each.decode[batch] for batch in BATCH_SIZES)] for name, each in engines.items()
    }
    versions = ", ".join(each.version for each in engines.values())
    machine = [
        f"Machine:  {cpu_model()}, cores: {usable_cores()}, {platform.system()} {platform.machine()}",
        f"Versions: Python {platform.python_version()}, {versions}",
        f"Model:    {model}, random bfloat16 weights, best of {repeats}",
    ]
    speeds = {name: [f"{rate:,.1f}" for rate in row] for name, row in rates.items()}
    ratios = {
        name: [f"{rate / other:.2f}x" for rate, other in zip(rates["hybridserve"], rates[name], strict=True)]
        for name in peers
    }
    return "\n\n".join(
        [
            "```text\n" + "\n".join([*machine, "", figures.table()]) + "\n```",
            markdown_table("Tokens per second", speeds),
            markdown_table("hybridserve's speed over", ratios),
        ]
    )


def parse_arguments() -> tuple[argparse.Namespace, Config]:
    """Checks the paths now, and not when their peer's turn comes many minutes later."""
    parser = timing_parser(__doc__)
    parser.add_argument("--torch-python", type=Path, required=True, metavar="PATH")
    parser.add_argument("--llama-cpp", type=Path, required=True, metavar="BIN_DIR")
    parser.add_argument("--config", type=Path, help=f"a dense Qwen3.5's config.json; default: {PRESET}")
    args = parser.parse_args()
    args.torch_python, args.llama_cpp = args.torch_python.absolute(), args.llama_cpp.absolute()
    for program in args.torch_python, args.llama_cpp / "llama-bench", args.llama_cpp / "llama-batched-bench":
        if not shutil.which(program):
            parser.error(f"{program} is not an executable file.")
    try:
        return args, read_config(args.config) if args.config else PRESETS[PRESET]
    except (OSError, ValueError) as error:
        parser.error(f"--config: {error}")


def main() -> None:
    args, config = parse_arguments()
    with tempfile.TemporaryDirectory() as folder:
        config_path = Path(folder, "config.json")
        config_path.write_text(json.dumps(config))
        figures = time_hybridserve(config_path, args.repeats)
        peers = time_peers(config_path, args.repeats, args.torch_python, args.llama_cpp)
    print(report(str(args.config or PRESET), args.repeats, figures, peers))


if __name__ == "__main__":
    main()
