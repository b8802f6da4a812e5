"""Runs the benchmarks, and writes what they print into docs/reference/performance.md.

Usage: python -m scripts.write_performance_doc [SECTION ...] [--torch-python PATH --llama-cpp BIN_DIR]

All sections take about an hour and a half on two cores, which should be otherwise idle.
"""

import argparse
import datetime
import re
import subprocess
import sys
from pathlib import Path

from scripts.peers.compare import REPOSITORY, cpu_model
from scripts.peers.workload import usable_cores

PAGE = REPOSITORY / "docs" / "reference" / "performance.md"
SECTIONS = {
    "peers": "scripts.peers.compare",
    "cpu-decode": "scripts.bench_cpu_decode",
    "host": "scripts.bench_host",
    "gpu-step": "scripts.inspect_gpu_step",
    "traces": "hybridserve bench --trace all --num-requests 25000",
    "padding": "scripts.bench_padding",
    "caching": "scripts.bench_caching",
    "compile": "scripts.bench_compile",
    "growth": "scripts.bench_growth",
    "parsing": "scripts.bench_parsing",
    "tiers": "scripts.bench_tiers",
    "http": "scripts.bench_http_overhead --seconds 400",
    "hostile": "scripts.bench_hostile",
}


def provenance() -> str:
    """Where and when a figure is measured: the machine, today's date and the commit."""
    info = Path("/proc/cpuinfo")
    extension = " with AVX-512 bfloat16" * (info.exists() and "avx512_bf16" in info.read_text())
    commit = subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], cwd=REPOSITORY, text=True)
    machine = f"{usable_cores()} cores ({cpu_model()}{extension})"
    return f"{machine}, {datetime.date.today()}, commit {commit.strip()}"


def with_section(page: str, name: str, printed: str) -> str:
    body = printed.strip() if "\n| ---" in printed else f"```text\n{printed.strip()}\n```"
    block = f"<!-- {name} -->\n{body}\n\nFrom `python -m {SECTIONS[name]}`, on {provenance()}.\n<!-- end -->"
    page, found = re.subn(rf"<!-- {name} -->.*?<!-- end -->", lambda _: block, page, flags=re.DOTALL)
    if found != 1:
        raise SystemExit(f"{PAGE} has no place for the section {name}.")
    return page


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", choices=SECTIONS)
    parser.add_argument("--torch-python", help="for the peers; see scripts.peers.compare --help")
    parser.add_argument("--llama-cpp")
    args = parser.parse_args()
    names, failed = args.sections or list(SECTIONS), []
    if "peers" in names and not (args.torch_python and args.llama_cpp):
        parser.error(
            "The section `peers` needs --torch-python and --llama-cpp; give them, or name the others."
        )
    for name in names:
        extra = ["--torch-python", args.torch_python, "--llama-cpp", args.llama_cpp] * (name == "peers")
        command = [sys.executable, "-m", *SECTIONS[name].split(), *extra]
        done = subprocess.run(command, cwd=REPOSITORY, stdout=subprocess.PIPE, text=True)
        print(done.stdout)
        if done.stdout.strip():  # a benchmark that fails its own check has still measured its figure
            PAGE.write_text(with_section(PAGE.read_text(), name, done.stdout))
        failed += [name] * bool(done.returncode)
    if failed:
        print(f"These failed: {', '.join(failed)}", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
