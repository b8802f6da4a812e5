"""lm-eval's spellings of our options. These need no lm-eval."""

import importlib.util

import pytest

from hybridserve.evals.harness.__main__ import main
from hybridserve.evals.harness.arguments import engine_options, sampling_params
from hybridserve.options import EngineOptions

GREEDY = {"until": ["\n", ""], "max_gen_toks": 7, "do_sample": False}


def test_model_args_become_engine_options():
    given = {
        "batch_size": 1,
        "device": "cuda:0",
        "trust_remote_code": True,
        "max_length": 99,
        "max_batch_size": 5,
        "mamba_cache_mode": None,
        "speculative_config": '{"method": "mtp"}',
    }
    assert EngineOptions.from_keywords(engine_options(given)) == EngineOptions(
        max_model_len=99, max_num_seqs=5, mamba_cache_mode="none", speculative_config={"method": "mtp"}
    )


@pytest.mark.parametrize(
    ("given", "message"),
    [({"max_length": 9, "max_model_len": 9}, "not both"), ({"speculative_config": "mtp"}, "a JSON object")],
)
def test_bad_model_args_are_refused(given, message):
    with pytest.raises(ValueError, match=message):
        engine_options(given)


def test_generation_is_greedy_unless_the_task_samples():
    params = sampling_params(GREEDY | {"num_beams": 1}, stops=True)
    assert (params.temperature, params.max_tokens, params.stop) == (0, 7, ["\n"])
    params = sampling_params(GREEDY | {"do_sample": True, "temperature": 0.6, "top_p": 0.9}, stops=False)
    assert (params.temperature, params.top_p, params.stop) == (0.6, 0.9, None)


@pytest.mark.parametrize(
    ("given", "message"),
    [({"num_beams": 4}, "no beam search"), ({"top_q": 1}, "'top_q'"), ({"n": 2}, "repeats")],
)
def test_generation_that_we_cannot_do_is_refused(given, message):
    with pytest.raises(ValueError, match=message):
        sampling_params(GREEDY | given, stops=True)


def test_without_lm_eval_the_command_names_the_extra(monkeypatch, capsys):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(SystemExit, match="2"):
        main()
    assert "the eval extra" in capsys.readouterr().err
