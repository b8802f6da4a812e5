"""Adapters that PEFT made, held to the tokens that transformers gave with them."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from hybridserve import LoRARequest
from hybridserve.engine.adapters import PATIENCE
from tests.engines import engine, exhaustive, for_models, fp8_copy, on_worker_of, used_engine
from tests.recorded import FIXTURES, answer_of, assert_answers, greedy, ids, model_in
from tests.tuned import Compiles

LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8, "decode_bucket": False}
MAIN = "qwen3_5"
QWEN = on_worker_of("qwen3_5")


def adapter(name):
    return LoRARequest(name, 1, FIXTURES / "lora" / name)


def recorded(name):
    return json.loads((FIXTURES / "lora" / name / "expected.json").read_text())


def replay(llm, *names, base=False):
    """Runs those adapters' cases as one batch, and with `base`, the same prompts with no adapter."""
    some = [(adapter(name), cases[at]) for at in range(3) for name in names for cases in [recorded(name)]]
    for at, case in enumerate(recorded(names[0]) * base):
        some.insert(at * (len(names) + 1), (None, case["base"]))
    prompts, requests = [ids(case["prompt_token_ids"]) for _, case in some], [request for request, _ in some]
    outputs = llm.generate(prompts, greedy(8), lora_request=requests, use_tqdm=False)
    for output, (_, case) in zip(outputs, some, strict=True):
        assert_answers(output, case)
    return outputs


def altered(folder, change):
    shutil.copytree(FIXTURES / "lora" / "qwen3_5", folder, dirs_exist_ok=True)
    path = folder / "adapter_model.safetensors"
    save_file(change(load_file(path)), path)
    return LoRARequest("altered", 1, folder)


def scaled(factor):
    return lambda tensors: {name: x * factor if "lora_B" in name else x for name, x in tensors.items()}


def answer(llm, request, tokens=8):
    prompt = ids(recorded("qwen3_5")[-1]["prompt_token_ids"])
    return llm.generate(prompt, greedy(tokens), lora_request=request)[0]


@for_models(MAIN, slow=["qwen3_5+mtp2@2x2"])
def test_an_adapter_gives_transformers_tokens_alone_and_beside_another_and_the_base_model(name):
    llm = used_engine(name, **LORA)
    replay(llm, "qwen3_5")
    llm.reset_prefix_cache()
    with Compiles() as compiles:
        replay(llm, "qwen3_5", "qwen3_5_text", base=True)
    assert compiles.count == 0
    assert replay(llm, "qwen3_5_text", "qwen3_5", base=True)[-1].num_cached_tokens > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["qwen3_5_moe@2x2ep", "nemotron_h@1x2", "kimi_linear@1x2", *exhaustive("qwen3_next", "falcon_h1")]
)
def test_other_families_give_transformers_tokens(name):
    replay(engine(name, **LORA), model_in(name), base=True)


@pytest.mark.slow
def test_an_adapter_over_quantised_weights_equals_one_over_their_dequantised_twin():
    engines = engine("fp8@1x2", **LORA), engine("qwen3_5_moe@1x2", model=str(fp8_copy()[1]), **LORA)
    quantised, twin = (answer(llm, adapter("qwen3_5_moe")) for llm in engines)
    assert_answers(quantised, answer_of(twin))
    assert answer(engines[0], None).outputs[0].token_ids != quantised.outputs[0].token_ids


@QWEN
def test_more_adapters_than_slots_take_turns_even_after_a_sleep(tmp_path):
    llm = engine(MAIN, **LORA)
    third = altered(tmp_path, scaled(-1))
    expected = answer_of(answer(llm, third))
    llm.sleep()
    llm.wake_up()
    cases = {adapter(name): recorded(name)[-1] for name in ("qwen3_5", "qwen3_5_text")} | {third: expected}
    prompt, requests = ids(recorded("qwen3_5")[-1]["prompt_token_ids"]), [third, *cases, *cases]
    outputs = llm.generate([prompt] * len(requests), greedy(8), lora_request=requests, use_tqdm=False)
    for output, request in zip(outputs, requests, strict=True):
        assert_answers(output, cases[request])


@pytest.mark.slow
def test_a_stream_of_requests_for_the_resident_adapters_does_not_starve_another(tmp_path):
    busy, long = adapter("qwen3_5"), adapter("qwen3_5_text")
    # The busy adapter's requests overlap, so its slot is never free of them.
    sent = [
        (busy, 2),
        (long, 300),
        (altered(tmp_path, scaled(-1)), 1),
        (busy, 5),
        *[(busy, 9)] * 2 * PATIENCE,
    ]
    requests, params = [request for request, _ in sent], [greedy(tokens) for _, tokens in sent]
    outputs = used_engine(MAIN, **LORA).generate([ids([5, 6])] * len(sent), params, lora_request=requests)
    assert outputs[2].time_to_first_token < outputs[-1].time_to_first_token


@QWEN
def test_an_adapters_content_keys_its_prefixes_in_every_tier(tmp_path):
    tiers = {"enable_hierarchical_cache": True, "hicache_storage": tmp_path / "store"} | LORA
    llm, case, folder = engine(MAIN, **tiers), recorded("qwen3_5")[-1], tmp_path / "copy"
    answer(llm, adapter("qwen3_5"))
    for tier in "device", "host", "storage":
        same = answer(llm, altered(folder, scaled(1)))
        assert same.cache.tier == tier
        assert_answers(same, case)
        # The name, the number and the folder are the same as before.
        assert answer(llm, altered(folder, scaled(len(tier)))).num_cached_tokens == 0
        llm.reset_prefix_cache()
        llm = engine(MAIN, **tiers) if tier == "host" else llm
    plain = answer(llm, None)
    assert plain.num_cached_tokens == 0
    assert_answers(plain, case["base"])


@QWEN
def test_what_cannot_be_applied_is_refused_by_name(tmp_path):
    llm = used_engine(MAIN, **LORA)

    def renamed(old, new):
        return lambda tensors: {name.replace(old, new): x for name, x in tensors.items()}

    bad = {
        r"It changes .*layers\.99\.mlp\.down_proj and \d+ more": renamed("layers.0.mlp", "layers.99.mlp"),
        r"It changes mtp\.layers\.0\.mlp": renamed("model.language_model.layers.0.mlp", "mtp.layers.0.mlp"),
        "for another model: its .* has shape": lambda tensors: {
            name: np.ascontiguousarray(x[:, 1:]) if "lora_A" in name else x for name, x in tensors.items()
        },
    }
    for message, change in bad.items():
        with pytest.raises(ValueError, match=f"The adapter {tmp_path} cannot be used. .*{message}"):
            answer(llm, altered(tmp_path, change))
    with pytest.raises(ValueError, match="must be a LoRARequest"):
        answer(llm, "qwen3_5")
    with pytest.raises(ValueError, match="needs an engine with enable_lora"):
        answer(used_engine(MAIN), adapter("qwen3_5"))
    with pytest.raises(ValueError, match="max_lora_rank"):
        answer(engine(MAIN, **LORA | {"max_lora_rank": 1}), adapter("qwen3_5"))
