"""What gets compiled, and that no program's work grows with the pools."""

import os
import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from hybridserve import LLM, SamplingParams
from hybridserve.models.families import read_config
from hybridserve.options import EngineOptions
from hybridserve.pallas_kernels.common.dispatch import choose_kernels
from hybridserve.runner.batch import SamplerKind
from hybridserve.runner.compiler import Compiler
from hybridserve.runner.hosts.lockstep import decoded, encoded
from hybridserve.runner.model_runner import ProgramCall
from hybridserve.runner.program_table import PROGRAMS, Program
from hybridserve.runner.state import Shapes
from hybridserve.setup.devices import mesh_of
from hybridserve.setup.memory import plan_sizes
from hybridserve.setup.model import abstract_model
from hybridserve.setup.startup import open_model
from hybridserve.tools.plan.compiled import largest_programs
from hybridserve.tools.presets import PRESETS
from tests.engines import MAX_REQUESTS, SMALL, random_tokens
from tests.recorded import MODELS, ids

COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"


def planned(name, **options):
    options, device = EngineOptions(**options), jax.devices()[0]
    _, config = open_model(MODELS[name])
    model = abstract_model(config, options)
    return model, plan_sizes(model, config, options, [device]), device


@pytest.mark.parametrize(
    ("model", "speculation"),
    [
        ("llama", None),
        pytest.param("recall", None, marks=[pytest.mark.slow, pytest.mark.exhaustive]),
        pytest.param("recall", {"method": "mtp"}, marks=pytest.mark.slow),
    ],
)
def test_after_warm_up_nothing_compiles(model, speculation):
    compiles = []

    def listen(event, *_, **__):
        compiles.extend([event] * (event == COMPILE_EVENT))

    jax.monitoring.register_event_duration_secs_listener(listen)
    options = SMALL | {"max_num_batched_tokens": 16} if model == "llama" else SMALL  # for fewer buckets
    with LLM(MODELS[model], **options, kv_cache_memory_bytes=16 << 20, speculative_config=speculation) as llm:
        llm.warm_up()
        warm, seen = llm.stats().compilations, len(compiles)
        kinds = [
            {"temperature": 0},
            {"top_p": 0.5, "n": 3},
            {"top_k": 5, "logprobs": 2, "presence_penalty": 1, "stop": "." if model == "recall" else None},
            {"prompt_logprobs": 1, "logit_bias": {5: 1}, "min_tokens": 2},
        ]
        for batch in 1, 1, 1, 1, 2, 3, 9:
            kinds = kinds[1:] + kinds[:1]
            prompts = [ids(random_tokens(1 + 23 * n * batch % 150, n % 2)) for n in range(batch)]
            llm.generate(prompts, [SamplingParams(max_tokens=3 + n, **kinds[n % 4]) for n in range(batch)])
        assert llm.stats().compilations == warm > 0
    jax.monitoring.unregister_event_duration_listener(listen)
    assert len(compiles) == seen > 0


def test_a_program_added_to_the_table_is_warmed_up_planned_and_run(monkeypatch):
    def add_to_seen(seen, upload, *, times):
        return seen + times * upload[0], seen[:, 0]

    for name in list(PROGRAMS):  # only so that warming up is quick
        monkeypatch.delitem(PROGRAMS, name)
    added = Program(
        function=add_to_seen,
        takes=("seen",),
        donates=("seen",),
        upload=lambda shapes, times: (1,),
        static=lambda shapes, times: {"times": times},
        variants=lambda shapes: [(1,), (10,)],
    )
    monkeypatch.setitem(PROGRAMS, "add_to_seen", added)
    with LLM("demo", **SMALL, kv_cache_memory_bytes=1 << 20, data_parallel_size=2) as llm:
        llm.warm_up()
        runner, warm = llm._engine.executor.runner, llm.stats().compilations
        first = runner.state.seen
        for times in 10, 1:  # as another host would get the call
            call = decoded(encoded(ProgramCall("add_to_seen", (times,), np.int32([2, 3]))))
            (before,) = runner.run(call)
        assert before.tolist() == [20] * MAX_REQUESTS + [30] * MAX_REQUESTS
        assert runner.state.seen[-1, 0] == 33 and first.is_deleted()
        assert llm.stats().compilations == warm == 2
        assert largest_programs(runner.shapes) == {"add_to_seen": (10,)}


START = """
import collections, jax, hybridserve
events = collections.Counter()
jax.monitoring.register_event_listener(lambda name, **_: events.update([name.rpartition("/")[2]]))
with hybridserve.LLM("demo", max_num_seqs=1, max_num_batched_tokens=16, max_model_len=64) as llm:
    llm.warm_up()
    llm.generate("Notes:")
print(events["compile_requests_use_cache"], events["cache_hits"])
"""


@pytest.mark.slow
def test_a_second_start_compiles_nothing(tmp_path):
    environment = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    (wanted, _), again = (
        subprocess.check_output(
            [sys.executable, "-c", START], env=environment | {"XDG_CACHE_HOME": str(tmp_path)}
        ).split()
        for _ in range(2)
    )
    assert again == [wanted, wanted] and int(wanted) > 5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype", "speculation"),
    [("recall", "bfloat16", None), ("qwen3_5", "float32", None), ("recall", "bfloat16", {"method": "mtp"})],
)
def test_on_a_cpu_no_program_copies_a_pool(name, dtype, speculation):
    options = SMALL | {"dtype": dtype, "speculative_config": speculation}
    model, sizes, device = planned(name, **options, kv_cache_memory_bytes=4 << 30)
    compiler = Compiler(
        Shapes(
            model, sizes, choose_kernels(model.ops(), "xla", device, None), mesh_of([device], model.layout)
        )
    )
    smallest_pool = min(
        pool.size * pool.dtype.itemsize for pool in jax.tree.leaves(compiler.shapes.state.pools.arrays)
    )
    for program in (
        compiler.program("forward", *sizes.buckets.decoding(4).variant),
        compiler.program("forward", *sizes.buckets.mixed(64).variant),
        compiler.program("add_request"),
        *(
            [compiler.program("propose", 4, SamplerKind.ARGMAX), compiler.program("commit")]
            if speculation
            else []
        ),
    ):
        assert program.memory_analysis().temp_size_in_bytes < smallest_pool / 2


def test_on_an_accelerator_the_cache_takes_what_the_weights_leave(monkeypatch):
    config, gib = read_config(PRESETS["qwen3.5-4b"]), 1 << 30
    model = abstract_model(config, EngineOptions())
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.9")

    def plan(total, **options):
        stats = {"bytes_limit": int(0.9 * total), "bytes_in_use": 0}
        gpu = SimpleNamespace(platform="gpu", memory_stats=lambda: stats)
        sizes = plan_sizes(model, config, EngineOptions(**options), [gpu])
        return sizes.num_pages * 16 * 32768  # 32 KiB a token

    weights = 8.4e9
    for utilization in 0.9, 0.5:
        left = utilization * 80 * gib - weights
        assert left - 5 * gib < plan(80 * gib, gpu_memory_utilization=utilization) < left - gib
    for total, options in (8 * gib, {}), (80 * gib, {"kv_cache_memory_bytes": 70 * gib}):
        with pytest.raises(ValueError, match="do not fit"):
            plan(total, **options)


def test_on_a_cpu_the_default_cache_is_modest_but_has_room_for_snapshots():
    for name in "qwen3_5", "recall":
        model, sizes, _ = planned(name)
        _, half, _ = planned(name, gpu_memory_utilization=0.45)
        assert sizes.num_slots >= 256 + sizes.buckets.max_rows
        assert half.num_pages == pytest.approx(sizes.num_pages / 2, rel=0.01)
        assert (
            sizes.num_pages * sum(layer["kv"].nbytes for layer in model.caches() if "kv" in layer) < 256 << 20
        )
