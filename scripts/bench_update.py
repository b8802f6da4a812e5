"""Measures `update_weights` beside a plain copy of the weights, and the memory that sleeping frees.

    python -m scripts.bench_update [--preset qwen3.5-0.8b] [--rounds 3]

The weights are random, and the new ones are JAX arrays on the engine's first device. A CPU's peak is that of
the process's resident set, so there it needs Linux. The exit status is 1 if a target is missed.
"""

import argparse
import gc
import json
import re
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp

from hybridserve import LLM
from hybridserve.tools.presets import PRESETS
from hybridserve.utils.console import size
from scripts.timing import in_turns, seconds

MOST_COPIES, MOST_TENSORS, MOST_ASLEEP = 3, 2, 0.05


def array_bytes() -> int:
    gc.collect()
    return sum(array.nbytes for array in jax.live_arrays() if not array.is_deleted())


def peak_growth(work: Callable[[], object]) -> int:
    """On an accelerator the peak cannot be reset, so an earlier, higher one would count too."""
    if before := jax.devices()[0].memory_stats():
        work()
        return jax.devices()[0].memory_stats()["peak_bytes_in_use"] - before["bytes_in_use"]

    def resident(field: str) -> int:
        return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    start = resident("VmRSS")
    work()
    return resident("VmHWM") - start


def measure(llm: LLM, rounds: int) -> bool:
    awake = array_bytes()
    arrays = {name: jnp.full(spec.shape, 0.01, spec.dtype) for name, spec in llm.weight_specs().items()}
    jax.block_until_ready(arrays)
    given, largest = sum(x.nbytes for x in arrays.values()), max(x.nbytes for x in arrays.values())
    print(f"On {jax.devices()[0].device_kind}: {len(arrays)} tensors of {size(given)}, up to {size(largest)}")

    def update() -> None:
        llm.update_weights(arrays)

    first: list[float] = []
    growth = max(peak_growth(lambda: first.append(seconds(update))), peak_growth(update))
    times = in_turns(lambda: jax.block_until_ready([jnp.copy(x) for x in arrays.values()]), update, rounds)
    copy, updating = map(statistics.median, zip(*times, strict=True))
    print(
        f"A copy takes {1e3 * copy:,.0f} ms, an update {1e3 * updating:,.0f} ms: {updating / copy:.2f} times"
    )
    print(f"The first update, which compiles its copies, takes {first[0]:.1f} s")
    print(
        f"An update's peak is {size(growth)} above the engine's: {growth / largest:.2f} of the largest tensor"
    )

    asleep = seconds(llm.sleep)
    held = array_bytes() - given
    print(f"Asleep, it holds {held:,} of its {awake:,} bytes of arrays: {held / awake:.2%}")
    print(f"Sleeping takes {asleep:.2f} s, and waking {seconds(llm.wake_up):.2f} s")
    return updating <= MOST_COPIES * copy and growth <= MOST_TENSORS * largest and held < MOST_ASLEEP * awake


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--preset", choices=PRESETS, default="qwen3.5-0.8b")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    limits = {"max_num_seqs": 1, "max_num_batched_tokens": 16, "max_model_len": 512}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(PRESETS[args.preset]))
        with LLM(folder, load_format="dummy", kv_cache_memory_bytes=1 << 30, **limits) as llm:
            llm._finish_compiling()
            return 0 if measure(llm, args.rounds) else 1


if __name__ == "__main__":
    sys.exit(main())
