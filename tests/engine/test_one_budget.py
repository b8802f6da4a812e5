"""A real engine with default options, on a tiny model whose state weighs as much as Qwen3.5-4B's does."""

import json

import pytest

from hybridserve import LLM
from hybridserve.tools.presets import PRESETS
from tests.engines import random_tokens
from tests.recorded import greedy, ids

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("heavy_state")]

CONFIG = PRESETS["qwen3.5-4b"] | {
    "dtype": "float32",
    "vocab_size": 256,
    "max_position_embeddings": 8192,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 11,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
TOKEN_BYTES, TOKENS, STATE_TOKENS = 128, 76_800, 1500
TURNS, QUESTION, REPLY = 4, 40, 8


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    folder = tmp_path_factory.mktemp("heavy_state")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    with LLM(str(folder), load_format="dummy", kv_cache_memory_bytes=TOKENS * TOKEN_BYTES) as llm:
        layout = llm._engine.coordinators[0].layout
        assert layout.num_pages * layout.page_size == TOKENS
        assert layout.state_pages * layout.page_size == pytest.approx(STATE_TOKENS, rel=0.03)
        yield llm


@pytest.fixture
def llm(started):
    started.reset_prefix_cache()
    return started


def computed_for_each_new_token(llm, conversations, length):
    """Each conversation ends with `length` tokens. A turn of all of them is sent at once."""
    opening = length - TURNS * (QUESTION + REPLY)
    histories = [random_tokens(opening, f"{length} {n}") for n in range(conversations)]
    computed = 0
    for turn in range(TURNS):
        prompts = [history + random_tokens(QUESTION, turn) for history in histories]
        outputs = llm.generate(list(map(ids, prompts)), greedy(REPLY))
        computed += sum(len(output.prompt_token_ids) - output.num_cached_tokens for output in outputs)
        histories = [output.prompt_token_ids + output.outputs[0].token_ids for output in outputs]
    assert llm.stats().preemptions == 0
    return computed / (conversations * (opening + TURNS * QUESTION))


def test_three_quarters_of_the_budget_can_hold_the_pages_of_long_conversations(llm):
    assert computed_for_each_new_token(llm, 8, length=TOKENS * 3 // 4 // 8) <= 1.05


def test_three_quarters_of_the_same_budget_can_hold_the_states_of_short_ones(llm):
    assert computed_for_each_new_token(llm, TOKENS * 3 // 4 // STATE_TOKENS, length=200) <= 1.05


def test_a_second_raw_prompt_computes_at_most_256_shared_tokens_again(llm):
    shared = random_tokens(1500, 0)
    _, second = (llm.generate(ids(shared + [n] * 50), greedy(1))[0] for n in (1, 2))
    assert 1500 - second.num_cached_tokens <= 256
