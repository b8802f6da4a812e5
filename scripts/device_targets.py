"""The stages of `scripts/check-device` that print speeds beside their targets, which are for one H100.

A missed target fails no stage. A CPU runs the same code on far less work, and its figures mean nothing.
"""

import contextlib
import random
import time
from collections.abc import Iterator
from typing import Any

import jax

from hybridserve import LLM
from hybridserve.models.families import read_config
from hybridserve.models.weights import weight_bytes
from hybridserve.options import EngineOptions
from hybridserve.pallas_kernels.common import examples
from hybridserve.pallas_kernels.common.dispatch import choose_kernels
from hybridserve.setup.model import abstract_model
from hybridserve.tools.bench import engine
from hybridserve.tools.presets import PRESETS, model_or_preset
from hybridserve.tools.reporting import table
from scripts import kernel_timing
from scripts.device_turns import wait_until_alone


def kernel_targets() -> bool:
    batch, context = (4, 256) if _on_cpu() else (64, 8192)
    ops = abstract_model(read_config(PRESETS["qwen3.5-4b"]), EngineOptions()).ops()
    kernels = choose_kernels(ops, "auto", jax.local_devices()[0], verify=lambda *_: None)
    choices = {choice.op.name: choice for choice in kernels.choices}
    cases = {
        f"State update, batch {batch}": (choices["recurrent_decode"], examples.decodes(*[context] * batch)),
        f"Attention, {batch // 2} decodes at {context:,} tokens": (
            choices["paged_attention"],
            examples.decodes(*[context] * (batch // 2)),
        ),
        f"Delta rule prefill, {context:,} tokens": (choices["recurrent_prefill"], examples.prefill(context)),
    }
    timers = {
        label: kernel_timing.timers(choice.op, [choice.backend], choice.shape, scenario)[0]
        for label, (choice, scenario) in cases.items()
    }
    wait_until_alone()
    bandwidth, profiles, rows = _copy_bandwidth(), {label: timer() for label, timer in timers.items()}, []
    for label, (choice, scenario) in cases.items():
        seconds = sum(profiles[label].values())
        share = choice.op.work(choice.shape, scenario).bytes / seconds / bandwidth
        if choice.op.name == "recurrent_prefill":
            rows.append((label, f"{1e3 * seconds:.3f} ms", "0.28 ms", seconds <= 28e-5))
        else:
            rows.append((label, f"{share:.0%} of {bandwidth / 1e9:,.0f} GB/s", "85%", share >= 0.85))
    _report(*rows)
    print()
    for label, profile in profiles.items():
        print(f"- {label}: {_longest(profile)}")
    return True


def decode_target() -> bool:
    prompt = list(engine.TOKEN_IDS[:16])
    options = {"max_num_seqs": 1, "max_num_batched_tokens": 16, "kv_cache_memory_bytes": 1 << 29}
    with _engine("qwen3.5-4b", max_model_len=512, **options) as (name, llm):
        seconds = engine.decode_step_seconds(llm, [prompt], steps=128, repeats=3)
        share = weight_bytes(llm._engine.executor.model) / _copy_bandwidth() / seconds
    measured = f"{1 / seconds:,.0f} tokens/s, {share:.0%} of the weights' roofline"
    return _report((f"{name}, decode at batch 1", measured, "80%", share >= 0.8))


def throughput_target() -> bool:
    requests, prompt, reply = (8, 32, 8) if _on_cpu() else (768, 1024, 128)
    rng, options = random.Random(0), {"max_num_seqs": 4, "max_num_batched_tokens": 16} if _on_cpu() else {}
    with _engine("qwen3.5-9b", max_model_len=prompt + reply, **options) as (name, llm):
        for count in requests // 4, requests:  # the first run is a warm-up
            prompts = [rng.choices(engine.TOKEN_IDS, k=prompt) for _ in range(count)]
            start = time.perf_counter()
            engine.generate(llm, prompts, reply)
            rate = count * (prompt + reply) / (time.perf_counter() - start)
    label = f"{name}, {requests} requests of {prompt:,} in and {reply} out"
    return _report((label, f"{rate:,.0f} tokens/s in all", "36,000", rate >= 36_000))


def _on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def _copy_bandwidth() -> float:
    return kernel_timing.measure_peak(1024 if _on_cpu() else 8192).bytes_per_second


@contextlib.contextmanager
def _engine(preset: str, **options: Any) -> Iterator[tuple[str, LLM]]:
    name = "demo" if _on_cpu() else preset
    with model_or_preset(name) as (source, overrides), LLM(source, **options, **overrides) as llm:
        wait_until_alone()
        yield name, llm


def _longest(profile: dict[str, float], count: int = 2) -> str:
    named, rest = list(profile.items())[:count], list(profile.values())[count:]
    parts = named + [(f"{len(rest)} other kernels", sum(rest))] * bool(rest)
    return ", ".join(f"{1e6 * seconds:,.0f} us in {name}" for name, seconds in parts)


def _report(*rows: tuple[str, str, str, bool]) -> bool:
    header = "Work", f"Measured on {jax.local_devices()[0].device_kind}", "Target on an H100", "Result"
    verdicts = ["no verdict on a CPU"] * 2 if _on_cpu() else ["MISSED", "met"]
    print(table(header, [(*cells, verdicts[met]) for *cells, met in rows]))
    return True
