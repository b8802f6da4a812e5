"""Times the gaps in a reply while a long prompt arrives, beside the time of that prompt's chunks.

Usage: python -m scripts.bench_latency
"""

import asyncio
import itertools
import statistics
import time

from hybridserve import AsyncLLM, SamplingParams
from hybridserve.tools.presets import BENCH_PRESET, model_or_preset
from hybridserve.tools.reporting import table
from scripts.timing import new_prompt

CHUNK, CHUNKS, DECODES = 256, 8, 3


async def token_times(llm: AsyncLLM, prompt: int, reply: int, after: float = 0) -> list[float]:
    """With the time of sending first."""
    await asyncio.sleep(after)
    params, times = SamplingParams(temperature=0, max_tokens=reply, ignore_eos=True), [time.perf_counter()]
    async for _ in llm.generate({"prompt_token_ids": new_prompt(prompt)}, params):
        times.append(time.perf_counter())
    return times


async def measure(llm: AsyncLLM) -> list[tuple[str, float]]:
    long = CHUNKS * (CHUNK - DECODES)
    for _ in range(2):  # the first round compiles
        sent, answered = await token_times(llm, long, 1)
        _, *replies = await asyncio.gather(
            token_times(llm, long, 1, after=1), *(token_times(llm, 8, 48) for _ in range(DECODES))
        )
    gaps = [b - a for times in replies for a, b in itertools.pairwise(times[1:])]
    return [
        (f"A prompt of {long:,} tokens alone", answered - sent),
        (f"That, for each of its {CHUNKS} chunks", (answered - sent) / CHUNKS),
        (f"Median gap in {DECODES} replies that it interrupts", statistics.median(gaps)),
        ("Longest gap in those", max(gaps)),
    ]


def main() -> None:
    options = {"max_num_seqs": 1 + DECODES, "max_num_batched_tokens": CHUNK}
    with model_or_preset(BENCH_PRESET) as (source, own), AsyncLLM(source, **options, **own) as llm:
        print(table(["", "ms"], [(name, f"{1e3 * value:,.0f}") for name, value in asyncio.run(measure(llm))]))


if __name__ == "__main__":
    main()
