"""Prompt logprobs from a position, so that choices share their context."""

import pytest

from tests.engines import engine, for_models, used_engine
from tests.recorded import LOGPROB_TOLERANCE, cases, greedy, ids

every_model = for_models("qwen3_5", "qwen3_5+mtp2", "llama")


def scored(output, start):
    pairs = zip(output.prompt_logprobs[start:], output.prompt_token_ids[start:], strict=True)
    return [entry[token].logprob for entry, token in pairs]


@every_model
@pytest.mark.parametrize("step_tokens", [13, 64])
def test_choices_reuse_their_context_and_get_the_recorded_logprobs(name, step_tokens):
    llm, case = engine(name, step_tokens=step_tokens), cases(name)[4]
    context = case["prompt_token_ids"]
    choices = [ids(context + case["token_ids"][:length]) for length in (16, 1, 7)]
    outputs = llm.generate(choices, greedy(1, prompt_logprobs=0, prompt_logprobs_start=len(context)))
    assert [output.num_cached_tokens for output in outputs] == [0, len(context) - 1, len(context) - 1]
    for output in outputs:
        assert output.prompt_logprobs[: len(context)] == [None] * len(context)
        logprobs = scored(output, len(context))
        assert logprobs == pytest.approx(case["logprobs"][: len(logprobs)], abs=LOGPROB_TOLERANCE)


@every_model
def test_a_start_past_the_prompt_scores_nothing(name):
    (output,) = used_engine(name).generate(
        ids([5, 6, 7]), greedy(1, prompt_logprobs=0, prompt_logprobs_start=9)
    )
    assert output.prompt_logprobs == [None] * 3
