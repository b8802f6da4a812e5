"""Times a step with ten times the pools, and with ten times `max_model_len`, beside a baseline.

Usage: python -m scripts.bench_scaling [MODEL_OR_PRESET]

The three engines take turns, so that a machine's drift reaches them alike.
"""

import argparse
import contextlib
import statistics
import time

from hybridserve import LLM
from hybridserve.tools.bench.engine import generate
from hybridserve.tools.presets import model_or_preset

BATCH, PROMPT = 4, 16


def step_seconds(llm: LLM, steps: int) -> float:
    """The mean over one prefill step and the decode steps after it."""
    llm.reset_prefix_cache()
    start = time.perf_counter()
    generate(llm, [[3 + row] * PROMPT for row in range(BATCH)], steps)
    return (time.perf_counter() - start) / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="qwen3.5-0.8b")
    parser.add_argument("--cache-bytes", type=int, default=256 << 20)
    parser.add_argument("--max-model-len", type=int, default=3200)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()

    scales = {"baseline": (1, 1), "10 x the pools": (10, 1), "10 x max_model_len": (1, 10)}
    with contextlib.ExitStack() as stack:
        source, overrides = stack.enter_context(model_or_preset(args.model))
        options = {"max_num_seqs": BATCH, "max_num_batched_tokens": BATCH * PROMPT, **overrides}
        engines = [
            stack.enter_context(
                LLM(
                    source,
                    kv_cache_memory_bytes=pools * args.cache_bytes,
                    max_model_len=length * args.max_model_len,
                    **options,
                )
            )
            for pools, length in scales.values()
        ]
        _compiling, *rounds = [
            [step_seconds(llm, args.steps) for llm in engines] for _ in range(1 + args.rounds)
        ]
    for index, name in enumerate(scales):
        ratio = statistics.median(times[index] / times[0] for times in rounds)
        milliseconds = 1000 * statistics.median(times[index] for times in rounds)
        print(f"{name:<20}{milliseconds:9.2f} ms a step{ratio:8.3f} x")


if __name__ == "__main__":
    main()
