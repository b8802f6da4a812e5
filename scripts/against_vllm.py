"""Starts hybridserve's server and then vLLM's on this machine, and loads each with `hybridserve bench`.

Usage: python -m scripts.against_vllm [MODEL]

Both get random weights, so the model's folder, or the hub's cache, needs only its config and tokenizer.
"""

import argparse
import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from typing import Any

from hybridserve.tools.reporting import table

MODEL = "Qwen/Qwen3.5-9B"
OURS = [sys.executable, "-m", "hybridserve"]
START_SECONDS = 900


@contextlib.contextmanager
def serving(program: list[str], model: str, length: int, *flags: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = (
        f"--host 127.0.0.1 --port {port} --load-format dummy --max-model-len {length} --enable-prefix-caching"
    )
    environment = os.environ | {"VLLM_NO_USAGE_STATS": "1"}
    command, url = [*program, "serve", model, *shared.split(), *flags], f"http://127.0.0.1:{port}"
    with subprocess.Popen(command, env=environment, stdout=sys.stderr) as server:
        try:
            deadline = time.monotonic() + START_SECONDS
            while not _is_healthy(url):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"The server did not start: {' '.join(command)}")
                time.sleep(0.5)
            yield url
        finally:
            server.terminate()


def _is_healthy(url: str) -> bool:
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/health", timeout=5):
            return True
    except OSError:
        return False


def bench(url: str, traffic: str, args: argparse.Namespace) -> list[Any]:
    sizes = {"input-len": args.input_len, "prefix-len": args.input_len, "output-len": args.output_len}
    sizes |= {
        "num-requests": args.requests,
        "max-concurrency": args.requests // 4,
        "seed": traffic == "agent",
    }
    flags = [f"--{name}={size:d}" for name, size in sizes.items()]
    run = json.loads(
        subprocess.check_output([*OURS, "bench", "--base-url", url, "--traffic", traffic, "--json", *flags])
    )
    spreads = (run[f"{name}_seconds"] for name in ("first_token", "between_tokens"))
    return [
        f"{run['prompt_tokens_per_second'] + run['output_tokens_per_second']:,.0f}",
        *(f"{1e3 * times['median']:,.1f}, {1e3 * times['p99']:,.1f}" if times else "" for times in spreads),
        "" if run["hit_rate"] is None else f"{run['hit_rate']:.1%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--requests", type=int, default=1024)
    parser.add_argument("--input-len", type=int, default=1024)
    parser.add_argument("--output-len", type=int, default=128)
    parser.add_argument("--max-model-len", type=int, default=8192)
    args = parser.parse_args()
    if not (vllm := shutil.which("vllm")):
        print("There is no `vllm` on PATH, so nothing was compared.")
        return
    rows = []
    for name, program, flags in (
        ("hybridserve", OURS, []),
        ("vLLM", [vllm], ["--enable-prompt-tokens-details"]),
    ):
        with serving(program, args.model, args.max_model_len, *flags) as url:
            rows += [[f"{name}, {traffic}", *bench(url, traffic, args)] for traffic in ("random", "agent")]
    latencies = "First token, ms: median, p99", "Between tokens, ms: median, p99"
    print(table([args.model, "Tokens/s in all", *latencies, "Hit rate"], rows))


if __name__ == "__main__":
    main()
