"""Engines for tests. Each goes through the real start-up, and they share their compiled programs.

A name may add a drafter to its model, as in "qwen3_5+mtp2" or "recall+mtp1_sidecar", and then a mesh: "@4x2"
is 4 data-parallel ranks of 2 devices, and "@4x2ep" deals whole experts out to all 8.
"""

import dataclasses
import functools
import math
import random
import re
import tempfile
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

from hybridserve import LLM
from hybridserve.models.checkpoint.files import find_checkpoint
from hybridserve.options import EngineOptions
from hybridserve.setup import memory
from hybridserve.setup.model import abstract_model
from hybridserve.setup.sharing import SharedPrograms
from hybridserve.setup.startup import open_model
from tests.models.fp8 import write_fp8
from tests.recorded import MODELS, answer_of, assert_answers, greedy, ids, model_in
from tests.references.eagle3_heads import write_head

STEP_TOKENS, MAX_REQUESTS, BLOCK = 64, 4, 16
SMALL = {
    "dtype": "float32",
    "max_num_seqs": MAX_REQUESTS,
    "max_num_batched_tokens": STEP_TOKENS,
    "max_model_len": 1024,
}
BUSY = "qwen3_5", "qwen3_5+mtp2", "recall", "recall+mtp1"
"""These run so many steps that optimising their programs pays."""
BUSY_MESHES = "qwen3_5_moe+mtp1@4x2ep", "recall+mtp1@4x2", "fp8+mtp1@1x8"
"""On the other meshes, decodes run in the mixed bucket, as they do beside another rank's prefill."""
ONE_THREAD = {
    "xla_cpu_multi_thread_eigen": False,
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}
"""Splitting such small operations among threads takes a third of a step's time."""


def on_worker_of(name):
    """Keeps a model's tests in one process, with or without a drafter."""
    return pytest.mark.xdist_group(model_in(name))


def for_models(*names, slow=(), exhaustive=()):
    marks = {name: [on_worker_of(name)] for name in names} | {name: [pytest.mark.slow] for name in slow}
    marks |= {name: [pytest.mark.slow, pytest.mark.exhaustive] for name in exhaustive}
    return pytest.mark.parametrize("name", [pytest.param(name, marks=marks[name]) for name in marks])


def exhaustive(*names):
    return [pytest.param(name, marks=pytest.mark.exhaustive) for name in names]


_scratch = tempfile.TemporaryDirectory()


@functools.cache
def eagle_head(model, layout):
    folder = Path(_scratch.name, f"{model}-{layout}")
    write_head(folder, find_checkpoint(MODELS[model], weights=True), layout=layout)
    return str(folder)


@functools.cache
def fp8_copy():
    """Of the mixture of experts, with its dequantised twin. An engine's name calls it "fp8"."""
    return write_fp8(MODELS["qwen3_5_moe"], Path(_scratch.name))


def options_for(name):
    if "@" in name:
        name, data, tensor, experts = re.fullmatch(r"(.*)@(\d)x(\d)(ep)?", name).groups()
        mesh = {"data_parallel_size": int(data), "tensor_parallel_size": int(tensor)}
        return options_for(name) | mesh | {"enable_expert_parallel": bool(experts)}
    model, _, drafter = name.partition("+")
    plain = {"model": str(fp8_copy()[0]) if model == "fp8" else MODELS[model], **SMALL}
    if not drafter:
        return plain
    kind, drafts, sidecar = re.fullmatch(r"(\w+)(\d)(_sidecar)?", drafter).groups()
    if kind in ("eagle", "speculators"):
        config = {"method": "eagle3", "model": eagle_head(model, kind)}
    else:
        config = {"method": "draft_model", "model": MODELS[kind]} if kind in MODELS else {"method": kind}
    config |= {"num_speculative_tokens": int(drafts)} | ({"draft_cache": "sidecar"} if sidecar else {})
    return plain | {"speculative_config": config}


COMPILED = {}
"""The programs that this process's engines have compiled."""


def capacity_bytes(name):
    """Of the shared pools. A draft model has pages and states too, so it doubles them."""
    drafter = options_for(name).get("speculative_config", {})
    return (32 if drafter.get("method") == "draft_model" else 16) << 20


def shared_programs(name, *, decode_bucket=None):
    """An engine that starts in this context shares programs with `engine(name)`, and is no larger."""
    return SharedPrograms(
        capacity=EngineOptions(**SMALL, kv_cache_memory_bytes=capacity_bytes(name)),
        decode_bucket="@" not in name or name in BUSY_MESHES if decode_bucket is None else decode_bucket,
        xla_options=ONE_THREAD | {"xla_backend_optimization_level": int(name in BUSY)},
        store=COMPILED,
    ).in_use()


def pool_options(name, pages, slots=None, **options):
    """The memory option that gives this many pages, beside those of `slots` states, or of one."""
    options = options_for(name) | options
    _, config = open_model(options.pop("model"))
    model = abstract_model(config, EngineOptions(**options), "cpu")
    pages += (slots or 1) * model.state_layout().state_pages
    return {"kv_cache_memory_bytes": pages * memory.unit_bytes(model).page}


def at_most(slots):
    """An engine that starts in this context has no more state slots, however much memory is free."""
    layout_of = memory.cache_layout

    def limited(model, sizes):
        return layout_of(model, dataclasses.replace(sizes, num_slots=min(slots or math.inf, sizes.num_slots)))

    return mock.patch.object(memory, "cache_layout", limited)


def engine(
    name, *, pages=None, slots=None, step_tokens=STEP_TOKENS, front=LLM, decode_bucket=None, **options
):
    """A new engine, with as much of the shared capacity as is asked for. It is closed after the test."""
    options = options_for(name) | {"max_num_batched_tokens": step_tokens} | options
    if pages:
        options |= pool_options(name, pages, slots, **options)
    with shared_programs(name, decode_bucket=decode_bucket), at_most(slots):
        llm = front(**options)
    _open.append(llm)
    return llm


def used_engine(name, **options):
    """Like `engine`, but an earlier test may have used it, which saves a start. Its cache is empty.

    Its totals do not start from 0. It is not for a test that alters the engine or samples with no seed.
    """
    key = name, *options.items()
    if (llm := _idle.pop(key, None)) is None:
        engine(name, **options)
        llm = _open.pop()
    _lent.append((key, llm))
    return llm


_open, _lent, _idle = [], [], {}


def _assert_books_balance(core):
    for coordinator in core.coordinators:
        coordinator.check_invariants()
        assert all(group.pool.available == group.pool.size for group in coordinator.groups)


def close_all():
    """Each engine must end with its books balanced and nothing held."""
    while _open:
        llm = _open.pop()
        llm.close()
        _assert_books_balance(llm._engine)
    while _lent:
        key, llm = _lent.pop()
        while llm._thread.call(lambda core=llm._engine: core.has_work).result():
            pass  # a step may still be in flight when the last request ends
        _assert_books_balance(llm._engine)
        llm.reset_prefix_cache()
        _idle[key] = llm


def drop_programs():
    COMPILED.clear()
    while _idle:
        _idle.popitem()[1].close()


def fill_pools_with_nan(llm):
    executor = llm._engine.executor
    pools = jax.tree.map(
        lambda pool: jnp.full_like(pool, jnp.nan) if jnp.issubdtype(pool.dtype, jnp.floating) else pool,
        executor.runner.state.pools,
    )
    executor.runner.state.pools = pools


def random_tokens(length, seed):
    return random.Random(seed).choices(range(3, 250), k=length)


_cold_answers = {}
"""Many tests ask the same with and without a drafter, so each cold answer is computed once."""


def assert_equal_cold(name, outputs, params=greedy):
    """Compares with each request run alone, uncached and undrafted. It ends the engines made so far."""
    close_all()
    model = model_in(name)
    cold = used_engine(model, enable_prefix_caching=False)
    for output in outputs:
        prompt, tokens = tuple(output.prompt_token_ids), len(output.outputs[0].token_ids)
        if (key := (model, prompt, tokens, params)) not in _cold_answers:
            (alone,) = cold.generate(ids(prompt), params(tokens))
            assert alone.num_cached_tokens == 0
            _cold_answers[key] = answer_of(alone)
        assert_answers(output, _cold_answers[key])
    close_all()
