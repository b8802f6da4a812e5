"""Reuse is exact to the token, through a real tokenizer and chat template, with MTP on as off."""

import logging
import random

import pytest

from hybridserve import SamplingParams
from hybridserve.cache.tree import common_length
from scripts.fixtures import corpus
from tests.engines import assert_equal_cold, engine, for_models, random_tokens, used_engine
from tests.recorded import greedy, ids

pytestmark = for_models("recall", "recall+mtp1")

NOTES = corpus.notes(random.Random(0), 10)
SYSTEM = corpus.system_message(NOTES)
PARAMS = greedy(48, ignore_eos=False)
THINKING_OFF = corpus.CHAT_TEMPLATE.replace(
    "assistant\\n<think>\\n' }}{% endif %}", "assistant\\n<think>\\n\\n</think>\\n\\n' }}{% endif %}"
)


def last_opener(llm, output):
    think = llm.get_tokenizer().convert_tokens_to_ids("<think>")
    return max(at for at, token in enumerate(output.prompt_token_ids) if token == think)


def test_raw_prompts_recompute_one_token_at_most(name):
    llm, prompt = engine(name), random_tokens(37, 0)
    first, again = (llm.generate(ids(prompt), greedy(9))[0] for _ in range(2))
    (longer,) = llm.generate(ids(prompt + first.outputs[0].token_ids + [9, 9]), greedy(3))
    assert [output.num_cached_tokens for output in (first, again, longer)] == [0, 36, 45]
    assert (first.cache.tier, again.cache.tier) == (None, "device")
    assert again.cache.group_hits == {"attention": 36, "recurrent": 36}
    assert (llm.stats().prompt_tokens, llm.stats().cached_tokens) == (122, 81)


@pytest.mark.parametrize("ending", [{}, {"stop": "</think>"}], ids=["end_token", "stop_string"])
def test_a_reply_that_ends_unforeseen_can_be_continued(name, ending):
    llm = used_engine(name)
    text = llm.get_tokenizer().apply_chat_template(
        [SYSTEM, corpus.question(next(iter(NOTES)))], tokenize=False, add_generation_prompt=True
    )
    (first,) = llm.generate(text, greedy(48, ignore_eos=False, **ending))
    seen = first.prompt_token_ids + first.outputs[0].token_ids
    (second,) = llm.generate(ids([*seen, 205]), greedy(3))
    assert first.outputs[0].finish_reason == "stop"
    assert second.num_cached_tokens == len(seen) - 1
    assert_equal_cold(name, [second])


@pytest.mark.parametrize("template", [None, THINKING_OFF], ids=["thinking", "not_thinking"])
@pytest.mark.parametrize("slots", [4, 200])
def test_each_of_ten_turns_resumes_at_the_last_think_opener(name, template, slots):
    llm, messages, outputs = engine(name, slots=slots, chat_template=template), [SYSTEM], []
    for animal, code in NOTES.items():
        messages.append(corpus.question(animal))
        (output,) = llm.chat(messages, PARAMS)
        assert output.num_cached_tokens == (last_opener(llm, outputs[-1]) if outputs else 0)
        assert template or output.outputs[0].text.endswith(f"It is {animal} {code}.")
        messages.append(output.outputs[0].message)
        outputs.append(output)
    assert outputs[0].prompt.endswith("</think>\n\n" if template else "<think>\n")
    assert_equal_cold(name, outputs[-2:])


@pytest.mark.parametrize("slots", [6, 200])
def test_a_question_after_three_tool_calls_resumes_at_the_first_opener(name, slots):
    llm, tools = engine(name, slots=slots), [corpus.LOOKUP_TOOL]
    unknown = next(animal for animal in corpus.NAMES if animal not in NOTES)
    call = {"function": {"name": "lookup", "arguments": f'{{"name": "{unknown}"}}'}}
    messages = [SYSTEM, {"role": "user", "content": f"Look up {unknown}."}]
    outputs = llm.chat(messages, PARAMS, tools=tools)
    for _ in range(3):
        messages += [
            {"role": "assistant", "reasoning_content": "I need the tool.", "tool_calls": [call]},
            {"role": "tool", "content": f"Found {unknown} 311."},
        ]
        outputs += llm.chat(messages, PARAMS, tools=tools)
    messages += [outputs[-1].outputs[0].message, corpus.question(next(iter(NOTES)))]
    outputs += llm.chat(messages, PARAMS, tools=tools)

    first = outputs[0]
    assert outputs[1].num_cached_tokens == len(first.prompt_token_ids) + len(first.outputs[0].token_ids) - 1
    assert outputs[-1].num_cached_tokens == last_opener(llm, first)
    assert_equal_cold(name, outputs[1:])


@pytest.mark.parametrize("tokens", [100, 300, 500])
def test_a_second_chat_reuses_all_of_a_shared_system_prompt(name, tokens):
    llm = used_engine(name)
    system = {"role": "system", "content": "Notes:" + " otter 482." * (tokens // 6)}
    questions = corpus.question("otter"), {"role": "user", "content": "Look up lynx."}
    first, second = (llm.chat([system, question], greedy(2))[0] for question in questions)
    system_tokens = llm.get_tokenizer().apply_chat_template([system], tokenize=True, return_dict=False)
    assert first.num_cached_tokens == 0
    assert second.num_cached_tokens >= len(system_tokens) >= tokens
    assert_equal_cold(name, [second])


@pytest.mark.parametrize("tokens", [100, 300, 500])
def test_raw_prompts_with_a_shared_start_hit_by_the_third(name, tokens):
    llm, shared = used_engine(name), random_tokens(tokens, 0)
    outputs = [llm.generate(ids([*shared, n, n]), greedy(2))[0] for n in (10, 11, 12)]
    assert outputs[1].cache.group_hits == {"attention": tokens, "recurrent": tokens - tokens % 256}
    assert outputs[2].num_cached_tokens == tokens
    assert_equal_cold(name, outputs[2:])


def test_a_long_chat_sent_whole_is_reused_up_to_an_edited_message(name):
    llm, messages = engine(name), [SYSTEM]
    for turn in range(40):
        messages += [{"role": "user", "content": f"otter {turn}"}, {"role": "assistant", "content": "yak"}]
    (first,) = llm.chat([*messages, {"role": "user", "content": "lynx"}], greedy(1))
    edits = [
        llm.chat([*messages[:kept], {"role": "user", "content": "mole"}], greedy(2))[0] for kept in (81, 41)
    ]
    for output in edits:
        assert (
            output.num_cached_tokens == common_length(first.prompt_token_ids, output.prompt_token_ids) > 300
        )
    assert_equal_cold(name, edits)


def test_samples_of_one_request_share_its_prefill(name):
    llm = engine(name)
    llm.generate(ids(random_tokens(40, 0)), SamplingParams(n=6, max_tokens=3))
    assert llm.stats().cached_tokens == 5 * 39


def test_salts_keep_tenants_apart(name):
    llm, prompt = used_engine(name), random_tokens(40, 0)
    together = llm.generate([ids(prompt, cache_salt=salt) for salt in ("a", "b", None)], greedy(2))
    later = [llm.generate(ids(prompt, cache_salt=salt), greedy(2))[0] for salt in ("c", "a", None)]
    chats = [llm.chat([SYSTEM, corpus.question("yak")], greedy(2), cache_salt=salt)[0] for salt in "xyx"]
    assert [output.num_cached_tokens for output in together + later] == [0, 0, 0, 0, 39, 39]
    assert [output.num_cached_tokens > 0 for output in chats] == [False, False, True]


def test_mode_none_says_that_it_reuses_nothing(name, caplog):
    with caplog.at_level(logging.WARNING, "hybridserve"):
        llm = engine(name, mamba_cache_mode="none")
    assert "nothing is reused" in caplog.text
    assert "nothing is reused" in llm.generate("Notes:", greedy(1))[0].cache.reason


def test_reset_forgets_everything(name):
    llm, prompt = used_engine(name), ids(random_tokens(40, 0))
    llm.generate(prompt, greedy(2))
    llm.reset_prefix_cache()
    assert llm.generate(prompt, greedy(2))[0].num_cached_tokens == 0
