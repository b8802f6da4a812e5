"""Times the host's share of a step, with the device left out, beside an H100's roofline for Qwen3.5-4B.

Usage: python -m scripts.bench_host
"""

import argparse
import contextlib
import dataclasses
import json
import random
import statistics
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from hybridserve import LLM
from hybridserve.runner.model_runner import ProgramCall
from hybridserve.tools.bench.engine import generate
from hybridserve.tools.plan import roofline
from hybridserve.tools.presets import PRESETS
from hybridserve.tools.reporting import table
from scripts.idle_device import PRESET, WORDS, drain, h100_plan, idle_engine, request_for
from scripts.timing import seconds

CASES = (1, 1024), (32, 1024), (256, 1024), (32, 32768)
STEPS, LONG_PROMPT = 768, 131072
MOST_OF_A_STEP, MOST_OF_A_PREFILL = 0.5, 0.01
NARROW = {
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 32,
    "head_dim": 32,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}


@contextlib.contextmanager
def streaming(requests: int, context: int) -> Iterator[Callable[[int], None]]:
    """Starts streaming requests, and yields a function that runs n decode steps, up to 900 in all."""
    rng = random.Random(0)
    with idle_engine() as (engine, input_processor):
        for name in range(requests):
            request = request_for(input_processor, str(name), rng.choices(WORDS, k=context), reply=1024)
            engine.add(dataclasses.replace(request, streams=True))
        for _ in range(1024):
            if len(engine.step()) == requests:
                break

        def take(steps: int) -> None:
            outputs = sum(len(engine.step()) for _ in range(steps))
            assert outputs == requests * steps

        yield take


def step_seconds(requests: int, context: int) -> float:
    """The mean time of a decode step on the host, garbage collection included."""
    with streaming(requests, context) as take:
        return seconds(lambda: take(STEPS)) / STEPS


def dispatch_seconds() -> float:
    """What JAX takes to start a decode step's programs, on a narrow model with the same 32 layers."""
    times: dict[str, list[float]] = {"forward": [], "sample": []}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(PRESETS[PRESET] | NARROW))
        with LLM(folder, load_format="dummy", max_num_seqs=1, kv_cache_memory_bytes=64 << 20) as llm:
            run = (runner := llm._engine.executor.runner).run

            def timed(call: ProgramCall) -> Any:
                start, results = time.thread_time(), run(call)
                times.get(call.program, []).append(time.thread_time() - start)
                return results

            with mock.patch.object(runner, "run", timed):
                generate(llm, [[1]], STEPS)
    return sum(map(statistics.median, times.values()))


def lookup_seconds() -> float:
    """The time from adding a cached prompt until its first step has been packed."""
    rng = random.Random(0)
    with idle_engine() as (engine, input_processor):
        request = request_for(input_processor, "", rng.choices(WORDS, k=LONG_PROMPT), reply=1)
        engine.add(request)
        times = timeit.repeat(
            lambda: (engine.add(request), engine.step()), setup=lambda: drain(engine), number=1, repeat=9
        )
        assert engine.schedulers[0].stats.cached_tokens == 9 * (LONG_PROMPT - 1)
        return statistics.median(times)


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    plan, dispatch, rows, met = h100_plan(), dispatch_seconds(), [], True
    for requests, context in CASES:
        host = step_seconds(requests, context)
        device = requests / roofline.decode_rate(plan, requests, context)
        shares = f"{host / device:.0%}", f"{(host + dispatch) / device:.0%}"
        rows.append(
            [f"{requests} at {context:,} tokens", f"{1e3 * host:.2f}", f"{1e3 * device:.2f}", *shares]
        )
        met &= host < MOST_OF_A_STEP * device
    with_dispatch = f"With JAX's dispatch, {1e3 * dispatch:.2f} ms"
    print(table(["Running requests", "Host, ms", "Roofline, ms", "Share", with_dispatch], rows))

    lookup = lookup_seconds()
    prefill = LONG_PROMPT / roofline.prefill_rate(plan, LONG_PROMPT, 8192)
    print(
        f"\nLooking up and admitting a cached prompt of {LONG_PROMPT:,} tokens takes {1e3 * lookup:.1f} ms, "
        f"which is {lookup / prefill:.2%} of its prefill\nat the roofline, {prefill:.1f} s."
    )
    return int(not met or lookup >= MOST_OF_A_PREFILL * prefill)


if __name__ == "__main__":
    sys.exit(main())
