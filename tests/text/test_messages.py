"""Messages in any client's spelling come out in one form, and nothing in them is lost."""

import base64
import copy
import json

import pytest

from hybridserve.text.content import left_out
from hybridserve.text.messages import normalised
from scripts.check_templates import HISTORIES, calling, said, text


def arguments_of(given):
    return normalised([calling(given)])[0]["tool_calls"][0]["function"]["arguments"]


def encoded(data):
    return base64.b64encode(data).decode()


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        *((blank, {}) for blank in (None, "", " \n", "null", "[]", '""')),
        (json.dumps('{"a": 1}'), {"a": 1}),
        ('{"path": "a.txt", "text": "Dear', {"path": "a.txt", "text": "Dear"}),
        ('{"a": [1, {"b": tr', {"a": [1, {}]}),
        (r'{"a": "\d+\\ \n C:\users"}', {"a": "\\d+\\ \n C:\\users"}),
        ('{"a": "two\nlines"}', {"a": "two\nlines"}),
        ("[1, 2]", {"arguments": [1, 2]}),
        ([1, 2], {"arguments": [1, 2]}),
        ("0", {"arguments": 0}),
    ],
)
def test_arguments_are_repaired(given, shown):
    assert arguments_of(given) == shown


@pytest.mark.parametrize(
    "given",
    [
        "ls -l",
        "{'a': 1}",
        '{"a": 1}{"b": 2}',
        '{"a": 1} or',
        '{"a": "say "hi" now"}',
        "[" * 100_000,
        "9" * 5000,
    ],
    ids=lambda given: given[:20],
)
def test_arguments_beyond_repair_are_shown_whole(given):
    assert arguments_of(given) == {"arguments": given}


@pytest.mark.parametrize("only_ascii", [True, False])
def test_arguments_cut_anywhere_keep_the_start_of_their_text(only_ascii):
    value = 'a "b" \\ é\nc'
    whole = json.dumps({"n": 1, "text": value}, ensure_ascii=only_ascii)
    shown = [arguments_of(whole[:end]) for end in range(whole.index('"a') + 1, len(whole) + 1)]
    assert all(each["n"] == 1 for each in shown)
    assert {each["text"] for each in shown} == {value[:end] for end in range(len(value) + 1)}


@pytest.mark.parametrize(
    ("call", "arguments"),
    [
        ({"type": "custom", "custom": {"name": "f", "input": "free text"}}, {"input": "free text"}),
        ({"name": "f", "args": {"a": 1}}, {"a": 1}),
        ({"name": "f", "arguments": '{"a": 1}'}, {"a": 1}),
    ],
)
def test_other_shapes_of_call_are_functions(call, arguments):
    (message,) = normalised([said("assistant", None, tool_calls=[call])])
    assert message["tool_calls"][0]["function"] == {"name": "f", "arguments": arguments}


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        (None, ""),
        (0, "0"),
        (False, "false"),
        ({}, "{}"),
        ({"text": "é", "page": 2}, '{"text": "é", "page": 2}'),
        (
            [{"type": "file", "name": "a"}, {"type": "image"}],
            '[{"type": "file", "name": "a"}, {"type": "image"}]',
        ),
        (text("a"), "a"),
        (["a", text(""), text(None), text("b")], "a\nb"),
        ([text("a"), {"type": "resource", "uri": "b"}], 'a\n{"type": "resource", "uri": "b"}'),
        ([{"type": "audio", "data": "AAAA"}], left_out("A recording")),
        ([{"type": "image", "data": "AAAA", "mimeType": "image/png"}], left_out("An image")),
    ],
)
def test_any_result_is_text(given, shown):
    assert normalised([said("tool", given)])[0]["content"] == shown


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking": "Hm."},
        {"reasoning": {"summary": [{"type": "summary_text", "text": "Hm."}]}},
        {"thinking_blocks": [{"type": "thinking", "thinking": "Hm.", "signature": "x"}]},
        {"reasoning_details": [{"type": "reasoning.text", "text": "Hm."}]},
        {"content": [{"type": "thinking", "thinking": [text("Hm.")]}, text("Yes.")]},
        {"content": [{"type": "thinking", "thinking": "Hm."}, text("Yes.")], "reasoning_content": "Hm."},
        {"content": [{"type": "redacted_thinking", "data": "x"}, text("Yes.")], "reasoning": "Hm."},
    ],
)
def test_reasoning_in_any_spelling_is_reasoning_once(fields):
    (message,) = normalised([said("assistant", "Yes.") | fields])
    assert (message["reasoning_content"], message["content"]) == ("Hm.", "Yes.")


def test_a_call_that_is_repeated_as_a_part_is_shown_once():
    message = calling("{}", content=[text("Wait."), {"type": "tool_use", "name": "save", "input": {}}])
    assert normalised([message])[0]["content"] == "Wait."


@pytest.mark.parametrize(
    ("part", "shown"),
    [
        ({"type": "file", "file": {"filename": "a", "file_data": encoded("é!".encode())}}, "a:\né!"),
        ({"type": "input_file", "file_data": "data:text/csv;base64," + encoded(b"1,2")}, "1,2"),
        ({"type": "input_file", "file_data": "data:text/plain,a%20b"}, "a b"),
        ({"type": "document", "title": "a", "source": {"type": "text", "data": "b"}}, "a:\nb"),
        ({"type": "document", "source": {"type": "content", "content": [text("a"), text("b")]}}, "a\nb"),
        (
            {"type": "document", "source": {"type": "base64", "data": encoded(b"%PDF-1.4")}},
            left_out("A file"),
        ),
        ({"type": "input_file", "file_data": encoded(b"PK\xff")}, left_out("A file")),
        ({"type": "file", "file": {"file_id": "file-1"}}, left_out("A file")),
    ],
)
@pytest.mark.parametrize("role", ["user", "tool"])
def test_a_text_file_is_shown_and_any_other_is_mentioned(role, part, shown):
    assert normalised([said(role, [part])])[0]["content"] == shown


def test_the_callers_messages_are_left_as_they_are():
    for messages, _ in HISTORIES.values():
        before = copy.deepcopy(messages)
        normalised(messages)
        assert messages == before
