"""Times the engine's decode step on this CPU, in turns with the model's matmuls alone in XLA.

Usage: python -m scripts.bench_cpu_decode

It fails if the engine reaches less than 0.7 of the matmuls' speed at some batch size.
"""

import argparse
import functools
import statistics
import sys
from collections.abc import Callable

from hybridserve import LLM
from hybridserve.tools.bench.engine import generate
from hybridserve.tools.presets import BENCH_PRESET, PRESETS, model_or_preset
from hybridserve.tools.reporting import table
from scripts.peers.time_xla_matmuls import matmuls
from scripts.peers.workload import BATCH_SIZES, DECODE_CONTEXT, DECODE_STEPS
from scripts.timing import new_prompt, seconds

LEAST_SHARE = 0.7


def one_round(llm: LLM, prompts: list[list[int]], alone: Callable[[], None]) -> tuple[float, float]:
    """A step's seconds in the engine, which are what further tokens add to a reply, and in its matmuls."""
    short, long = (seconds(functools.partial(generate, llm, prompts, n)) for n in (1, 1 + DECODE_STEPS))
    return (long - short) / DECODE_STEPS, statistics.mean(seconds(alone) for _ in range(DECODE_STEPS))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds, run = parser.parse_args().rounds, matmuls(PRESETS[BENCH_PRESET])
    rows, shares = [], []
    with (
        model_or_preset(BENCH_PRESET) as (source, overrides),
        LLM(source, **overrides, kv_cache_memory_bytes=4 << 30) as llm,
    ):
        for batch in BATCH_SIZES:
            prompts, alone = (
                [new_prompt(DECODE_CONTEXT) for _ in range(batch)],
                functools.partial(run, batch, batch),
            )
            for _ in range(2):  # to compile, and then to compile for cached prompts
                generate(llm, prompts, 2)
            alone()
            times = [one_round(llm, prompts, alone) for _ in range(rounds)]
            shares.append(statistics.median(floor / step for step, floor in times))
            medians = (f"{1000 * statistics.median(column):.0f}" for column in zip(*times, strict=True))
            rows.append((batch, *medians, f"{shares[-1]:.2f}"))
    print(table(["Batch", "Decode step, ms", "XLA's matmuls alone, ms", "Share of their speed"], rows))
    return int(min(shares) < LEAST_SHARE)


if __name__ == "__main__":
    sys.exit(main())
