"""Times a first token from each tier, the cost of writing through, and a lookup in a fuller store.

Usage: python -m scripts.bench_tiers [MODEL_OR_PRESET]

Compared runs alternate, so that a machine's drift affects both.
"""

import argparse
import functools
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from hybridserve import LLM
from hybridserve.cache.transfers import CHUNK, Need
from hybridserve.cache.tree import Namespace
from hybridserve.tiers.finding import find
from hybridserve.tiers.host import FLAG, HostTier
from hybridserve.tiers.keys import STRIDES, Prefix
from hybridserve.tiers.stores import open_store
from hybridserve.tools.bench.engine import generate
from hybridserve.tools.presets import model_or_preset
from hybridserve.utils.console import log
from scripts.timing import Cost, enough_rounds, in_turns, new_prompt

REPLY_TOKENS = 4
HIT_ROUNDS, LOOKUP_ROUNDS = 3, 200
ROOMY = 10**12

_rng = random.Random(0)


def serve_and_flush(llm: LLM) -> None:
    generate(llm, [new_prompt(CHUNK)], REPLY_TOKENS)
    llm.reset_prefix_cache()  # waits for the writes, so none falls in the other engine's time


def report_write_through(plain: LLM, tiered: LLM, rounds: int) -> None:
    log.info("Timing new prompts, with tiers and without.")
    times = in_turns(lambda: serve_and_flush(plain), lambda: serve_and_flush(tiered), rounds)
    print(f"Writing through costs {Cost.of(times)}")


def first_token_seconds(llm: LLM, prompt: list[int], tier: str | None) -> float:
    start = time.perf_counter()
    (output,) = generate(llm, [prompt], 1)
    elapsed = time.perf_counter() - start
    if tier and (output.cache.tier, output.num_cached_tokens) != (tier, len(prompt) - 1):
        raise SystemExit(f"That was no whole hit from the {tier} tier: {output.cache}")
    return elapsed


def drop_from_page_cache(folder: Path) -> None:
    for path in folder.rglob("*.entry"):
        with path.open("rb") as file:
            os.fsync(file.fileno())  # a page that is not yet on the disk would stay
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def hit_seconds(llm: LLM, prompt: list[int], folder: Path) -> dict[str, float]:
    device = first_token_seconds(llm, prompt, "device")
    llm.reset_prefix_cache()
    host = first_token_seconds(llm, prompt, "host")
    llm.reset_prefix_cache()
    llm._thread.call(llm._engine.tiers.host.clear).result()
    drop_from_page_cache(folder)
    return {"device": device, "host": host, "disk": first_token_seconds(llm, prompt, "storage")}


def report_first_tokens(llm: LLM, context: int, folder: Path) -> None:
    log.info(f"Timing a first token after {context:,} tokens.")
    prompt = new_prompt(context)
    cold = first_token_seconds(llm, prompt, None)
    print(f"{'First token, cold':<32}{1000 * cold:10,.0f} ms")
    _compiling, *rounds = [hit_seconds(llm, prompt, folder) for _ in range(1 + HIT_ROUNDS)]
    for tier in rounds[0]:
        hit = statistics.median(times[tier] for times in rounds)
        print(f"{f'First token, {tier}':<32}{1000 * hit:10,.0f} ms, {cold / hit:.1f} times shorter")


def lookup_among(entries: int, prompt: list[int], folder: Path | None) -> Callable[[], None]:
    """Returns a function that hashes the prompt and finds its hit, in `folder` or else in host memory."""
    prefix_of, end = functools.partial(Prefix, [b"target"], Namespace(), prompt), len(prompt) - 1
    prefix = prefix_of()
    pieces = [*map(prefix.chunk, range(0, end - CHUNK + 1, CHUNK)), *(prefix.marker(s, end) for s in STRIDES)]
    keys = [item.key for piece in pieces for item in piece]
    keys += [_rng.randbytes(32).hex() for _ in range(entries - len(keys))]
    host, store = HostTier(ROOMY), folder and open_store(str(folder), size=ROOMY, timeout=60)
    for key in keys:
        if store:
            store.put(key, b"")
        else:
            host.add(key, FLAG)
    has = store.has if store else lambda keys: [key in host.entries for key in keys]

    def look_up() -> None:
        found = find(prefix_of(), Need(0, 0, end), lambda items: has([i.key for i in items]), stateless=False)
        if not (found and found.end == end):
            raise SystemExit("The lookup missed.")

    return look_up


def report_lookups(context: int, entries: int, folder: Path) -> None:
    log.info(f"Timing a lookup among {entries:,} entries, and among ten times as many.")
    prompt = new_prompt(context)
    for tier in "host", "folder":
        few, many = (
            lookup_among(count, prompt, folder / str(count) if tier == "folder" else None)
            for count in (entries, 10 * entries)
        )
        small, large = map(statistics.median, zip(*in_turns(few, many, LOOKUP_ROUNDS), strict=True))
        print(
            f"{f'Lookup, {tier}':<32}{1000 * small:10.3f} ms, and {1000 * large:.3f} ms "
            f"({large / small:.2f}x) at ten times the entries"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="qwen3.5-0.8b")
    parser.add_argument("--context", type=int, default=4096)
    parser.add_argument("--rounds", type=enough_rounds, default=61, help="of writing through")
    parser.add_argument("--entries", type=int, default=3000, help="in the smaller store")
    parser.add_argument("--cache-bytes", type=int, default=512 << 20)
    parser.add_argument("--disk", default="/var/tmp", help="a folder on the disk to time, so not a tmpfs")
    args = parser.parse_args()

    with (
        tempfile.TemporaryDirectory(dir=args.disk) as scratch,
        model_or_preset(args.model) as (source, overrides),
    ):
        folder = Path(scratch, "store")
        options = {
            "max_num_seqs": 1,
            "max_num_batched_tokens": CHUNK,
            "kv_cache_memory_bytes": args.cache_bytes,
            **overrides,
        }
        with LLM(source, **options, enable_hierarchical_cache=True, hicache_storage=folder) as tiered:
            with LLM(source, **options) as plain:
                report_write_through(plain, tiered, args.rounds)
            report_first_tokens(tiered, args.context, folder)
        report_lookups(args.context, args.entries, Path(scratch))


if __name__ == "__main__":
    main()
