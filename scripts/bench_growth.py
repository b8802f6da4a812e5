"""Shows how time and memory grow with ten times the context, the batch or the cached prefixes.

Usage: python -m scripts.bench_growth

"Needed" is the larger of the growths in the operations and in the bytes that the work must touch.
"""

import argparse
import contextlib
import functools
import json
import statistics
import tempfile
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path

from hybridserve import LLM
from hybridserve.pallas_kernels.common.op import Work
from hybridserve.tools.bench.engine import generate
from hybridserve.tools.plan.roofline import step_work
from hybridserve.tools.presets import BENCH_PRESET, PRESETS
from hybridserve.tools.reporting import table
from scripts.bench_host import streaming
from scripts.idle_device import drain, idle_engine, request_for
from scripts.timing import in_turns, new_prompt

SHALLOW = PRESETS[BENCH_PRESET] | {"num_hidden_layers": 4, "layer_types": None, "vocab_size": 1024}
"""Four layers, with a small vocabulary so that the output head does not dominate the time."""
CHUNK, STEPS, ROUNDS = 256, 32, 3

type Row = tuple[str, float, float, float]


def growth(small: Callable[[], object], large: Callable[[], object], rounds: int = ROUNDS) -> float:
    return statistics.median(b / a for a, b in in_turns(small, large, rounds))


def needed(small: list[Work], large: list[Work]) -> float:
    return max(sum(w[index] for w in large) / sum(w[index] for w in small) for index in range(2))


@contextlib.contextmanager
def engine(rows: int, length: int) -> Iterator[LLM]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(SHALLOW))
        sizes = {"max_num_seqs": rows, "max_model_len": length + STEPS, "max_num_batched_tokens": CHUNK}
        with LLM(folder, load_format="dummy", **sizes) as llm:
            yield llm


def scratch(llm: LLM, *, decodes: bool) -> int:
    compiler, buckets = llm._engine.executor.compiler, llm._engine.executor.sizes.buckets
    program = compiler.program("forward", *buckets.named(CHUNK, buckets.max_rows, decodes).variant)
    return program.memory_analysis().temp_size_in_bytes


def decoding(label: str, *cases: tuple[int, int]) -> Row:
    with engine(*cases[0]) as small, engine(*cases[1]) as large:
        runs = [
            functools.partial(generate, llm, [new_prompt(length) for _ in range(rows)], STEPS)
            for llm, (rows, length) in zip((small, large), cases, strict=True)
        ]
        for run in runs:  # caches the prompts
            run()
        works = [step_work(small._engine.executor.model, n, n, n, length, length) for n, length in cases]
        return (
            label,
            growth(*runs),
            scratch(large, decodes=True) / scratch(small, decodes=True),
            needed(*works),
        )


def prefilling(length: int) -> Row:
    with engine(1, length) as small, engine(1, 10 * length) as large:
        time = growth(
            lambda: generate(small, [new_prompt(length)], 1),
            lambda: generate(large, [new_prompt(10 * length)], 1),
        )
        works = [
            step_work(small._engine.executor.model, 1, CHUNK, CHUNK, n / 2, n / 2)
            for n in (length, 10 * length)
        ]
        memory = scratch(large, decodes=False) / scratch(small, decodes=False)
    return f"Prefill of {length:,} tokens, and {10 * length:,}", time, memory, 10 * needed(*works)


def cached_prefixes(count: int) -> Row:
    """Times the host alone, with pools large enough for all the prefixes."""
    roomy = {"kv_cache_memory_bytes": 10**12}
    with idle_engine(memory=2 * 10**12, **roomy) as few, idle_engine(memory=2 * 10**12, **roomy) as many:

        def serve(started: tuple, requests: int) -> None:
            for name in range(requests):
                started[0].add(request_for(started[1], str(name), new_prompt(256), reply=2))
            drain(started[0])

        held = []
        for started, requests in (few, count), (many, 10 * count):
            tracemalloc.start()
            serve(started, requests)
            held.append(tracemalloc.get_traced_memory()[0])
            tracemalloc.stop()
        time = growth(lambda: serve(few, 8), lambda: serve(many, 8), rounds=15)
    return (
        f"A request's host time among {count:,} cached prefixes, and {10 * count:,}",
        time,
        held[1] / held[0],
        1,
    )


def host_step(label: str, *cases: tuple[int, int]) -> list[str]:
    with streaming(*cases[0]) as small, streaming(*cases[1]) as large:
        time = growth(lambda: small(STEPS), lambda: large(STEPS), rounds=25)
    return [f"The host's step {label}", f"{time:.2f}x", "", f"{cases[1][0] / cases[0][0]:.2f}x"]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows = [
        prefilling(1024),
        decoding("Decode at 1,024 tokens of context, and 10,240", (1, 1024), (1, 10240)),
        decoding("Decode at batch 4, and 40", (4, 32), (40, 32)),
        cached_prefixes(400),
    ]
    cells = [[label, *(f"{value:.2f}x" for value in values)] for label, *values in rows]
    cells.append(host_step("at 3,200 tokens, and 32,000", (24, 3200), (24, 32000)))
    cells.append(host_step("at batch 25, and 250", (25, 1024), (250, 1024)))
    print(table(["Work", "Time", "Memory", "Time needed"], cells))


if __name__ == "__main__":
    main()
