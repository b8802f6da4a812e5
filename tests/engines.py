"""Engines for tests, which share one runner per model, and so its compiled programs.

The runner's pools keep whatever earlier tests left in them, which no answer may depend on.
"""

import dataclasses
import functools
import random
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

from hybridserve import LLM
from hybridserve.engine import startup
from hybridserve.options import EngineOptions
from hybridserve.runner.build import build_runner
from tests.recorded import MODELS, answer_of, assert_answers, greedy, ids

STEP_TOKENS, SEATS, BLOCK = 64, 4, 16
SMALL = {
    "dtype": "float32",
    "max_num_seqs": SEATS,
    "max_num_batched_tokens": STEP_TOKENS,
    "max_model_len": 1024,
}


def on_worker_of(name):
    """Keeps a model's tests in one process."""
    return pytest.mark.xdist_group(name)


def for_models(*names):
    return pytest.mark.parametrize("name", [pytest.param(name, marks=on_worker_of(name)) for name in names])


@functools.cache
def shared_runner(name):
    folder, config = startup.open_model(MODELS[name], weights=True)
    runner = build_runner(folder, config, EngineOptions(**SMALL, kv_cache_memory_bytes=16 << 20))
    # Small steps share the programs of larger ones, which halves the compiling.
    runner._buckets = [bucket for bucket in runner._buckets if bucket.tokens in (SEATS, STEP_TOKENS)]
    runner._row_counts = [SEATS]
    runner.close = lambda: None
    return runner, runner.sizes


def engine(name, *, pages=None, slots=None, step_tokens=STEP_TOKENS, front=LLM, model=None, **options):
    """An empty cache, on as much of the shared pools as is asked for."""
    runner, sizes = shared_runner(name)
    runner.sizes = dataclasses.replace(
        sizes,
        num_pages=pages or sizes.num_pages,
        num_slots=sizes.num_slots and (slots or sizes.num_slots),
        buckets=dataclasses.replace(sizes.buckets, max_tokens=step_tokens),
    )
    with mock.patch.object(startup, "build_runner", return_value=runner):
        llm = front(model or MODELS[name], **SMALL, **options)
    _open.append(llm)
    return llm


_open = []


def close_all():
    """Each engine must end with its books balanced and nothing held."""
    while _open:
        llm = _open.pop()
        llm.close()
        llm._engine.coordinator.check_invariants()
        assert all(group.pool.available == group.pool.size for group in llm._engine.coordinator.groups)


def fill_pools_with_nan(llm):
    runner = llm._engine.runner
    pools = jax.tree.map(lambda pool: jnp.full_like(pool, jnp.nan), runner.state.pools)
    runner.state = runner.state._replace(pools=pools)


def random_tokens(length, seed):
    return random.Random(seed).choices(range(3, 250), k=length)


def assert_equal_cold(name, outputs):
    """Compares with each request run alone and uncached. It ends the engines made so far."""
    close_all()
    cold = engine(name, enable_prefix_caching=False)
    for output in outputs:
        (alone,) = cold.generate(ids(output.prompt_token_ids), greedy(len(output.outputs[0].token_ids)))
        assert alone.num_cached_tokens == 0
        assert_answers(output, answer_of(alone))
    close_all()
