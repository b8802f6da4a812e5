"""Times a plain streamed request beside each hostile load, and beside as many harmless rows.

Usage: python -m scripts.bench_hostile [CASE ...] [--rounds N] [-- FLAGS FOR THE SERVER]

Each case gets a new server on the demo model. The script prints the medians, and exits with 1 if a hostile
load makes the first token or the rate over 3 times worse, or if a plain request fails.
"""

import argparse
import asyncio
import contextlib
import signal
import statistics
import sys
import tempfile
import uuid
from pathlib import Path
from typing import Any, NamedTuple

from hybridserve.tools.bench.traffic.client import RequestFailedError, connect
from hybridserve.utils.console import log
from scripts.load.hostile import CASES, CONTEXT, MAX_ROWS, MODEL, PROMPT, STORE_TIMEOUT, Case, Target
from scripts.load.process import started

MAX_RATIO = 3
TIMEOUT = 20
"""The seconds that a plain request may take, once its programs are compiled."""
WARM_UP_TIMEOUT = 120
SERVE = [
    *(MODEL, "--dtype=float32", f"--max-model-len={CONTEXT}", f"--max-num-seqs={MAX_ROWS}"),
    *("--max-num-batched-tokens=64", f"--kv-cache-memory-bytes={256 << 20}"),
]
PLAIN = {"max_tokens": 128, "temperature": 1, "seed": 0, "ignore_eos": True, "skip_special_tokens": False}
"""Every token brings text, and so an event to time."""
HEADER = (
    "| Hostile load | First token (ms) | Beside harmless rows | Ratio "
    "| Tokens/s | Beside harmless rows | Ratio |\n|" + " --- |" * 7
)


class Timing(NamedTuple):
    first_token: float
    rate: float


async def plain_body(target: Target) -> dict[str, Any]:
    """Returns a request whose prompt is not on the device. If the server has a store, it is there."""
    body = PLAIN | {"prompt": PROMPT * (20 if target.store else 1), "cache_salt": uuid.uuid4().hex}
    if target.store:
        written = await target.metric("hybridserve:storage_written_bytes_total")
        while (
            await target.metric("hybridserve:storage_written_bytes_total") == written
        ):  # writes pause after a failure
            body["cache_salt"] = uuid.uuid4().hex
            await target.client.stream("completions", body | {"max_tokens": 1})
            async with target.client.session.post(f"{target.url}/reset_prefix_cache", raise_for_status=True):
                pass
    return body


async def time_plain(target: Target, case: Case, hostile: bool, timeout: float) -> Timing:
    """Times one plain request under the load, and again if a program was compiled meanwhile."""
    while True:
        body = await plain_body(target)
        compilations = await target.metric("hybridserve:compilations_total")
        async with case.load(target, hostile):
            try:
                reply = await asyncio.wait_for(target.client.stream("completions", body), timeout)
            except TimeoutError:
                raise RequestFailedError(f"no whole answer in {timeout} s") from None
        await target.wait_for("hybridserve:num_requests_in_flight", lambda replies: replies == 0)
        await target.wait_for("vllm:num_requests_running", lambda replies: replies == 0)
        if target.store and not reply.cached_tokens:
            raise RequestFailedError("its prompt was not read from the store")
        if await target.metric("hybridserve:compilations_total") == compilations:
            rate = (reply.output_tokens - 1) / (reply.last_token - reply.first_token)
            return Timing(reply.first_token, rate)


async def measure(url: str, store: Path | None, case: Case, rounds: int) -> tuple[Timing, Timing]:
    """Returns the medians beside the hostile load and beside its twin, which take turns."""
    async with connect(f"{url}/v1", timeout=WARM_UP_TIMEOUT) as client:
        target = Target(url, client, store)
        await time_plain(target, case, False, WARM_UP_TIMEOUT)
        timings: dict[bool, list[Timing]] = {True: [], False: []}
        for _ in range(rounds):
            for hostile, each in timings.items():
                each.append(await time_plain(target, case, hostile, TIMEOUT))
    beside_hostile, beside_twin = (
        Timing(*map(statistics.median, zip(*each, strict=True))) for each in timings.values()
    )
    return beside_hostile, beside_twin


def run_case(case: Case, rounds: int, flags: list[str]) -> tuple[str, bool]:
    """Returns the case's row of the table, and whether it passed."""
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store") if case.has_store else None
        tiers = [f"--hicache-storage={store}", "--hicache-size=0", f"--hicache-timeout={STORE_TIMEOUT}"]
        with started([*SERVE, *tiers * case.has_store, *flags], Path(folder, "messages.txt")) as (_, url):
            try:
                hostile, twin = asyncio.run(measure(url, store, case, rounds))
            except* RequestFailedError as failures:
                cause = failures.exceptions[0]
            else:
                wait, slowdown = hostile.first_token / twin.first_token, twin.rate / hostile.rate
                waits = f"{1000 * hostile.first_token:,.1f} | {1000 * twin.first_token:,.1f} | {wait:.2f}"
                rates = f"{hostile.rate:,.0f} | {twin.rate:,.0f} | {slowdown:.2f}"
                return f"| {case.description} | {waits} | {rates} |", max(wait, slowdown) <= MAX_RATIO
    return f"| {case.description} | The plain request failed: {cause} |{' |' * 5}", False


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; default: all")
    parser.add_argument("--rounds", type=int, default=7)
    own, flags = sys.argv[1:], []
    with contextlib.suppress(ValueError):
        own, flags = own[: own.index("--")], own[own.index("--") + 1 :]
    args = parser.parse_args(own)
    if args.rounds < 1 or not set(args.cases) <= CASES.keys():
        parser.error(f"There must be at least one round, and the cases are {', '.join(CASES)}.")

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no server is left behind
    print(HEADER, flush=True)
    failed = []
    for name in args.cases or CASES:
        row, passed = run_case(CASES[name], args.rounds, flags)
        print(row, flush=True)
        failed += [name] * (not passed)
    if failed:
        log.error(f"Not within a factor of {MAX_RATIO}: {', '.join(failed)}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
