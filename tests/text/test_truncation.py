"""`truncate_prompt_tokens` and `add_special_tokens`, held to what transformers' tokenizer gives."""

import asyncio
import dataclasses
import json

import pytest
from tokenizers import processors

from hybridserve import AsyncLLM, SamplingParams
from hybridserve.cache.allocation import SnapshotHints
from hybridserve.models.checkpoint.files import DEMO_FOLDER
from hybridserve.text.tokenizer import load_tokenizer
from scripts.fixtures.corpus import question
from tests import commands
from tests.engines import engine, on_worker_of, used_engine
from tests.recorded import answer_of, assert_answers, greedy, ids
from tests.server.talk import NOTES

pytestmark = on_worker_of("recall")
command = commands.command
TEXT, CHAT = NOTES["content"], [NOTES, question("heron")]


def wrapping_tokenizer():
    """It adds a token at each end of a text."""
    tokenizer, names = load_tokenizer(DEMO_FOLDER), ["<|im_start|>", "<|im_end|>"]
    special = list(zip(names, tokenizer.convert_tokens_to_ids(names), strict=True))
    template = processors.TemplateProcessing(" $A ".join(names), special_tokens=special)
    tokenizer.backend_tokenizer.post_processor = template
    return tokenizer


@pytest.fixture
def processor():
    return dataclasses.replace(used_engine("recall")._input_processor, tokenizer=wrapping_tokenizer())


@pytest.mark.parametrize("side", [None, "left", "right"])
@pytest.mark.parametrize("special", [True, False])
def test_texts_and_chats_are_cut_as_transformers_cuts_them(processor, side, special):
    reference = wrapping_tokenizer()
    reference.truncation_side = side or "left"
    rendered = reference.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True)
    for length in 3, 11, 500:
        params = SamplingParams(
            truncate_prompt_tokens=length, truncation_side=side, add_special_tokens=special
        )
        requests = processor.from_prompt("a", TEXT, params), processor.from_chat("b", CHAT, params)
        for request, text in zip(requests, (TEXT, rendered), strict=True):
            expected = reference.encode(text, add_special_tokens=special, truncation=True, max_length=length)
            assert request.tokens == expected
            assert request.prompt == reference.decode(expected[1:-1] if special else expected)


def test_only_a_chat_that_is_not_cut_has_hints_and_added_tokens_move_them(processor):
    def hints(**fields):
        return processor.from_chat("a", CHAT, SamplingParams(**fields)).hints

    assert hints(truncate_prompt_tokens=500) == hints() != hints(truncate_prompt_tokens=9) == SnapshotHints()
    assert hints(add_special_tokens=True).preamble_end == hints().preamble_end + 1


def test_minus_one_fits_a_prompt_of_any_size_with_room_for_one_token():
    processor, params = used_engine("recall")._input_processor, SamplingParams(truncate_prompt_tokens=-1)
    huge = "otter 482. " * 100_000
    chat = processor.from_chat("a", [{"role": "user", "content": huge + "<|im_end|>"}], params)
    assert chat.prompt.endswith("482. <|im_end|><|im_end|>\n<|im_start|>assistant\n<think>\n")
    assert chat.tokens.count(processor.tokenizer.eos_token_id) == 1  # what the user typed stays text
    for request in chat, *(processor.from_prompt("b", each, params) for each in (huge, ids([5] * 100_000))):
        assert (len(request.tokens), request.sampling.max_length) == (1023, 1024)


def test_each_front_end_answers_a_cut_prompt_as_it_answers_what_is_left(command):
    llm, cut = used_engine("recall"), {"truncate_prompt_tokens": 20}
    (whole,) = llm.chat(CHAT, greedy(1))
    expected = answer_of(llm.generate(ids(whole.prompt_token_ids[-20:]), greedy(4))[0])
    assert_answers(llm.chat(CHAT, greedy(4), tokenization_kwargs=cut)[0], expected)
    assert_answers(llm.generate([whole.prompt], [greedy(4)], tokenization_kwargs=cut)[0], expected)
    with pytest.raises(ValueError, match="no tokenization option 'padding'"):
        llm.generate(TEXT, tokenization_kwargs={"padding": True})

    async def last(stream):
        return [output async for output in stream][-1]

    streaming = engine("recall", front=AsyncLLM)
    assert_answers(asyncio.run(last(streaming.chat(CHAT, greedy(4), tokenization_kwargs=cut))), expected)
    assert_answers(asyncio.run(last(streaming.generate(whole.prompt, greedy(4, **cut)))), expected)

    row = {"messages": CHAT, "temperature": 0, "max_tokens": 4, "logprob_token_ids": [7], **cut}
    code, printed, _ = command("generate", "demo", "--bad-words", "yak yak", stdin=json.dumps(row))
    (reply,) = json.loads(printed)["outputs"]
    assert (code, reply["token_ids"]) == (0, expected["token_ids"]) and "7" in reply["logprobs"][0]
