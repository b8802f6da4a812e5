"""Time llama.cpp on a dense Qwen3.5 config's shapes, with random bfloat16 weights.

Usage: python -m scripts.peers.time_llama_cpp CONFIG_JSON BIN_DIR      (needs gguf and ml_dtypes)
Prints tokens per second as JSON. BIN_DIR holds llama-bench and llama-batched-bench.
"""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from scripts.peers.random_gguf import write_gguf
from scripts.peers.random_model import read_config
from scripts.peers.workload import (
    BATCH_SIZES,
    DECODE_CONTEXT,
    DECODE_STEPS,
    PREFILL_TOKENS,
    Rates,
    timing_parser,
    usable_cores,
)


def measure(bin_dir: Path, model: Path, repeats: int) -> Rates:
    def run(tool: str, flags: str) -> list[dict[str, Any]]:
        return _json_lines([str(bin_dir / tool), "-m", str(model), "-t", str(usable_cores()), *flags.split()])

    def decode(batch: int) -> float:
        if batch == 1:
            [row] = run("llama-bench", f"-p 0 -d {DECODE_CONTEXT} -n {DECODE_STEPS} -r {repeats} -o jsonl")
            return max(row["samples_ts"])
        batches = ",".join([str(batch)] * repeats)  # this tool has no flag for repeats
        sizes = f"-c {256 * batch} -npp {DECODE_CONTEXT} -ntg {DECODE_STEPS} -npl {batches}"
        rows = run("llama-batched-bench", f"{sizes} --output-format jsonl")
        return max(row["speed_tg"] for row in rows)

    [prefill] = run("llama-bench", f"-p {PREFILL_TOKENS} -n 0 -r {repeats} -o jsonl")
    return Rates(
        f"llama.cpp commit {prefill['build_commit']}",
        max(prefill["samples_ts"]),
        {batch: decode(batch) for batch in BATCH_SIZES},
    )


def _json_lines(command: list[str]) -> list[dict[str, Any]]:
    done = subprocess.run(command, capture_output=True, text=True)
    rows = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    if done.returncode or not rows:
        raise SystemExit(f"{done.stderr}\n{command[0]} gave no timings (exit status {done.returncode}).")
    return rows


def main() -> None:
    parser = timing_parser(__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("bin_dir", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "random.gguf")
        write_gguf(read_config(args.config), model)
        print(measure(args.bin_dir.absolute(), model, args.repeats).to_json())


if __name__ == "__main__":
    main()
