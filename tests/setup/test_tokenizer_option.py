"""`tokenizer` replaces the checkpoint's tokenizer and chat template, wherever they are used."""

import shutil

import pytest

from hybridserve import LLM, SamplingParams
from hybridserve.evals.settings import ModelFiles
from hybridserve.models.checkpoint.files import DEMO_FOLDER
from hybridserve.options import EngineOptions
from hybridserve.tools.batch.model_identity import ModelIdentity
from tests.engines import engine, on_worker_of
from tests.models.editing import tokenizer_of
from tests.recorded import MODELS

CHAT = [{"role": "user", "content": "Notes: otter 482. heron 907. What is the code for heron?"}]


@on_worker_of("recall")
def test_chats_and_grammars_use_the_named_tokenizer_and_not_the_checkpoints(tmp_path):
    model, tokenizer = (shutil.copytree(DEMO_FOLDER, tmp_path / name) for name in ("model", "tokenizer"))
    (model / "tokenizer.json").write_text("damaged")
    (model / "chat_template.jinja").write_text("{{ raise_exception('unused') }}")
    (tokenizer / "adapter_config.json").write_text("{}")  # adapters are often saved with a tokenizer
    params = [
        SamplingParams(temperature=0, max_tokens=12, **fields)
        for fields in ({}, {"structured_outputs": {"choice": ["red", "blue"]}})
    ]

    def replies(llm):
        return [(out.prompt_token_ids, out.outputs[0].text) for out in llm.chat([CHAT] * 2, params)]

    found = replies(engine("recall", model=model, tokenizer=tokenizer))
    assert found == replies(engine("recall"))
    assert found[1][1].endswith(("red", "blue"))


@pytest.mark.parametrize(
    "digest", [lambda *given: ModelIdentity(*given).digest(), lambda *given: ModelFiles(*given).digest]
)
def test_jobs_and_evaluations_notice_a_change_to_its_files(digest, tmp_path):
    options = EngineOptions(tokenizer=tokenizer_of(100, tmp_path))
    digests = [digest(MODELS["llama"], EngineOptions()), digest(MODELS["llama"], options)]
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    assert len({*digests, digest(MODELS["llama"], options)}) == 3


def test_what_cannot_be_the_models_tokenizer_is_refused(tmp_path):
    for tokenizer, words in {
        "": "must be a hub name or a folder",
        3: "must be a hub name or a folder",
        tmp_path: "has no tokenizer.json",
        tmp_path / "missing": "The tokenizer cannot be loaded. There is no folder",
        DEMO_FOLDER / "tokenizer.json": "is a file",
        tokenizer_of(300, tmp_path / "large"): "has 300 tokens, and the model only 256",
    }.items():
        with pytest.raises(ValueError, match=words):
            LLM(MODELS["llama"], tokenizer=tokenizer)
