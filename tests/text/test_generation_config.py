"""Where sampling defaults come from, and what max_new_tokens does. The rules are vLLM's."""

import json

import pytest

from hybridserve import SamplingParams
from hybridserve.options import EngineOptions
from hybridserve.text.generation_config import GenerationConfig
from tests.engines import engine, on_worker_of
from tests.server.talk import COMPLETIONS, PROMPT, answer
from tests.servers import serving

CHECKPOINT = {"do_sample": False, "top_k": 20, "max_new_tokens": 50, "eos_token_id": 3}
FOLDER = {"top_p": 0.5, "max_new_tokens": 7, "bos_token_id": 1}


@pytest.mark.parametrize(
    ("source", "overrides", "changed", "unset_gets", "hundred_gets"),
    [
        ("auto", None, {"temperature": 0, "top_k": 20}, 50, 100),
        ("auto", {"temperature": 0.7, "top_k": None}, {"temperature": 0.7}, 50, 100),
        ("auto", {"max_new_tokens": 60}, {"temperature": 0, "top_k": 20}, 60, 60),
        ("vllm", None, {}, None, 100),
        ("vllm", '{"presence_penalty": 1.5}', {"presence_penalty": 1.5}, None, 100),
        ("folder", {"min_p": 0.1}, {"top_p": 0.5, "min_p": 0.1}, 7, 7),
    ],
)
def test_overrides_win_over_the_source_and_only_the_users_length_is_a_limit(
    tmp_path, source, overrides, changed, unset_gets, hundred_gets
):
    (tmp_path / "generation_config.json").write_text(json.dumps(FOLDER))
    source = tmp_path if source == "folder" else source
    options = EngineOptions(generation_config=source, override_generation_config=overrides)
    values, length = GenerationConfig(options).defaults(CHECKPOINT)
    assert {
        name: value for name, value in values.items() if value != getattr(SamplingParams, name)
    } == changed
    assert [length.allowed(asked) for asked in (None, 100, 2)] == [unset_gets, hundred_gets, 2]


@on_worker_of("recall")
def test_python_gets_the_defaults_and_the_limit():
    llm = engine("recall", override_generation_config={"max_new_tokens": 3, "presence_penalty": 1})
    params = llm.get_default_sampling_params()
    assert (params.max_tokens, params.presence_penalty) == (3, 1)
    (reply,) = llm.generate(PROMPT["prompt"], SamplingParams(max_tokens=9, ignore_eos=True))[0].outputs
    assert (len(reply.token_ids), reply.finish_reason) == (3, "length")


@on_worker_of("recall")
def test_a_request_gets_the_defaults_that_it_leaves_out():
    overrides = {"max_new_tokens": 6, "presence_penalty": 2, "frequency_penalty": 2}
    body = PROMPT | {"max_tokens": None, "ignore_eos": True, "return_token_ids": True}
    body["logit_bias"] = {str(token): 100 for token in range(20, 60)}
    with serving("recall", override_generation_config=overrides) as url:

        def tokens(**fields):
            return answer(url, COMPLETIONS, body | fields)["choices"][0]["token_ids"]

        assert len(by_default := tokens()) == 6
        assert by_default == tokens(presence_penalty=2, frequency_penalty=2)
        assert by_default != tokens(presence_penalty=-2, frequency_penalty=-2)
        assert by_default != tokens(presence_penalty=0, frequency_penalty=0)
