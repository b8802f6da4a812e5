"""An automatic max_model_len."""

import pytest

from hybridserve import SamplingParams
from tests.engines import engine, on_worker_of


@on_worker_of("recall")
@pytest.mark.parametrize("length", ["auto", -1])
def test_an_automatic_length_is_the_longest_that_the_cache_holds(length, caplog):
    llm = engine("recall", max_model_len=length, pages=8)
    fitting = llm._input_processor.limits.context
    assert f"max_model_len is {fitting}: " in caplog.text and fitting < 1024
    params = SamplingParams(max_tokens=10_000, ignore_eos=True)
    (reply,) = llm.generate({"prompt_token_ids": [5] * (fitting - 3)}, params)[0].outputs
    assert len(reply.token_ids) == 3
    with pytest.raises(ValueError, match="pool holds"):
        engine("recall", max_model_len=fitting + 1, pages=8).generate({"prompt_token_ids": [5]}, params)
