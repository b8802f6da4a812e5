"""The stages of `scripts/check-device`. Each prints Markdown and returns whether all was right.

Usage: python -m scripts.device_checks STAGE
"""

import json
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from hybridserve import LLM, SamplingParams
from hybridserve.models.families import read_config
from hybridserve.options import DEFAULT_UTILIZATION, EngineOptions
from hybridserve.pallas_kernels import (
    grouped_matmul,
    latent_attention,
    recurrent_decode,
    recurrent_prefill,
    recurrent_verify,
)
from hybridserve.pallas_kernels.common.check import TOLERANCE, compare
from hybridserve.pallas_kernels.common.dispatch import KernelChoice, Use, choose_kernels
from hybridserve.pallas_kernels.common.examples import Scenario
from hybridserve.pallas_kernels.common.op import Backend
from hybridserve.pallas_kernels.common.shapes import LatentShape, MatmulShape, RecurrentShape, Rule
from hybridserve.setup.devices import claim_device
from hybridserve.setup.model import abstract_model
from hybridserve.tools.bench import engine
from hybridserve.tools.presets import PRESETS, model_or_preset
from hybridserve.tools.reporting import describe_machine
from scripts import device_targets, kernel_timing
from scripts.device_turns import wait_until_alone
from tests import recorded
from tests.pallas_kernels.cases import SCENARIOS

DEVICE = claim_device(DEFAULT_UTILIZATION)
ON_CPU = DEVICE.platform == "cpu"
SMALL_ENGINE = {"max_num_seqs": 1, "max_num_batched_tokens": 16, "max_model_len": 512}
_ENGINE_FOR_SPEED = {
    "max_num_seqs": 32,
    "max_num_batched_tokens": 1024,
    "max_model_len": 2048,
    "kv_cache_memory_bytes": 4 << 30,
}
MTP = {"method": "mtp"}
_RULES: dict[Rule, tuple[int, int, int, int]] = {"kda": (8, 8, 128, 128), "mamba2": (2, 16, 128, 64)}
MATMULS = (  # one device's share of Qwen3.5-397B-A17B among 8
    MatmulShape(512, 256, 4096, "bfloat16", "float8_e4m3fn", (128, 128)),
    MatmulShape(512, 4096, 128, "bfloat16", "bfloat16", None),
    MatmulShape(1, 2560, 4096, "bfloat16", "int8", (128, 128)),
)
OTHER_FAMILIES: list[Use] = [  # one device's share of Kimi Linear and of Nemotron 3 Nano among 4
    (latent_attention.OP, LatentShape(8, 512, 64, 16, "bfloat16", "bfloat16")),
    *(
        (op, RecurrentShape(*sizes, "bfloat16", window, rule=rule))
        for rule, sizes in _RULES.items()
        for op, window in ((recurrent_decode.OP, 1), (recurrent_prefill.OP, 1), (recurrent_verify.OP, 2))
    ),
]


def _row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|")


def _header(*cells: str) -> None:
    _row(*cells)
    _row(*["---"] * len(cells))


def _choices() -> tuple[KernelChoice, ...]:
    """The back end that would serve each op at Qwen3.5-4B's shapes, with no drafts and one, and the rest."""
    config = read_config(PRESETS["qwen3.5-4b"])
    plain, drafting = (abstract_model(config, EngineOptions(speculative_config=c)).ops() for c in (None, MTP))
    uses = plain + [(op, shape) for op, shape in drafting if "window" in op.serves and shape.window > 1]
    uses += [(grouped_matmul.OP, shape) for shape in MATMULS] + OTHER_FAMILIES
    return choose_kernels(uses, "auto", DEVICE, verify=lambda *_: None).choices


def _label(choice: KernelChoice) -> str:
    if choice.op is grouped_matmul.OP:
        return f"{choice.op.name}, {choice.shape}"
    rule = f", {choice.shape.rule}" if isinstance(choice.shape, RecurrentShape) else ""
    return choice.op.name + rule + ", k=1" * (choice.shape.window > 1)


def kernels() -> bool:
    names = (
        ("mixed",)
        if ON_CPU
        else ("decodes", "mixed", "one_long_decode", "several_chunks", "poisoned_neighbours")
    )
    cases = [
        (choice, name)
        for choice in _choices()
        for name in names
        if choice.op.applies_to(choice.shape, SCENARIOS[name])
    ]
    print("\n".join(f"    {line}" for line in describe_machine()))
    print("\nAt Qwen3.5-4B's shapes, or those given, in bfloat16, against the references.\n")
    _header("Op", "Back end", "Batch", "Error", "Allowed", "Result")
    passed = True
    with ThreadPoolExecutor(1 if ON_CPU else 8) as pool:  # the time goes into compiling
        results = pool.map(
            lambda case: compare(case[0].op, case[0].backend, case[0].shape, SCENARIOS[case[1]]), cases
        )
        for (choice, name), result in zip(cases, results, strict=True):
            backend = f"{choice.backend} ({choice.reason})" if choice.reason else choice.backend
            verdict = "ok" if result.passed else "FAILED"
            _row(_label(choice), backend, name, f"{result.error:.1e}", result.tolerance, verdict)
            passed &= result.passed
    return passed


def parity() -> bool:
    for name, drafter in (("recall", None), ("llama", None), ("qwen3_5", MTP)):
        options = SMALL_ENGINE | {"speculative_config": drafter, "kv_cache_memory_bytes": 32 << 20}
        with LLM(recorded.MODELS[name], dtype="float32", **options) as llm:
            cases, label = recorded.cases(name)[:7], name + " with MTP" * bool(drafter)
            recorded.replay(llm, cases)
            reused = sum(output.num_cached_tokens for output in recorded.replay(llm, cases))
            print(f"- {label} in float32 equals transformers, cold and with {reused} tokens reused")
            print(f"  ({_backends(llm)})")
    return True


def kernels_in_a_step() -> bool:
    """Tiny float32 models use few of a chip's kernels, so four real-sized layers run on all of them."""
    if ON_CPU:
        print("A CPU runs the XLA forms, so there is nothing to compare them with.")
        return True
    config = PRESETS["qwen3.5-0.8b"] | {"num_hidden_layers": 4, "vocab_size": 4096, "layer_types": None}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        ours, xla = (_logprobs_along_a_reply(folder, kernels) for kernels in ("auto", "xla"))
    error, allowed = np.abs(ours - xla).max() / np.ptp(xla), TOLERANCE["bfloat16"]
    print(f"- logprobs differ from the XLA forms' by {error:.1e} of their range; {allowed} is allowed")
    return bool(error <= allowed)


def _logprobs_along_a_reply(folder: str, kernels: str) -> np.ndarray:
    """A bias forces the same reply, so that rounding cannot send the two runs different ways."""
    params = SamplingParams(temperature=0, max_tokens=8, logprobs=5, logit_bias={7: 100})
    prompts = [recorded.ids(np.random.default_rng(n).integers(4096, size=n).tolist()) for n in (3, 70, 400)]
    options = SMALL_ENGINE | {"max_num_seqs": 4, "max_num_batched_tokens": 128}
    with LLM(folder, load_format="dummy", kernels=kernels, kv_cache_memory_bytes=1 << 28, **options) as llm:
        print(f"- kernels={kernels} runs on {_backends(llm)}")
        outputs = llm.generate(prompts, params) + llm.generate(prompts, params)
    entries = (entry for output in outputs for entry in output.outputs[0].logprobs or ())
    return np.array([[entry[7].logprob, max(other.logprob for other in entry.values())] for entry in entries])


def _backends(llm: LLM) -> str:
    choices = llm._engine.executor.kernels.choices
    return ", ".join(
        f"{choice.op.name}={choice.backend}" + " (FAILED its check)" * choice.failed_check
        for choice in choices
    )


def kernel_speed() -> bool:
    cases = [
        (choice, label, scenario)
        for choice in _choices()
        for label, scenario in kernel_timing.workloads(choice.op, choice.shape, small=ON_CPU).items()
    ]

    def prepare(case: tuple[KernelChoice, str, Scenario]) -> list[kernel_timing.Timer]:
        choice, _, scenario = case
        backends = list(dict.fromkeys([choice.backend, Backend("xla")]))
        return kernel_timing.timers(choice.op, backends, choice.shape, scenario)

    with ThreadPoolExecutor(1 if ON_CPU else 4) as pool:
        prepared = list(pool.map(prepare, cases))
    wait_until_alone()
    peak = kernel_timing.measure_peak(1024 if ON_CPU else 8192)
    bandwidth, arithmetic = peak.bytes_per_second / 1e9, peak.flops_per_second / 1e12
    print(f"Measured peaks: {bandwidth:,.0f} GB/s and {arithmetic:,.2f} TFLOP/s.\n")
    _header("Op", "Work", "Back end", "ms", "XLA form, ms", "Roofline, ms", "Of roofline")
    for (choice, label, scenario), timers in zip(cases, prepared, strict=True):
        seconds = [sum(timer().values()) for timer in timers]
        least = peak.seconds_for(choice.op.work(choice.shape, scenario))
        times = (f"{1000 * value:.3f}" for value in (seconds[0], seconds[-1], least))
        _row(_label(choice), label, choice.backend, *times, f"{least / seconds[0]:.0%}")
    return True


def engine_speed() -> bool:
    model = "demo" if ON_CPU else "qwen3.5-0.8b"
    workload = engine.BenchWorkload(64, 16, (1,)) if ON_CPU else engine.BenchWorkload(1024, 64, (1, 8, 32))
    options: dict[str, Any] = SMALL_ENGINE if ON_CPU else _ENGINE_FOR_SPEED
    with model_or_preset(model) as (source, overrides), LLM(source, **options, **overrides) as llm:
        wait_until_alone()
        print(f"{model} on {_backends(llm)}\n\n```\n{engine.measure(llm, workload).table()}\n```")
    return True


STAGES: dict[str, Callable[[], bool]] = {
    stage.__name__: stage
    for stage in (
        *(kernels, parity, kernels_in_a_step, kernel_speed, engine_speed),
        *(device_targets.kernel_targets, device_targets.decode_target, device_targets.throughput_target),
    )
}

if __name__ == "__main__":
    sys.exit(not STAGES[sys.argv[1]]())
