"""The stages that time whole models: beside their targets, and step by step beside their floors.

A missed target fails no stage.
"""

import functools
import random
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from hybridserve import LLM, SamplingParams
from hybridserve.models.weights import weight_bytes
from hybridserve.runner.compiler import Compiler
from hybridserve.runner.state import DeviceState
from hybridserve.setup.devices import memory_of
from hybridserve.setup.model import abstract_model
from hybridserve.tools.bench import engine
from hybridserve.tools.reporting import table
from scripts.device import steps, subjects, timers
from scripts.device.floor import Floor
from scripts.device.machine import Job, Machine, job
from scripts.device.processes import alone
from scripts.device.steps import Step
from scripts.device.subjects import Subject
from scripts.device.worker import run_jobs
from tests.recorded import ids

_LISTED_KERNELS = 14
_ONE_REQUEST = {
    "max_num_seqs": 1,
    "max_num_batched_tokens": 16,
    "max_model_len": 512,
    "kv_cache_memory_bytes": 1 << 29,
}


class Load(NamedTuple):
    """Requests that are all sent at once, and the tokens a second, in and out together, that are wanted."""

    requests: int
    prompt: int
    reply: int
    target: str

    def rate(self, llm: LLM, vocabulary: int, spread: float, seed: int) -> float:
        """Lengths are uniform within `spread` of their mean."""
        rng = random.Random(seed)
        prompts, replies = (
            [round(mean * rng.uniform(1 - spread, 1 + spread)) for _ in range(self.requests)]
            for mean in (self.prompt, self.reply)
        )
        sent = [ids(rng.choices(range(vocabulary), k=length)) for length in prompts]
        params = [SamplingParams(temperature=0, max_tokens=length, ignore_eos=True) for length in replies]
        with alone():
            start = time.perf_counter()
            outputs = llm.generate(sent, params, use_tqdm=False)
            seconds = time.perf_counter() - start
        return (sum(prompts) + sum(len(output.outputs[0].token_ids) for output in outputs)) / seconds


def decode(machine: Machine) -> Iterator[Job]:
    subject = subjects.preset(machine, subjects.SMALL, **_ONE_REQUEST)
    yield job(subject.name, _decode, machine, subject)


def _decode(machine: Machine, subject: Subject) -> None:
    # The steps need more rows than that engine has, so they get a cache of their own beside its weights.
    wanted, wide = steps.usual_steps(machine, 1, 64), subjects.preset(machine, subjects.SMALL)
    if machine.absent:
        subject.shallow(4).compile_engine(machine)
        _compile_steps(machine, wide, wanted)
        return
    peak, compiler = timers.measure_peak(machine), Compiler(steps.model_and_shapes(machine, wide, wanted)[1])
    with subject.engine() as llm:
        executor, seconds = llm._engine.executor, _decode_seconds(machine, llm)
        share = weight_bytes(executor.model) / peak.bytes_per_second / seconds
        print(f"- On {machine.device.device_kind}, which reaches {peak}.")
        print(f"- Decode at batch 1: {1 / seconds:,.0f} tokens/s, or {share:.0%} of the weights' roofline.")
        print("  The target is 80%.")
        state = steps.new_state(compiler.shapes, executor.runner.state.model)
        _go_on(llm, [job(str(s), _time_step, machine, wide, compiler, state, s) for s in wanted])


def _decode_seconds(machine: Machine, llm: LLM) -> float:
    llm.warm_up()
    with alone():
        return engine.decode_step_seconds(
            llm, [list(engine.TOKEN_IDS[:16])], 8 if machine.tiny else 128, repeats=3
        )


def four_bit_decode(machine: Machine) -> Iterator[Job]:
    yield job(subjects.LARGE_INT4, _four_bit_decode, machine)


def _four_bit_decode(machine: Machine) -> None:
    """Where the bfloat16 model does not fit, the time to read its weights stands in for it."""
    plain, packed = (
        subjects.preset(machine, name, **_ONE_REQUEST) for name in (subjects.LARGE, subjects.LARGE_INT4)
    )
    if machine.absent:
        packed.shallow(4).compile_engine(machine)
        return
    peak, nbytes = timers.measure_peak(machine), weight_bytes(abstract_model(plain.config, plain.options))
    with packed.engine() as llm:
        ours = _decode_seconds(machine, llm)
        print(f"- In four bits: {1 / ours:,.0f} tokens/s at batch 1 ({subjects.backends_of(llm)}).")
    if (found := memory_of(machine.device)) and found.limit - found.in_use < 1.1 * nbytes:
        theirs, source = nbytes / peak.bytes_per_second, "at its roofline, since it does not fit"
    else:
        with plain.engine() as llm:
            theirs, source = _decode_seconds(machine, llm), "measured"
    print(f"- In bfloat16: {1 / theirs:,.0f} tokens/s, {source}.")
    print(f"- Four bits are {theirs / ours:.2f} times as fast. The target is 2.")


def dense_throughput(machine: Machine) -> Iterator[Job]:
    yield job(subjects.DENSE, _throughput, machine, subjects.DENSE, "38,000 on an H100")


def expert_throughput(machine: Machine) -> Iterator[Job]:
    yield job(subjects.EXPERTS, _throughput, machine, subjects.EXPERTS, "55,000 on an H200")


def _throughput(machine: Machine, name: str, target: str) -> None:
    load = Load(6, 16, 4, target) if machine.tiny else Load(768, 1024, 128, target)
    subject, wanted = subjects.preset(machine, name, max_model_len=2048), steps.usual_steps(machine, 256, 1)
    if machine.absent:
        subject.shallow(4).compile_engine(machine)
        _compile_steps(machine, subject, wanted)
        return
    peak, start = timers.measure_peak(machine), time.perf_counter()
    print(f"- On {machine.device.device_kind}, which reaches {peak}.")
    with subject.engine() as llm:
        runner = llm._engine.executor.runner
        llm.generate(ids([1, 2, 3]), SamplingParams(max_tokens=2), use_tqdm=False)
        print(f"- The first request is answered after {time.perf_counter() - start:.0f} s.")
        llm.warm_up()
        programs = runner.compiler.compilations
        print(f"- All {programs} programs are ready after {time.perf_counter() - start:.0f} s.")

        rate = functools.partial(Load.rate, llm=llm, vocabulary=subject.config.vocab_size)
        rate(
            load._replace(requests=load.requests // 3, reply=load.reply // 2), spread=0.5, seed=0
        )  # warms up
        jobs = [
            job("even lengths", _time_load, load, rate, 0),
            job("varied lengths", _time_load, load, rate, 0.5),
        ]
        # These overwrite the engine's cache, so it serves nothing after them.
        jobs += [job(str(s), _time_step, machine, subject, runner.compiler, runner.state, s) for s in wanted]
        _go_on(llm, [*jobs, job("the samplers", _time_samplers, runner.compiler, runner.state)])


def _go_on(llm: LLM, jobs: list[Job]) -> None:
    """Runs jobs that share an engine. One that fails does not stop the others."""
    if not run_jobs([job("the back ends", lambda: print(f"- {subjects.backends_of(llm)}")), *jobs]):
        raise AssertionError("some of its jobs failed")


def _time_load(load: Load, rate: Callable[..., float], spread: float) -> None:
    measured, lengths = rate(load, spread=spread, seed=1 + bool(spread)), ", varied by half" * bool(spread)
    print(f"- {load.requests} requests of {load.prompt:,} in and {load.reply} out{lengths}: ", end="")
    print(f"{measured:,.0f} tokens/s in all. The target is {load.target}.")


def _compile_steps(machine: Machine, subject: Subject, wanted: list[Step]) -> None:
    compiler = Compiler(steps.model_and_shapes(machine, subject.shallow(4), wanted)[1])
    for step in wanted:
        compiler.program("forward", *step.bucket(compiler.shapes.buckets).variant)
        _floor_of(machine, subject, compiler, step)


def _floor_of(machine: Machine, subject: Subject, compiler: Compiler, step: Step) -> Floor:
    tokens = step.bucket(compiler.shapes.buckets).tokens
    return Floor(machine, compiler.shapes, tokens, subject.settings.get("num_experts_per_tok", 1))


def _time_step(
    machine: Machine, subject: Subject, compiler: Compiler, state: DeviceState, step: Step
) -> None:
    compiled = compiler.program("forward", *step.bucket(compiler.shapes.buckets).variant)
    floor, peak = _floor_of(machine, subject, compiler, step), timers.measure_peak(machine)
    launch = steps.forward(state, compiler.shapes, step, compiled)
    calls = 30 if step.decodes and not machine.tiny else 3
    with alone():
        seconds, host = (
            min(timers.seconds_per_call(launch, calls) for _ in range(2)),
            timers.host_seconds(launch, 5),
        )
        print(f"\n### The forward pass of a {step}\n")
        print(f"- With no profiler it takes {1e3 * seconds:.2f} ms, and its launch {1e3 * host:.2f} ms.")
        least = floor.seconds(state.model, peak)
        estimate = ", with experts and FP8 at their rooflines" * floor.is_estimated
        print(f"- Its matmuls alone take {1e3 * least:.2f} ms{estimate}: {least / seconds:.0%} of it.")
        kernels = timers.by_kernel(launch, min(calls, 5))
    listed, rest = list(kernels.items())[:_LISTED_KERNELS], list(kernels.values())[_LISTED_KERNELS:]
    sums = {f"{len(rest)} others": rest, "All": list(kernels.values())}
    listed += [(name, timers.KernelTime(*np.sum(some, axis=0))) for name, some in sums.items() if some]
    rows = [(name[:70], f"{time.launches:.0f}", f"{1e3 * time.seconds:.3f}") for name, time in listed]
    print(f"\n{table(['Kernel, profiled with command buffers on', 'Launches', 'ms'], rows)}")


def _time_samplers(compiler: Compiler, state: DeviceState) -> None:
    shapes, rows = compiler.shapes, []
    for count, kind in shapes.buckets.samplers():
        masks = jax.device_put(np.full(shapes.mask_shape(count), -1, np.int32), shapes.by_rank)
        launch = steps.launcher(state, "sample", compiler.program("sample", count, kind), masks)
        with alone():
            times = timers.seconds_per_call(launch, 10), timers.host_seconds(launch)
        rows.append((kind.name, count, *(f"{1e3 * seconds:.2f}" for seconds in times)))
    print(f"\n### The head and the sampler\n\n{table(['Sampler', 'Rows', 'ms', 'Launch, ms'], rows)}")
