"""Times a decode step at batch 1 with 256 experts and with 32, of which a token chooses 8.

Usage: python -m scripts.bench_experts

The model has Qwen3.5-35B-A3B's widths, but two layers and a small vocabulary, so that the output head does
not hide the experts. The two engines take turns, so that a machine's drift reaches them alike.
"""

import argparse
import contextlib
import json
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from hybridserve import LLM
from hybridserve.tools.bench.engine import DECODE_CONTEXT, TOKEN_IDS, decode_step_seconds
from hybridserve.tools.presets import PRESETS

FEW, MANY = 32, 256
LARGEST_RATIO = 1.3
QUANTIZATIONS = {"bfloat16": None, "fp8": "fp8"}
PROMPT = list(TOKEN_IDS[:DECODE_CONTEXT])
CONFIG = PRESETS["qwen3.5-35b-a3b"] | {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "vocab_size": 1024,
}


@contextlib.contextmanager
def engine(experts: int, quantization: str | None) -> Iterator[LLM]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG | {"num_experts": experts}))
        with LLM(
            folder,
            load_format="dummy",
            quantization=quantization,
            max_num_seqs=1,
            max_num_batched_tokens=DECODE_CONTEXT,
            max_model_len=1024,
            kv_cache_memory_bytes=64 << 20,
        ) as llm:
            yield llm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--weights", nargs="+", choices=QUANTIZATIONS, default=list(QUANTIZATIONS))
    args = parser.parse_args()

    worst = 0.0
    for name in args.weights:
        quantization = QUANTIZATIONS[name]
        with engine(FEW, quantization) as few, engine(MANY, quantization) as many:
            _compiling, *rounds = [
                [decode_step_seconds(llm, [PROMPT], args.tokens, repeats=1) for llm in (few, many)]
                for _ in range(1 + args.rounds)
            ]
        with_few, with_many = (1000 * statistics.median(times) for times in zip(*rounds, strict=True))
        ratios = [with_many / with_few for with_few, with_many in rounds]
        worst = max(worst, ratio := statistics.median(ratios))
        print(
            f"{name:<10}{FEW} experts {with_few:.1f} ms, {MANY} experts {with_many:.1f} ms: "
            f"{ratio:.2f} x (rounds from {min(ratios):.2f} to {max(ratios):.2f})",
            flush=True,
        )
    if worst > LARGEST_RATIO:
        sys.exit(f"A step with {MANY} experts takes more than {LARGEST_RATIO} times as long.")


if __name__ == "__main__":
    main()
