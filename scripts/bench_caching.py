"""Times traffic in which nothing is reused, with the prefix cache on and off.

Usage: python -m scripts.bench_caching

It fails unless the whole interval of the cost is within 3%. More rounds narrow the interval.
"""

import argparse
import functools
import statistics
import sys

from hybridserve import LLM
from hybridserve.engine.core import Engine
from hybridserve.text.input_processor import InputProcessor
from hybridserve.tools.bench.engine import generate
from hybridserve.tools.plan import roofline
from hybridserve.tools.presets import BENCH_PRESET, model_or_preset
from scripts.idle_device import drain, h100_plan, idle_engine, request_for
from scripts.timing import Cost, enough_rounds, in_turns, new_prompt

BATCH, PROMPT, REPLY = 4, 128, 16
SATURATED = 512, 1024, 128
MOST_COST = 0.03


def serve(llm: LLM) -> None:
    generate(llm, [new_prompt(PROMPT) for _ in range(BATCH)], REPLY)


def serve_without_a_device(engine: Engine, input_processor: InputProcessor) -> None:
    requests, prompt, reply = SATURATED
    for name in range(requests):
        engine.add(request_for(input_processor, str(name), new_prompt(prompt), reply))
    drain(engine)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=enough_rounds, default=61)
    rounds = parser.parse_args().rounds
    with model_or_preset(BENCH_PRESET) as (source, overrides):
        options = {"max_num_seqs": BATCH, "kv_cache_memory_bytes": 512 << 20, **overrides}
        with LLM(source, **options, enable_prefix_caching=False) as off, LLM(source, **options) as on:
            cost = Cost.of(in_turns(lambda: serve(off), lambda: serve(on), rounds))
    print(f"The cache costs {cost}.")

    with idle_engine(enable_prefix_caching=False) as without, idle_engine() as caching:
        times = in_turns(
            *(functools.partial(serve_without_a_device, *started) for started in (without, caching)), 5
        )
    (requests, prompt, reply), plan = SATURATED, h100_plan()
    device = requests * (
        prompt / roofline.prefill_rate(plan, prompt, 8192) + reply / roofline.decode_rate(plan, 256, prompt)
    )
    host_off, host_on = map(statistics.median, zip(*times, strict=True))
    print(
        f"With no device, {requests} requests of {prompt:,} and {reply} tokens take the host {host_on:.2f} s "
        f"with the cache and {host_off:.2f} s without.\nAn H100's roofline for them is {device:.1f} s."
    )
    return int(not cost.surely_within(MOST_COST))


if __name__ == "__main__":
    sys.exit(main())
