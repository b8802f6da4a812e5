"""The stages that check answers: each kernel, tiny models against transformers, and real-sized layers."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from hybridserve import LLM, SamplingParams
from hybridserve.models.checkpoint.files import find_checkpoint
from hybridserve.pallas_kernels.common.check import TOLERANCE, compare
from hybridserve.pallas_kernels.common.dispatch import KernelChoice
from hybridserve.pallas_kernels.common.examples import pool_for
from hybridserve.pallas_kernels.common.op import Backend
from hybridserve.tools.reporting import describe_machine
from scripts.device import subjects
from scripts.device.machine import Job, Machine, job, row
from scripts.device.subjects import Subject, backends_of, label_of
from tests import recorded
from tests.pallas_kernels.cases import SCENARIOS

_BATCHES = "mixed", "decodes", "several_chunks", "one_long_decode", "poisoned_neighbours"
_TINY_ENGINE = {"max_num_seqs": 1, "max_num_batched_tokens": 16, "max_model_len": 512}

_QUANTISED_TOLERANCE = 0.1
"""The kernels and the XLA forms round activations or weights differently, which also changes some routes."""


def kernels(machine: Machine) -> Iterator[Job]:
    drafting = subjects.other_uses(machine, speculative_config={"method": "ngram"})
    uses = subjects.qwen_uses(machine) + subjects.other_uses(machine) + drafting
    return _kernel_checks(machine, machine.kernels(uses).choices)


def portable_kernels(machine: Machine) -> Iterator[Job]:
    return _kernel_checks(machine, subjects.portable_choices(machine))


def _kernel_checks(machine: Machine, choices: Sequence[KernelChoice]) -> Iterator[Job]:
    for batch in _BATCHES[: 1 if machine.tiny else None]:
        for choice in choices:
            if choice.op.applies_to(choice.shape, SCENARIOS[batch]):
                yield job(
                    f"{label_of(choice)}, {choice.backend}, {batch}", _check_kernel, machine, choice, batch
                )


def _check_kernel(machine: Machine, choice: KernelChoice, batch: str) -> None:
    op, shape, backend = choice.op, choice.shape, choice.backend
    if machine.absent:
        pool, *inputs = op.example(shape, SCENARIOS[batch].widened(shape.window, op.serves))
        op.implementation(backend).lower(*machine.abstract((pool_for(backend.name, pool), *inputs))).compile()
        with jax.default_matmul_precision("highest"):
            op.implementation(Backend("reference")).lower(*machine.abstract((pool, *inputs))).compile()
        return
    result = compare(op, backend, shape, SCENARIOS[batch])
    served = f"{backend} ({choice.reason})" if choice.reason else backend
    row(label_of(choice), served, batch, f"{result.error:.1e}", result.tolerance)
    if not result.passed:
        raise AssertionError(f"it differs from its reference by {result.error:.1e}")


def parity(machine: Machine) -> Iterator[Job]:
    yield job("the machine", lambda: print(*(f"    {line}" for line in describe_machine()), "", sep="\n"))
    models = ("qwen3_5", {"speculative_config": {"method": "mtp"}}), ("qwen3_5_moe", {}), ("recall", {})
    for name, keywords in models[: 1 if machine.tiny else None]:
        keywords = keywords | _TINY_ENGINE | {"dtype": "float32", "kv_cache_memory_bytes": 32 << 20}
        yield job(name, _check_parity, machine, name, keywords)


def _check_parity(machine: Machine, name: str, keywords: dict[str, Any]) -> None:
    if machine.absent:
        config = Path(find_checkpoint(recorded.MODELS[name], weights=False), "config.json")
        Subject(name, json.loads(config.read_text()), keywords).compile_engine(machine)
        return
    with LLM(recorded.MODELS[name], **keywords) as llm:
        llm._finish_compiling()
        cases, label = recorded.cases(name)[:7], name + " with MTP" * ("speculative_config" in keywords)
        recorded.replay(llm, cases)
        reused = sum(output.num_cached_tokens for output in recorded.replay(llm, cases))
        print(f"- {label} in float32 equals transformers, cold and with {reused} tokens reused")
        print(f"  ({backends_of(llm)})")


def whole_steps(machine: Machine) -> Iterator[Job]:
    """Tiny float32 models use few of a chip's kernels, so four real-sized layers run on all of them."""
    cases = (subjects.SMALL, {}), (subjects.EXPERTS, {}), (subjects.SMALL, subjects.MTP)
    return _step_checks(machine, cases)


def portable_steps(machine: Machine) -> Iterator[Job]:
    *_, int4, nvfp4 = subjects.FOUR_BIT
    mma = {"kernels": "gpu-mma"} if machine.device.platform == "gpu" else {}
    return _step_checks(
        machine, [(int4, {}), (nvfp4, mma | {"kv_cache_dtype": "fp8"}), (subjects.SMALL, mma)]
    )


def _step_checks(machine: Machine, cases: Sequence[tuple[str, dict[str, Any]]]) -> Iterator[Job]:
    limits = {"max_num_seqs": 8, "max_num_batched_tokens": 2048, "max_model_len": 2048}
    for name, keywords in cases[: 1 if machine.tiny else None]:
        subject = subjects.few_layers(machine, name, 4, kv_cache_memory_bytes=1 << 29, **limits, **keywords)
        yield job(subject.name, _check_against_xla, machine, subject)


def _check_against_xla(machine: Machine, subject: Subject) -> None:
    both = subject, subject._replace(keywords=subject.keywords | {"kernels": "xla"})
    if machine.absent:
        for each in both:
            each.compile_engine(machine)
        return
    (ours, backends), (xla, _) = (_logprobs_along_replies(machine, each) for each in both)
    error = np.abs(ours - xla).max() / np.ptp(xla)
    allowed = _QUANTISED_TOLERANCE if subject.config.quantisation else TOLERANCE["bfloat16"]
    print(f"- {subject.name}: logprobs differ from the XLA forms' by {error:.1e} of their range")
    print(f"  ({allowed} is allowed; {backends})")
    if not error <= allowed:
        raise AssertionError("the kernels change its answers")


def _logprobs_along_replies(machine: Machine, subject: Subject) -> tuple[np.ndarray, str]:
    """A bias forces the same reply, so that rounding cannot send the two engines different ways."""
    params = SamplingParams(temperature=0, max_tokens=8, logprobs=5, logit_bias={7: 100}, ignore_eos=True)
    lengths, vocabulary = (3, 20) if machine.tiny else (3, 5, 9, 70, 400, 1500), subject.config.vocab_size
    prompts = [recorded.ids(np.random.default_rng(n).integers(vocabulary, size=n).tolist()) for n in lengths]
    with subject.engine() as llm:
        llm._finish_compiling()  # or every step would run in the largest bucket
        batches = prompts, prompts, prompts[-2:], prompts[-1:]
        outputs = [output for batch in batches for output in llm.generate(batch, params, use_tqdm=False)]
        backends = backends_of(llm)
    entries = (entry for output in outputs for entry in output.outputs[0].logprobs or ())
    pairs = [[entry[7].logprob, max(other.logprob for other in entry.values())] for entry in entries]
    return np.array(pairs), backends
