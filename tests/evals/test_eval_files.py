"""Evaluation files as people save them give the clean file's suite, or an error with the line and cause."""

import json

import pytest

from hybridserve.evals.suites import open_suite
from hybridserve.evals.suites.expectations import Expectation
from hybridserve.outputs import CompletionOutput, ToolCall
from tests.recorded import FIXTURES

LINES = (FIXTURES / "eval" / "questions.jsonl").read_text(encoding="utf-8")
ARRAY = json.dumps([json.loads(line) for line in LINES.splitlines()], indent=2, ensure_ascii=False)


@pytest.fixture
def identity(tmp_path):
    """It covers every field of every record."""

    def of(data):
        (path := tmp_path / "questions.txt").write_bytes(data)
        return open_suite(str(path), 0, limit=None, max_tokens=None, chat=False).identity()

    return of


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\n \n\n"])
@pytest.mark.parametrize("text", [LINES, ARRAY], ids=["lines", "array"])
def test_encodings_line_ends_and_arrays_change_nothing(identity, text, newline, encoding):
    assert identity(text.replace("\n", newline).encode(encoding)) == identity(LINES.encode())


def test_another_expected_answer_is_another_suite(identity):
    assert identity(LINES.replace('"expected": 907', '"expected": 908').encode()) != identity(LINES.encode())


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ('{"prompt": "b", "expected": "c",}', "not valid JSON"),
        ('{"prompt": "b", "answer": "c"}', 'give "expected"'),
        ('{"prompt": "b", "Expected": "c"}', "did you mean 'expected'"),
        ('{"prompt": "b", "expected": " "}', "must be text, a number"),
        ('{"prompt": "b", "expected": NaN}', "must be text, a number"),
        ('{"prompt": "b", "expected": []}', "must be text, a number"),
        ('{"prompt": "b", "expected": "(", "match": "regex"}', "not a regular expression"),
        ('{"prompt": "b", "expected": "c", "match": "fuzzy"}', "one of answer, contains, exact, regex"),
        ('{"prompt": "b", "expected": "c", "max_tokens": 0}', "max_tokens must be"),
        ('{"prompt": "b", "expected": "c", "id": "1"}', "has the id '1' too"),
        ('{"messages": [], "expected_tool_calls": ["f"]}', "must be a list like"),
    ],
)
def test_a_bad_record_is_refused_with_its_line(identity, record, cause):
    with pytest.raises(ValueError, match=f"questions.txt, line 3: .*{cause}"):
        identity(b'{"prompt": "a", "expected": "b", "id": 1}\r\n\r\n' + record.encode())


def met(fields, content, *calls):
    made = [ToolCall("id", name, json.dumps(arguments)) for name, arguments in calls]
    reply = CompletionOutput(
        0, f"48 no</think>{content}", [], None, None, "stop", None, content, "48 no", made
    )
    return Expectation.from_fields({"messages": []} | fields).met_by(reply)


@pytest.mark.parametrize(
    ("fields", "right", "wrong"),
    [
        ({"expected": 48}, ["It is 48.", "48", "答案是48。"], ["482", "148", "4.48", "48.5", ""]),
        ({"expected": 48.0}, ["48"], ["480"]),
        ({"expected": ["no", "false"]}, ["No!", "It is false"], ["not", "snow"]),
        ({"expected": "l\u2019e\u0301te"}, ["L'éte", "l\u2019e\u0301te"], ["l'éteint", "l'éteà"]),
        ({"expected": "北京"}, ["是北京市"], ["南京"]),
        ({"expected": "A b", "match": "exact"}, [" A b\n"], ["a b", "A b."]),
        ({"expected": r"\d+ km$", "match": "regex"}, ["It is 3 km"], ["3 km away"]),
    ],
)
def test_an_answer_is_looked_for_in_the_content_alone(fields, right, wrong):
    assert [text for text in right + wrong if met(fields, text)] == right


def test_tool_calls_must_be_the_expected_ones_in_any_order():
    one, other = ("f", {"x": 1, "y": 2}), ("g", {})
    fields = {"expected_tool_calls": [{"name": name, "arguments": given} for name, given in (one, other)]}
    assert met(fields, "", other, ("f", {"y": 2, "x": 1.0}))
    assert not any(
        met(fields, "", *calls) for calls in ([one], [one, other, other], [("f", {"x": 1}), other])
    )
    assert met({"expected_tool_calls": []}, "") and not met({"expected_tool_calls": []}, "", one)


def test_a_call_that_was_cut_off_is_a_wrong_answer():
    expectation = Expectation.from_fields(
        {"messages": [], "expected_tool_calls": [{"name": "f", "arguments": {}}]}
    )
    cut_off = [ToolCall("0", "f", "{")]
    assert not expectation.met_by(CompletionOutput(0, "", [], None, None, "length", None, "", None, cut_off))
