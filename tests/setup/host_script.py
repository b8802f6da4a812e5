"""What each host of tests/setup/test_hosts.py runs. The leader takes orders from standard input."""

import dataclasses
import json
import math
import sys
import time
from pathlib import Path
from unittest import mock

import jax

from hybridserve import LLM
from hybridserve.models.checkpoint import loading
from hybridserve.models.checkpoint.files import TensorFiles
from hybridserve.options import EngineOptions
from hybridserve.runner.compiler import Compiler
from hybridserve.setup import startup
from hybridserve.setup.memory import pool_bytes
from hybridserve.setup.sharing import SharedPrograms
from tests import recorded_images
from tests.engine import test_lora
from tests.engines import SMALL
from tests.recorded import assert_token_lists_hold, cases, replay, shortened

FEW_BUCKETS = EngineOptions(**SMALL, kv_cache_memory_bytes=16 << 20)


def say(value):
    print("said", json.dumps(value), flush=True)  # JAX's CPU collectives print there too


def count_reads():
    """By tensor, the share of its numbers that this process has read to load them."""
    shares, read, load_weights = [], TensorFiles.read, loading.load_weights

    def counted(files, name, index):
        shares.append((name, math.prod(map(len, index)) / math.prod(files.shapes[name])))
        return read(files, name, index)

    def load_counted(*arguments):
        TensorFiles.read = counted
        return load_weights(*arguments)

    loading.load_weights = load_counted
    return shares


def answer(llm):
    recorded = [shortened(case, 6) for case in cases("qwen3_5_moe")[2:]]
    cached = [replay(llm, recorded)[-1].num_cached_tokens for _ in range(2)]
    assert_token_lists_hold(llm, recorded[0])
    recorded_images.replay(llm, recorded_images.image_cases("qwen3_5_moe")[1:4])
    return {"cached": cached, "ranks": [dataclasses.asdict(s.stats) for s in llm._engine.schedulers]}


def get_stuck(llm):
    runner = llm._engine.executor.runner
    run = runner.run

    def announced(call):
        if call.program == "forward":
            say("stepping")
        return run(call)

    runner.run = announced
    answer(llm)


def compile_ahead(gate):
    """As an accelerator does. The programs that serving does not need wait until the file `gate` exists.

    If it is a file, and not a folder, the sampler that its text names fails.
    """
    startup.compiles_ahead, traced = lambda _: True, Compiler.traced

    def held(compiler, name, *variant):
        while (name, variant) not in compiler.before_serving() and not Path(gate).exists():
            time.sleep(0.05)
        if name == "sample" and Path(gate).is_file() and variant[1].name == Path(gate).read_text():
            raise RuntimeError("out of memory")
        return traced(compiler, name, *variant)

    Compiler.traced = held


def decode_buckets_used(llm):
    """Answers a request once this host has compiled everything."""
    runner = llm._engine.executor.runner
    for own, *_ in runner.compiling.values():
        own.result()
    with mock.patch.object(runner, "run", wraps=runner.run) as run:
        replay(llm, [shortened(cases("qwen3_5_moe")[0], 3)])
    return any(call.args[0].program == "forward" and call.args[0].variant[2] for call in run.call_args_list)


def failed_compilations(llm):
    futures = llm._engine.executor.runner.under_way()
    return [str(error) for future in futures if (error := future.exception())]


def measure_pools(llm):
    executor = llm._engine.executor
    return pool_bytes(executor.model, executor.sizes)


def adapt(llm):
    """Returns why it cannot sleep."""
    test_lora.replay(llm, "qwen3_5_moe", base=True)
    try:
        llm.sleep()
    except ValueError as error:
        return str(error)


def refusal(options):
    try:
        LLM(**options)
    except ValueError as error:
        return str(error)


def main(options):
    if address := options.pop("initialise_first", None):
        rank = options.pop("node_rank")
        jax.distributed.initialize(
            address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
        )
    if gate := options.pop("gate", None):
        compile_ahead(gate)
    shares = count_reads()
    try:
        with SharedPrograms(capacity=FEW_BUCKETS).in_use():
            llm = LLM(**options)
    finally:
        say(shares)
    orders = {
        "answer": answer,
        "adapt": adapt,
        "get stuck": get_stuck,
        "measure pools": measure_pools,
        "start again": lambda _: refusal(options),
        "decode buckets used": decode_buckets_used,
        "failed compilations": failed_compilations,
        "close": LLM.close,
    }
    for line in sys.stdin:
        say(orders[line.strip()](llm))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
