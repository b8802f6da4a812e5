"""Times a cold start's compiling, to the first request and to the last program, with no device.

Usage: python -m scripts.bench_compile [4b] [397b] [--tpu]      (needs the `compile` dependency group)
"""

import argparse
import time

import jax

from hybridserve.models.families import read_config
from hybridserve.options import EngineOptions
from hybridserve.runner.background import BackgroundCompiler, wait_for
from hybridserve.tools.plan.chips import CHIPS
from hybridserve.tools.plan.compiled import compiler_for
from hybridserve.tools.plan.fit import make_plan
from hybridserve.tools.presets import PRESETS
from hybridserve.tools.reporting import table

MODELS = {"4b": ("qwen3.5-4b", 1, "h100", "v6e"), "397b": ("qwen3.5-397b-a17b-fp8", 8, "h20", "tpu7x")}
HEADER = "Model", "Programs before serving", "Seconds", "Programs in all", "Seconds", "Seconds of CPU time"


def cold_start(preset: str, devices: int, chip: str) -> list[object]:
    plan = make_plan(read_config(PRESETS[preset]), EngineOptions(tensor_parallel_size=devices), CHIPS[chip])
    compiler, _ = compiler_for(plan)
    background = BackgroundCompiler(compiler)
    start, cpu_start = time.perf_counter(), time.process_time()
    with background.meanwhile():
        pass
    serving = len(background.before_serving), round(time.perf_counter() - start)
    wait_for(background.futures.values())
    seconds = round(time.perf_counter() - start), round(time.process_time() - cpu_start)
    return [f"{preset} for {devices} x {chip}", *serving, compiler.compilations, *seconds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", choices=MODELS)
    parser.add_argument("--tpu", action="store_true")
    args = parser.parse_args()
    jax.config.update("jax_enable_compilation_cache", False)
    cases = [MODELS[name] for name in args.models or MODELS]
    rows = [cold_start(preset, devices, tpu if args.tpu else gpu) for preset, devices, gpu, tpu in cases]
    print(table(HEADER, rows))


if __name__ == "__main__":
    main()
