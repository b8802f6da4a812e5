"""Starts a server on the demo model with MTP, and loads it with good, bad and abandoned requests.

Usage: python -m scripts.load_server [OPTIONS] [-- FLAGS FOR THE SERVER]

It exits with 1 unless there is no 5xx, each answer equals the cold one, each malformed request is refused
in its protocol's shape, the gauges return to zero and the server's memory is level. The requests go to every
route that generates: chat, completions, messages and responses.
"""

import argparse
import asyncio
import contextlib
import random
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import aiohttp

from hybridserve import LLM
from hybridserve.utils.console import log
from scripts.load.cases import ColdCase, cold_answers, make_cases
from scripts.load.clients import Clients
from scripts.load.process import resident_bytes, started
from scripts.load.trial import Check, run_trial

MODEL = "demo"
SERVE = [
    *(MODEL, "--dtype=float32", '--speculative-config={"method": "mtp"}'),
    # Few request slots keep requests queueing. Small steps leave few programs to compile.
    *("--max-num-seqs=16", "--max-num-batched-tokens=64"),
    f"--max-stored-response-bytes={2 << 20}",  # so that the warm-up fills the store
]
SMALL_CACHE = [f"--kv-cache-memory-bytes={16 << 20}"]
"""It keeps prefixes being evicted."""
PRESSURE = [f"--kv-cache-memory-bytes={1 << 20}", "--block-size=8", "--hicache-size=0.004"]
"""The running requests do not fit this cache, and the host tier holds few of their prefixes."""
FAULTS_SHOWN = 10


def cold_cases(count: int, rng: random.Random) -> list[ColdCase]:
    with LLM(
        MODEL, dtype="float32", enable_prefix_caching=False, max_num_seqs=1, max_num_batched_tokens=64
    ) as llm:
        log.info("Computing the cold answers.")
        return cold_answers(llm, make_cases(count, rng), rng)


def stop(server: subprocess.Popen[bytes], messages: Path) -> Check:
    server.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        server.wait(30)
    code, tracebacks = server.returncode, messages.read_text().count("Traceback")
    ending = "still running 30 s" if code is None else f"exit code {code}"
    return Check("Server", code == 0 and not tracebacks, f"{ending} after SIGTERM, {tracebacks} tracebacks")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--warm-up", type=int, default=500, help="requests before memory is watched")
    parser.add_argument("--distinct", type=int, default=136, help="different good requests to draw from")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--pressure", action="store_true", help="force preemptions, and use both tiers")
    parser.add_argument("server_flags", nargs="*")
    args = parser.parse_args()
    if args.requests < 10 or args.clients < 1 or args.distinct < 1 or args.warm_up < 0:
        parser.error("There must be at least 10 requests, one client and one distinct request.")

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is not left behind
    rng = random.Random(args.seed)
    cold = cold_cases(args.distinct, rng)
    with tempfile.TemporaryDirectory() as folder:
        messages = Path(folder, "messages.txt")
        cache = [*PRESSURE, f"--hicache-storage={folder}/store"] if args.pressure else SMALL_CACHE
        with started([*SERVE, *cache, *args.server_flags], messages) as (server, url):
            clients = Clients(url, MODEL, cold, rng)
            trial = run_trial(
                clients,
                args.requests,
                args.warm_up,
                args.clients,
                lambda: resident_bytes(server),
                pressure=args.pressure,
            )
            try:
                checks = [*asyncio.run(trial), stop(server, messages)]
            except (aiohttp.ClientError, TimeoutError, subprocess.CalledProcessError) as error:
                checks = [Check("Server", False, f"stopped answering: {error!r}")]
        if not checks[-1].passed:
            print(f"The server's last messages:\n{messages.read_text()[-6000:]}")
    print(*clients.tally.faults[:FAULTS_SHOWN], *checks, sep="\n")
    sys.exit(0 if all(check.passed for check in checks) else 1)


if __name__ == "__main__":
    main()
