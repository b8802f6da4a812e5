"""Streams the same chats through `AsyncLLM` and over HTTP, and compares their throughput.

Usage: python -m scripts.bench_http_overhead [MODEL]

The two take turns on one engine, so that a machine's drift reaches them alike. The HTTP client has a
process of its own, as a real one would.
"""

import argparse
import asyncio
import multiprocessing
import random
import statistics
import sys
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor

import hybridserve
from hybridserve import SamplingParams
from hybridserve.sampling_params import FROM_CHECKPOINT
from hybridserve.server.lifecycle import running
from hybridserve.tools.bench.traffic.client import connect
from hybridserve.tools.bench.traffic.options import TrafficOptions
from hybridserve.tools.bench.traffic.run import conversations

type ChatMessages = list[dict[str, str]]

TARGET, FEWEST_ROUNDS, NAME = 0.9, 3, "model"


async def tokens_per_second(
    count_tokens: Callable[[ChatMessages], Awaitable[int]], chats: list[ChatMessages], each: int
) -> float:
    start = time.perf_counter()
    counts = await asyncio.gather(*map(count_tokens, chats))
    if set(counts) != {each}:
        raise ValueError(f"Each reply should have had {each} tokens, but they had {counts}.")
    return sum(counts) / (time.perf_counter() - start)


def in_python(llm: "hybridserve.AsyncLLM", chats: list[ChatMessages], params: dict) -> float:
    async def count_tokens(chat: ChatMessages) -> int:
        outputs = [output async for output in llm.chat(chat, SamplingParams(**{**FROM_CHECKPOINT, **params}))]
        return len(outputs[-1].outputs[0].token_ids)

    return asyncio.run(tokens_per_second(count_tokens, chats, params["max_tokens"]))


def over_http(url: str, chats: list[ChatMessages], params: dict) -> float:
    async def run() -> float:
        async with connect(f"{url}/v1", timeout=600) as client:

            async def count_tokens(chat: ChatMessages) -> int:
                reply = await client.stream("chat/completions", {"model": NAME, "messages": chat, **params})
                return reply.output_tokens or 0

            return await tokens_per_second(count_tokens, chats, params["max_tokens"])

    return asyncio.run(run())


def take_turns(
    llm: "hybridserve.AsyncLLM", ways: list[Callable[[], float]], seconds: float
) -> list[list[float]]:
    """Returns each client's rate in each round. A run that compiled is repeated."""

    def turn(way: Callable[[], float]) -> float:
        while True:
            asyncio.run(llm.reset_prefix_cache())
            compilations, rate = llm.stats().compilations, way()
            if llm.stats().compilations == compilations:
                return rate

    rounds: list[list[float]] = []
    deadline = time.monotonic() + seconds
    while len(rounds) < FEWEST_ROUNDS or time.monotonic() < deadline:
        order = -1 if len(rounds) % 2 else 1
        rounds.append([turn(way) for way in ways[::order]][::order])
    return rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--chats", type=int, default=16, help="all sent at once")
    parser.add_argument("--input-len", type=int, default=8, help="words in each question")
    parser.add_argument("--output-len", type=int, default=32, help="tokens in each reply")
    parser.add_argument("--seconds", type=float, default=120, help="no further round starts after this long")
    args = parser.parse_args()

    planned = conversations(TrafficOptions(input_len=args.input_len), args.chats, random.Random(0))
    chats = [[{"role": "user", "content": conversation.turns[0]}] for conversation in planned]
    params = {"temperature": 0, "max_tokens": args.output_len, "ignore_eos": True}
    with (
        # Small steps leave few programs to compile.
        hybridserve.AsyncLLM(args.model, max_num_seqs=args.chats, max_num_batched_tokens=128) as llm,
        running(llm, served_model_name=NAME) as url,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client,
    ):
        llm._finish_compiling()
        ways = [
            lambda: in_python(llm, chats, params),
            lambda: client.submit(over_http, url, chats, params).result(),
        ]
        rounds = take_turns(llm, ways, args.seconds)
    for name, rates in zip(("Python API", "HTTP"), zip(*rounds, strict=True), strict=True):
        print(f"{name:<18}{statistics.median(rates):,.1f} output tokens/s")
    ratios = [http / python for python, http in rounds]
    ratio, spread = statistics.median(ratios), f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"{'HTTP over Python':<18}{ratio:.3f} x, the median of {len(rounds)} rounds that ran from {spread}")
    if ratio < TARGET:
        sys.exit(f"That is under the target of {TARGET}.")


if __name__ == "__main__":
    main()
