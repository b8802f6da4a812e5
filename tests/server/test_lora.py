"""Each of --lora-modules is a model, on every route."""

import json

import openai
import pytest

from hybridserve.server.options import ServerOptions
from tests.engine.test_lora import LORA, recorded
from tests.engines import on_worker_of
from tests.recorded import FIXTURES
from tests.servers import MODEL, serving

FIRST, SECOND = (str(FIXTURES / "lora" / name) for name in ("qwen3_5", "qwen3_5_text"))
MODULES = [f"first={FIRST}", json.dumps({"name": "second", "path": SECOND, "base_model_name": MODEL})]


@on_worker_of("qwen3_5")
def test_a_request_gets_the_adapter_that_it_names():
    first, second = recorded("qwen3_5")[1], recorded("qwen3_5_text")[1]
    with serving("qwen3_5", lora_modules=MODULES, **LORA) as url:
        cards = [(card.id, card.parent) for card in url.client.models.list()]
        assert cards == [(MODEL, None), ("first", MODEL), ("second", MODEL)]
        for model, case in {"first": first, MODEL: first["base"], "second": second}.items():
            extra = {"return_token_ids": True, "ignore_eos": True}
            reply = url.client.completions.create(
                model=model, prompt=case["prompt_token_ids"], max_tokens=8, temperature=0, extra_body=extra
            )
            assert (reply.model, reply.choices[0].token_ids) == (model, case["token_ids"])
        with pytest.raises(openai.NotFoundError, match="'first', 'second'"):
            url.client.completions.create(model="third", prompt=[5])


@pytest.mark.parametrize("modules", [["a"], ["=b"], ["a="], ['{"name": "a"}'], ["a=b", "a=c"], ["model=b"]])
def test_a_malformed_or_repeated_name_is_refused(modules):
    with pytest.raises(ValueError, match="lora_modules"):
        ServerOptions(lora_modules=modules, served_model_name=["model"])
