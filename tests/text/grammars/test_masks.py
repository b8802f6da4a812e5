"""Grammars and thinking budgets hold, under speculation, batching and preemption too."""

import itertools
import json
import re
from unittest import mock

import jsonschema
import pytest

from hybridserve import SamplingParams
from hybridserve.text.grammars.masks import TokenMasker
from scripts.fixtures import corpus
from tests.engines import engine, for_models, on_worker_of, used_engine
from tests.recorded import answer_of, assert_answers, cases, greedy, ids

pytestmark = on_worker_of("recall")
BOTH = for_models("recall", "recall+mtp1")
CHAT = [corpus.system_message({"otter": "482", "heron": "907"}), corpus.question("heron")]
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"enum": ["otter", "heron"]},
        "code": {"type": "integer", "minimum": 0, "maximum": 999},
    },
    "required": ["name", "code"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "note", "schema": SCHEMA}}
TOOL = {"type": "function", "function": {"name": "lookup", "parameters": SCHEMA}}


def params(**fields):
    return SamplingParams(**{"temperature": 0, "max_tokens": 200, "logprobs": 0, "seed": 1} | fields)


def reply_of(llm, tools=None, **fields):
    return llm.chat(CHAT, params(**fields), tools=tools)[0].outputs[0]


@BOTH
def test_a_chat_reply_comes_parsed(name):
    llm = used_engine(name)
    reply = reply_of(llm)
    assert (reply.reasoning, reply.content) == ("I will read the notes.", "It is heron 907.")
    assert reply.num_reasoning_tokens == reply.token_ids.index(llm.get_tokenizer().encode("</think>")[0])
    asked = [CHAT[0], {"role": "user", "content": "Look up lynx."}]
    (call,) = llm.chat(asked, params(), tools=[corpus.LOOKUP_TOOL])[0].outputs[0].tool_calls
    assert (call.name, json.loads(call.arguments)) == ("lookup", {"name": "lynx"})
    assert llm.generate("Notes:", greedy(2))[0].outputs[0].content is None


def continued(content, role="assistant", tools=None, **fields):
    messages = [CHAT[0], {"role": "user", "content": "Look up lynx."}, {"role": role, "content": content}]
    kwargs = {"continue_final_message": True}
    outputs = used_engine("recall").chat(messages, params(**fields), tools=tools, chat_template_kwargs=kwargs)
    return outputs[0].outputs[0]


def test_a_grammar_starts_where_the_continued_message_ends():
    written = '{"name": "otter", "code": 4'
    reply = continued(written, response_format=FORMAT)
    jsonschema.validate(json.loads(written + reply.content), SCHEMA)
    jsonschema.validate(json.loads(continued("Here it is:", response_format=FORMAT).content), SCHEMA)
    for written in "Let me see.", "Well.\n\n<tool_call>\n<function=lookup>\n<parameter=name>\nott":
        reply = continued(written, tools=[TOOL], tool_choice="required", parallel_tool_calls=False)
        assert (reply.finish_reason, reply.content) == ("stop", "")
        jsonschema.validate(json.loads(reply.tool_calls[0].arguments), SCHEMA)
    assert json.loads(reply.tool_calls[0].arguments)["name"] == "otter"


def test_a_continued_message_that_breaks_its_grammar_is_refused():
    with pytest.raises(ValueError, match="does not fit the reply's format"):
        continued('{"colour": ', response_format=FORMAT)
    with pytest.raises(ValueError, match="does not fit its tool's schema"):
        continued("<tool_call>\n<function=other>", tools=[TOOL], tool_choice="required")


def test_only_the_assistants_own_tag_opens_the_reasoning():
    assert continued("<think>\nI need", max_tokens=2).reasoning is not None
    no_think = {used_engine("recall").get_tokenizer().encode("<think>")[0]: -100}
    assert continued("What is <think>", "user", max_tokens=1, logit_bias=no_think).reasoning is None


@pytest.mark.parametrize("name", ["recall+mtp1", pytest.param("recall+mtp4", marks=pytest.mark.slow)])
def test_content_follows_its_schema_wherever_in_a_window_the_reasoning_ends(name):
    each = [
        params(response_format=FORMAT, thinking_token_budget=budget, temperature=temperature)
        for budget in (None, *range(6))
        for temperature in (0, 2)
        if budget is not None or not temperature
    ]
    llm = engine(name)
    drafted = llm.chat([CHAT] * len(each), each)
    assert 0 < llm.stats().accepted_tokens < llm.stats().draft_tokens
    for asked, output, plain in zip(
        each, drafted, engine("recall").chat([CHAT] * len(each), each), strict=True
    ):
        reply = output.outputs[0]
        assert reply.finish_reason == "stop"
        jsonschema.validate(json.loads(reply.content), SCHEMA)
        assert_answers(output, answer_of(plain))
        if not asked.temperature and asked.thinking_token_budget is not None:
            assert reply.num_reasoning_tokens == asked.thinking_token_budget


@BOTH
def test_a_budget_ends_the_reasoning_at_its_length_and_a_roomy_one_changes_nothing(name):
    llm = used_engine(name)
    free, closer = reply_of(llm), llm.get_tokenizer().encode("</think>")
    for budget in range(free.num_reasoning_tokens):
        reply = reply_of(llm, thinking_token_budget=budget, max_tokens=budget + 3)
        assert reply.token_ids[: budget + 1] == free.token_ids[:budget] + closer
        assert reply.num_reasoning_tokens == budget
    assert reply_of(llm, thinking_token_budget=free.num_reasoning_tokens + 1).token_ids == free.token_ids


def test_a_budget_counts_from_where_the_reply_opens_its_own_reasoning():
    template = "{% for m in messages %}{{ m.content }}{% endfor %}{# <think></think> #}"
    llm = engine("recall+mtp1", chat_template=template, reasoning_parser="qwen3")
    opener, closer, word = (llm.get_tokenizer().encode(text)[0] for text in ("<think>", "</think>", " otter"))
    opening = reply_of(llm, thinking_token_budget=2, max_tokens=4, logit_bias={opener: 100})
    assert opening.token_ids == [opener] * 3 + [closer]
    assert (
        reply_of(llm, thinking_token_budget=2, max_tokens=4, logit_bias={word: 100}).token_ids == [word] * 4
    )


def test_a_budget_waits_for_a_call_inside_the_reasoning_to_end():
    masker, vocabulary = masker_for(thinking_token_budget=2)
    for token in vocabulary.encode("<tool_call>\n<function=lookup>\n</function>\n</tool_call>"):
        assert masker.masks([]) == [vocabulary.everything]
        masker.accept(token)
    assert masker.masks([]) == [vocabulary.only(*vocabulary.encode("</think>"))]


@BOTH
@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "lookup"}}])
def test_a_forced_call_is_made_by_a_model_that_would_not(name, choice):
    llm = used_engine(name)
    assert not reply_of(llm, [TOOL]).tool_calls
    (call,) = reply_of(llm, [TOOL], tool_choice=choice, parallel_tool_calls=False).tool_calls
    assert call.name == "lookup"
    jsonschema.validate(json.loads(call.arguments), SCHEMA)


@BOTH
def test_each_sample_has_its_own_place_in_the_grammar_which_beats_min_tokens(name):
    pattern = r"(otter|heron) [0-9]{3}é"
    asked = params(n=6, temperature=5, min_tokens=50, structured_outputs={"regex": pattern})
    replies = engine(name).generate("Notes:", asked)[0].outputs
    assert all(re.fullmatch(pattern, reply.text) and reply.finish_reason == "stop" for reply in replies)
    assert len({reply.text for reply in replies}) > 3


@BOTH
def test_a_constrained_reply_survives_preemption_and_leaves_its_neighbour_alone(name):
    case, asked = cases(name)[0], params(structured_outputs={"regex": "[a-z ]{90}"}, temperature=1)
    prompts, each = [ids(case["prompt_token_ids"]), "Notes:"], [greedy(len(case["token_ids"])), asked]
    (alone,) = engine("recall").generate(prompts[1], asked)
    llm = engine(name)
    scheduler, schedule, steps = (
        llm._engine.schedulers[0],
        llm._engine.schedulers[0].schedule,
        iter(range(10**6)),
    )

    def preempting():
        if next(steps) % 7 == 4:
            scheduler.force_preemption()
        return schedule()

    with mock.patch.object(scheduler, "schedule", preempting):
        plain, constrained = llm.generate(prompts, each)
    assert llm.stats().preemptions > 1
    assert_answers(plain, case)
    assert_answers(constrained, answer_of(alone))


@BOTH
def test_a_grammar_that_fails_midway_ends_only_its_own_reply(name, monkeypatch):
    accept = TokenMasker.accept
    monkeypatch.setattr(TokenMasker, "accept", lambda masker, token: accept(masker, 616))
    case = cases(name)[0]
    each = [greedy(len(case["token_ids"])), params(structured_outputs={"regex": "[0-9]{30}"})]
    plain, failed = engine(name).generate([ids(case["prompt_token_ids"]), "Notes:"], each)
    assert_answers(plain, case)
    assert failed.outputs[0].finish_reason == "error" and "grammar failed" in failed.outputs[0].stop_reason


def masker_for(**fields):
    request = engine("recall")._input_processor.from_chat("", CHAT, params(**fields), [TOOL], None, None)
    return (masker := request.new_masker()), masker._vocabulary


def test_a_grammar_that_exhausts_its_lexer_fails_no_other_request_that_has_it():
    fields = {"structured_outputs": {"regex": f"x(yes|bb{'a?' * 3000})"}}
    (first, vocabulary), (second, _) = masker_for(**fields), masker_for(**fields)
    for masker, text in (first, "xbba"), (second, "xyes"):
        for token in vocabulary.encode(f"</think>\n\n{text}"):
            masker.accept(token)
        masker.masks([])
    assert "lexer error" in first.error and second.error is None


def test_a_grammar_that_would_stall_the_engine_ends_its_reply(monkeypatch):
    masker, vocabulary = masker_for(response_format=FORMAT)
    monkeypatch.setattr("time.thread_time", itertools.count(step=2).__next__)
    assert masker.masks([]) == [vocabulary.only(*vocabulary.end_tokens)] and "over 1 s" in masker.error


def test_neither_an_ignored_end_token_nor_an_unclosed_call_escapes_a_budget():
    masker, vocabulary = masker_for(thinking_token_budget=1, ignore_eos=True)
    closer = vocabulary.only(*vocabulary.encode("</think>"))
    assert masker.masks([min(vocabulary.end_tokens)])[1] == closer
    for token in vocabulary.encode("<tool_call>" + " otter" * 256):
        masker.accept(token)
    assert masker.masks([]) == [closer]


def test_a_long_chain_of_references_does_not_overflow_the_stack():
    links = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(4000)}
    schema = {"$defs": links | {"4000": {"type": "null"}}, "$ref": "#/$defs/0"}
    (output,) = used_engine("recall").generate("Notes:", params(structured_outputs={"json": schema}))
    assert output.outputs[0].text == "null"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"structured_outputs": {"regex": "("}}, "cannot be enforced"),
        (
            {"structured_outputs": {"json": {"type": "integer", "minimum": 2, "maximum": 1}}},
            "cannot be enforced",
        ),
        ({"structured_outputs": {"regex": "a"}, "ignore_eos": True}, "ignore_eos"),
        ({"structured_outputs": {"regex": "a?" * 20_000}}, "at most 8,192 characters"),
        ({"structured_outputs": {"choice": ["a" * 2**20]}}, "characters in all"),
        ({"stop_token_ids": [1] * 1000}, "at most 128"),
        ({"thinking_token_budget": 3}, "for chats"),
        ({"tool_choice": "required"}, "for chats"),
        ({"response_format": "json"}, "must be a dict"),
        ({"structured_outputs": "a"}, "must be a dict"),
    ],
)
def test_what_cannot_be_enforced_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        used_engine("recall").generate("Notes:", params(**fields))


def test_a_template_of_the_users_replaces_the_checkpoints(tmp_path):
    path = tmp_path / "plain.jinja"
    path.write_text("{% for m in messages %}[{{ m.content }}]{% endfor %}", encoding="utf-8-sig")
    (output,) = engine("recall", chat_template=path).chat(CHAT[1:], greedy(2))
    assert output.prompt == "[What is the code for heron?]" and output.outputs[0].reasoning is None
    for given, message in ("plain.jinja", "Cannot read the chat template"), ("{% if %}", "not valid Jinja"):
        with pytest.raises(ValueError, match=message):
            engine("recall", chat_template=given)
