"""Engines share compiled programs only where the same programs serve both, and nothing else."""

import shutil

import pytest

from hybridserve import LLM
from tests.engines import COMPILED, MAX_REQUESTS, SMALL, STEP_TOKENS, engine, on_worker_of
from tests.models.editing import edit_config
from tests.recorded import MODELS, cases, replay, shortened

pytestmark = on_worker_of("llama")
CASES = [shortened(case, 4) for case in cases("llama")[:3]]


def program_of(llm):
    return llm._engine.executor.compiler.program("score_prompt")


def test_engines_with_other_pools_and_step_budgets_compile_nothing_more():
    replay(first := engine("llama"), CASES)
    compiled = sum(map(len, COMPILED.values()))
    first.close()  # its arrays are freed, and were never the second's
    replay(engine("llama", pages=9, step_tokens=13, max_num_seqs=2, enable_prefix_caching=False), CASES)
    assert sum(map(len, COMPILED.values())) == compiled > 0


def test_an_engine_schedules_within_both_its_options_and_the_capacity():
    small = engine("llama", pages=9, step_tokens=13, max_model_len=100)._engine.executor.sizes
    assert (small.num_pages, small.buckets.max_tokens, small.max_length) == (9, 13, 100)
    large = engine("recall", step_tokens=512, max_num_seqs=32)._engine.executor
    assert (large.sizes.buckets.max_rows, large.sizes.buckets.max_tokens) == (MAX_REQUESTS, STEP_TOKENS)
    assert large.sizes.num_pages == large.runner.sizes.num_pages


@pytest.mark.parametrize("other", [{"dtype": "bfloat16"}, {"block_size": 32}, {"kernels": "tpu"}])
def test_an_option_that_changes_the_programs_shares_none(other):
    assert program_of(engine("llama")) is not program_of(engine("llama", **other))


def test_a_copy_of_a_checkpoint_shares_until_its_config_differs(tmp_path):
    copy, program = shutil.copytree(MODELS["llama"], tmp_path / "copy"), program_of(engine("llama"))
    assert program_of(engine("llama", model=copy)) is program
    edit_config(copy, lambda config: config | {"rms_norm_eps": 0.1})
    assert program_of(engine("llama", model=copy)) is not program


def test_an_engine_outside_the_context_keeps_its_own_sizes_and_buckets():
    engine("llama")
    with LLM(MODELS["llama"], **SMALL, kv_cache_memory_bytes=1 << 20) as llm:
        executor = llm._engine.executor
        assert executor.sizes == executor.runner.sizes and executor.sizes.buckets.row_counts() == [1, 4]
