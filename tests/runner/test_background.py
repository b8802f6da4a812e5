"""An accelerator serves once a few programs are ready, and compiles the rest behind them."""

import asyncio
import itertools
import signal
import subprocess
import sys
import threading
from unittest import mock

import jax
import pytest

from hybridserve import LLM, AsyncLLM, SamplingParams
from hybridserve.errors import EngineDeadError
from hybridserve.models.checkpoint import loading
from hybridserve.models.families import read_config
from hybridserve.options import EngineOptions
from hybridserve.pallas_kernels.common.dispatch import Kernels
from hybridserve.runner import background
from hybridserve.runner.batch import SamplerKind
from hybridserve.runner.compiler import Compiler
from hybridserve.runner.packing import Buckets
from hybridserve.runner.state import Shapes
from hybridserve.server.lifecycle import running
from hybridserve.setup import startup
from hybridserve.setup.devices import mesh_of
from hybridserve.tools.bench.traffic.client import connect
from hybridserve.tools.plan.chips import CHIPS
from hybridserve.tools.plan.fit import make_plan
from hybridserve.tools.presets import PRESETS
from tests.engines import SMALL, for_models, options_for, random_tokens
from tests.recorded import ids

PATIENCE = 60
TINY = SMALL | {"kv_cache_memory_bytes": 1 << 20, "language_model_only": True}


def for_an_h100(preset, **options):
    plan = make_plan(read_config(PRESETS[preset]), EngineOptions(**options), CHIPS["h100"])
    return Compiler(Shapes(plan.model, plan.sizes, Kernels(()), mesh_of(jax.devices(), plan.model.layout)))


@pytest.mark.parametrize(
    ("preset", "options", "in_all", "before_serving"),
    [
        ("qwen3.5-4b", {}, 24, 5),
        ("qwen3.5-35b-a3b", {}, 24, 5),
        ("qwen3.5-4b", {"speculative_config": {"method": "mtp"}}, 32, 7),
        ("qwen3.5-4b", {"enable_hierarchical_cache": True}, 28, 9),
    ],
)
def test_an_h100_has_few_programs(preset, options, in_all, before_serving):
    compiler, transfers = for_an_h100(preset, **options), "enable_hierarchical_cache" in options
    everything = compiler.everything(transfers=transfers)
    assert len(everything) == len(set(everything)) == in_all
    assert everything[:before_serving] == compiler.before_serving(transfers=transfers)


def test_a_small_bucket_that_can_also_decode_is_the_first_to_compile_behind_requests():
    compiler = for_an_h100("qwen3.5-4b")
    assert compiler.everything()[5] == ("forward", compiler.shapes.buckets.mixed(64).variant)


@pytest.mark.parametrize(("rows", "tokens"), [(1, 1), (3, 100), (256, 8192), (1000, 5000)])
@pytest.mark.parametrize("few", [False, True])
def test_the_last_bucket_and_sampler_cover_every_step(rows, tokens, few):
    buckets = Buckets(rows, tokens, max_image_tokens=tokens, few=few)
    assert buckets.all()[-1] == buckets.mixed(tokens) and buckets.image_sizes()[-1] == tokens
    assert buckets.samplers()[-1] == (rows, max(SamplerKind))
    assert {count for count, _ in buckets.samplers()} <= {*buckets.row_counts()}  # whose masks have memory


class Gate:
    """Makes a CPU compile ahead, and holds up XLA's half of the programs that serving does not need."""

    def __init__(self, monkeypatch):
        self.opened, self.reached, self.fails = (
            threading.Event(),
            threading.Event(),
            lambda name, variant: False,
        )
        traced = Compiler.traced

        def held(compiler, name, *variant):
            def finish():
                if (name, variant) not in compiler.before_serving():
                    self.reached.set()
                    assert self.opened.wait(PATIENCE)
                if self.fails(name, variant):
                    raise RuntimeError("ptxas ran out of memory")
                return self.compile(traced(compiler, name, *variant)) if self.compile else None

            return finish

        self.compile = lambda finish: finish()
        monkeypatch.setattr(startup, "compiles_ahead", lambda _: True)
        monkeypatch.setattr(Compiler, "traced", held)
        monkeypatch.setattr(background, "_THREADS", 2)


@pytest.fixture
def gate(monkeypatch):
    yield (gate := Gate(monkeypatch))
    gate.opened.set()


def answers(llm):
    """Each kind of request alone, and then all at once. Also returns the programs that ran."""
    kinds = [
        {"temperature": 0},
        {"seed": 1},
        {"seed": 2, "top_p": 0.8},
        {"seed": 3, "top_k": 5, "logprobs": 2, "presence_penalty": 1},
        {"temperature": 0, "prompt_logprobs": 1, "logit_bias": {5: 1}},
        {"seed": 4, "structured_outputs": {"regex": "[a-e]+"}},
    ]
    params = [SamplingParams(max_tokens=5, **kind) for kind in kinds]
    prompts = [ids(random_tokens(1 + 17 * seed, seed)) for seed in range(len(kinds))]
    runner = llm._engine.executor.runner
    with mock.patch.object(runner, "run", wraps=runner.run) as run:
        outputs = [*itertools.chain(*map(llm.generate, prompts, params)), *llm.generate(prompts, params)]
    llm.reset_prefix_cache()
    return [out.outputs[0].token_ids for out in outputs], {call.args[0][:2] for call in run.call_args_list}


@for_models(slow=["recall+mtp1"], exhaustive=["recall"])
def test_the_first_programs_serve_every_request_with_the_same_answers(gate, name):
    with LLM(**options_for(name) | TINY | {"max_num_seqs": 2, "max_num_batched_tokens": 32}) as llm:
        first = set(llm._engine.executor.compiler.before_serving())
        early, ran = answers(llm)
        assert ran <= first and llm.stats().compilations == len(first)
        gate.opened.set()
        llm.warm_up()
        late, ran = answers(llm)
        assert ran >= {("forward", (1 + ("mtp" in name), 1, True)), ("sample", (1, SamplerKind.ARGMAX))}
    assert early == late


def test_the_first_programs_compile_side_by_side_while_the_weights_load(gate, monkeypatch):
    """Two programs and the loader each wait for the other two."""
    meeting, load, turns = threading.Barrier(3, timeout=PATIENCE), loading.load_weights, itertools.count()
    monkeypatch.setattr(Compiler, "lower", lambda *_: None)
    monkeypatch.setattr(loading, "load_weights", lambda *args: (meeting.wait(), load(*args)))
    gate.compile = lambda _: next(turns) < 2 and meeting.wait()
    LLM("demo", **TINY).close()
    assert next(turns) > 2 and not meeting.broken


def test_a_program_that_fails_behind_requests_is_reported_and_never_called(gate, caplog):
    gate.compile, gate.fails = None, lambda name, variant: (name, variant) == ("forward", (1, 1, True))
    gate.opened.set()
    with LLM("demo", **TINY) as llm:
        with pytest.raises(RuntimeError, match="ptxas"):
            llm.warm_up()
        assert not llm._engine.executor.runner.is_ready(("forward", (1, 1, True)))
    assert "FAILED to compile" in caplog.text and "ptxas" in caplog.text


def test_a_program_that_serving_needs_fails_the_start(gate):
    gate.compile, gate.fails = None, lambda name, _: name == "add_request"
    with pytest.raises(RuntimeError, match="ptxas"):
        LLM("demo", **TINY)


def test_warming_up_holds_up_no_command_and_ends_at_close(gate):
    async def main():
        with AsyncLLM("demo", **TINY) as llm:
            cancelled, warming = (asyncio.create_task(llm.warm_up()) for _ in range(2))
            for _ in range(3):
                await llm.reset_prefix_cache()
            cancelled.cancel()
            assert gate.reached.wait(PATIENCE)
        assert not warming.done()
        with pytest.raises(EngineDeadError, match="closed"):
            await warming

    gate.compile = None
    asyncio.run(main())


def test_a_server_tells_the_benchmark_whether_it_is_compiling(gate):
    async def main(llm, url):
        async with connect(f"{url}/v1", timeout=PATIENCE) as client:
            assert await client.is_compiling()
            gate.opened.set()
            await llm.warm_up()
            assert not await client.is_compiling()

    gate.compile = None
    with AsyncLLM("demo", **TINY) as llm, running(llm, served_model_name="demo") as url:
        asyncio.run(main(llm, url))


def test_tracing_gives_the_gil_up_sooner_only_while_it_lasts(monkeypatch):
    usual, seen = sys.getswitchinterval(), []
    monkeypatch.setattr(Compiler, "traced", lambda *_: seen.append(sys.getswitchinterval()) or list)
    compiling = background.BackgroundCompiler(for_an_h100("qwen3.5-4b"))
    compiling.start()
    compiling.join()
    assert max(seen) < usual / 10 and sys.getswitchinterval() == usual


EXIT = """
import signal, sys, threading, hybridserve
from hybridserve.runner.compiler import Compiler
from hybridserve.setup import startup
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits none
startup.compiles_ahead, traced, begun = lambda _: True, Compiler.traced, threading.Event()

def announced(compiler, name, *variant):
    if (name, variant) in compiler.before_serving():
        return list
    finish = traced(compiler, name, *variant)
    return lambda: (begun.set(), "stuck" in sys.argv and threading.Event().wait(), finish(), print("done"))

Compiler.traced = announced
llm = hybridserve.LLM("demo", language_model_only=True)
begun.wait()
"""


@pytest.mark.slow
def test_python_exits_cleanly_in_the_middle_of_compiling():
    done = subprocess.run([sys.executable, "-c", EXIT], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert 1 <= done.stdout.count("done") <= background._THREADS + 1


@pytest.mark.slow
def test_ctrl_c_ends_the_wait_for_the_compiler_at_exit():
    with subprocess.Popen([sys.executable, "-c", EXIT, "stuck"], stderr=subprocess.PIPE, text=True) as child:
        try:
            assert any("Ctrl-C exits at once" in line for line in child.stderr)
            child.send_signal(signal.SIGINT)
            assert child.wait(PATIENCE) == 130
        finally:
            child.kill()
