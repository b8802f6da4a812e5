"""Where recurrent states lie among attention's pages."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hybridserve import LLM
from hybridserve.models.families import read_config
from hybridserve.options import EngineOptions
from hybridserve.pallas_kernels.common.states import StatePool
from hybridserve.setup.model import abstract_model
from hybridserve.tools.presets import PRESETS
from tests.engines import SMALL, random_tokens
from tests.recorded import MODELS, answer_of, assert_answers, greedy, ids

QWEN_4B = PRESETS["qwen3.5-4b"]
MTP = {"method": "mtp"}


def model_of(platform="gpu", **options):
    return abstract_model(read_config(QWEN_4B), EngineOptions(**options), platform)


@pytest.mark.parametrize("speculation", [None, MTP, MTP | {"draft_cache": "sidecar"}], ids=str)
def test_no_two_states_share_a_page_and_none_lies_in_another_group(speculation):
    model = model_of(speculative_config=speculation)
    layout, caches, taken = model.state_layout(), model.caches(), []
    for declared, (home, places) in zip(caches, layout.layers, strict=True):
        assert [place.name for place in places] == [
            n for n, cache in declared.items() if cache.kind == "state"
        ]
        for place in places:
            pages = caches[home[0]][home[1]]
            assert model.group_of(home[0], pages) == 0
            count = -(-declared[place.name].nbytes // pages.nbytes)
            taken += [(home, column) for column in range(place.first, place.first + count)]
    assert len(taken) == len(set(taken))
    assert max(column for _, column in taken) == layout.state_pages - 1


def test_states_are_spread_evenly():
    assert model_of().state_layout().state_pages == 3 * (32 + 1)  # three layers' heads and convolutions


@pytest.mark.parametrize(
    ("platform", "options", "page_size"),
    [
        ("gpu", {}, 16),
        ("gpu", {"tensor_parallel_size": 4}, 32),
        ("tpu", {"tensor_parallel_size": 4, "kv_cache_dtype": "fp8", "block_size": 16}, 64),
        ("gpu", {"tensor_parallel_size": 4, "block_size": 128}, 128),
        ("cpu", {"tensor_parallel_size": 4}, 16),
    ],
)
def test_pages_grow_until_64_rows_of_a_head_fit_where_kernels_run(platform, options, page_size):
    assert model_of(platform, **options).target.page_size == page_size


@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_any_bits_pass_through_pages_unchanged(dtype, tiled):
    """Half of a float32 may look like a NaN or a denormal of the pages' type, which arithmetic alters."""
    halves = np.arange(1 << 16, dtype=np.uint16)
    state = np.stack([halves, halves % 0x7F00], axis=1).view(np.float32).reshape(1, 4, 128, 128)
    table = np.random.default_rng(0).permutation(32).reshape(2, 16).astype(np.int32)
    pool = StatePool(jnp.zeros((32, 2, 32, 256), dtype), table, 0, state.shape[1:], "float32", tiled)

    pool = jax.jit(StatePool.store)(pool, np.int32([1]), state)

    assert np.asarray(jax.jit(StatePool.load)(pool, np.int32([1]))).tobytes() == state.tobytes()
    assert not np.asarray(pool.pages)[table[0]].view(np.uint8).any()


@pytest.mark.slow
def test_a_model_with_no_attention_keeps_its_states_in_slots_of_their_own(tmp_path):
    config = json.loads((Path(MODELS["granitemoehybrid"]) / "config.json").read_text())
    config |= {"num_hidden_layers": 2, "layer_types": ["mamba"] * 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with LLM(tmp_path, load_format="dummy", kv_cache_memory_bytes=1 << 20, **SMALL) as llm:
        pools = llm._engine.executor.runner.state.pools
        assert 0.9 * (1 << 20) < sum(array.nbytes for array in jax.tree.leaves(pools)) <= 1 << 20
        cold, warm = (llm.generate(ids(random_tokens(40, 0)), greedy(8))[0] for _ in range(2))
    assert warm.num_cached_tokens == 39
    assert_answers(warm, answer_of(cold))
