"""Chats are fitted to templates of each published form, in ways that keep the cached prefix."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hybridserve.text.chat import Chat
from scripts.check_templates import (
    HISTORIES,
    TOOLS,
    calling,
    check_history,
    faults_of,
    prompt_of,
    result,
    said,
    text,
    tool,
)
from tests.pictures import url_part
from tests.text.test_chat import tokenizer

FORMS = {path.stem: path.read_text() for path in sorted((Path(__file__).parent / "templates").iterdir())}
QWEN = FORMS["query_first"]
RULES, ASK, NOTE = said("system", "RULES"), said("user", "ASK"), said("system", "NOTE")
LOOP = [calling("{}", reasoning_content="HM"), result("DONE")]


@pytest.mark.parametrize("form", FORMS)
def test_a_template_serves_every_history_and_its_own_replies_parse_back(form):
    assert faults_of(FORMS[form]) == []


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([m for messages, _ in HISTORIES.values() for m in messages]), min_size=1))
def test_messages_in_any_order_are_served_and_later_turns_keep_them(form, messages):
    check_history(FORMS[form], messages, "save")


@pytest.mark.parametrize("form", FORMS)
def test_a_chat_that_needs_no_fitting_is_rendered_as_transformers_does(form):
    call = calling({"path": "a"}, content="")
    call["tool_calls"][0]["id"] = "functions.save:7"
    done = said("tool", "DONE", tool_call_id="functions.save:7")
    messages = [RULES, said("assistant", "Hello."), ASK, call, done]
    apply = tokenizer(FORMS[form]).apply_chat_template
    assert prompt_of(FORMS[form], messages) == apply(
        messages, TOOLS, tokenize=False, add_generation_prompt=True
    )


@pytest.mark.parametrize(
    ("asked", "taken"),
    [("none", "low"), ("minimal", "low"), ("medium", "medium"), ("high", "xhigh"), ("max", "xhigh")],
)
def test_a_refused_effort_becomes_the_nearest(asked, taken):
    assert prompt_of(QWEN, [ASK], reasoning_effort=asked).startswith(f"Effort {taken}.")
    assert prompt_of("{{ reasoning_effort }}", [ASK], reasoning_effort=asked) == asked


def test_an_unknown_effort_gets_the_templates_error():
    with pytest.raises(ValueError, match="No such effort"):
        prompt_of(QWEN, [ASK], reasoning_effort="hard")


def test_a_reminder_in_a_tool_loop_takes_the_best_role_that_keeps_the_reasoning():
    keeping = QWEN.replace("loop.index0 > last.question", "true")
    for template, place in (QWEN, "DONE\n\n"), (keeping, "user\n"), (FORMS["tight_reasoning"], "system\n"):
        prompt = prompt_of(template, [ASK, *LOOP, NOTE])
        assert "HM" in prompt and f"{place}NOTE" in prompt


def test_a_chat_that_began_without_a_user_keeps_its_start_when_one_speaks():
    keeping = QWEN.replace("loop.index0 > last.question", "true")
    before = prompt_of(keeping, [RULES, *LOOP], add_generation_prompt=False)
    assert prompt_of(keeping, [RULES, *LOOP, ASK]).startswith(before)


def test_ids_name_their_functions_where_nothing_else_does():
    swapped = [calling("{}", "{}"), result("SECOND", 1), result("FIRST", 0)]
    legacy = [said("assistant", None, function_call={"name": "old"}), said("function", "THIRD")]
    prompt = prompt_of(FORMS["ids_only"], [ASK, *swapped, *legacy])
    for label, words in ("save:0", "FIRST"), ("save:1", "SECOND"), ("old:2", "THIRD"):
        assert f"begin|>functions.{label}<" in prompt and f"From functions.{label}\n{words}" in prompt


def test_a_null_description_is_not_printed():
    assert prompt_of(FORMS["tight_reasoning"], [ASK], [tool(description=None)]).startswith("save: \n")


def test_images_follow_their_messages_and_only_unreadable_ones_are_left_out():
    def showing(role, *sources):
        return said(role, [text("See."), *map(url_part, sources)])

    messages = [showing("user", "bad 0"), LOOP[0], showing("system", "3"), showing("tool", "1", "bad 2")]
    chat = Chat(tokenizer(QWEN), messages, None, None, read_image=lambda it: None if "bad" in it else int(it))
    prompt = chat.rendered(with_hints=True).text
    assert chat.images == ["bad 0", 1, 3]
    assert prompt.count("<|image_pad|>") == 3 and prompt.count("An image was left out") == 1


@pytest.mark.parametrize("form", ["tight_reasoning", "dropping"], ids=["printing", "raising"])
def test_a_template_for_text_refuses_only_a_users_image(form):
    chat = Chat(tokenizer(FORMS[form]), [ASK, LOOP[0], result([url_part("0")])], None, None)
    assert chat.images == [] and "An image was left out" in chat.rendered(with_hints=False).text
    with pytest.raises(ValueError, match="takes only text"):
        Chat(tokenizer(FORMS[form]), [said("user", [url_part("0")])], None, None)
