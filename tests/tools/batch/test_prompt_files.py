"""Prompt files as people save them give the clean file's prompts, or an error with the line and cause."""

import csv
import gzip
import io
import json
import tracemalloc

import pytest

from hybridserve.tools.batch.prompt_files import Format, PromptFile, read_prompts

RECORDS = [{"prompt": "héron\u2028🦊"}, {"prompt": " two", "max_tokens": 3, "id": 7}]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def read(tmp_path, data, name="prompts", form=Format.AUTO, **options):
    (tmp_path / name).write_bytes(data)
    return [entry.fields for entry in read_prompts(tmp_path / name, form, **options)]


def table(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n  \n\n"])
def test_encodings_line_ends_and_blank_lines_change_nothing(tmp_path, encoding, newline):
    assert read(tmp_path, LINES.replace("\n", newline).encode(encoding)) == RECORDS
    text = "".join(record["prompt"] + newline for record in RECORDS)
    assert read(tmp_path, text.encode(encoding)) == [{"prompt": record["prompt"]} for record in RECORDS]


def test_an_indented_json_array_stands_for_its_items(tmp_path):
    assert read(tmp_path, json.dumps(RECORDS, indent=2).encode()) == RECORDS


def test_text_that_looks_like_json_can_be_read_as_text(tmp_path):
    assert read(tmp_path, b'{"name": ', form=Format.TEXT) == [{"prompt": '{"name": '}]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'{"prompt": "a"}\n\n{"prompt": "b",}\n', "line 3: this is not valid JSON"),
        (b'{"prompt": "a"}\n{"text": "b"}\n', "line 2: give exactly one of"),
        (b'{"prompt": "a", "max_token": 3}', "line 1: .* did you mean 'max_tokens'"),
        (b'{"prompt": "a"}\n3\n', "line 2: expected a JSON object"),
        ("a\nhéron".encode("cp1252"), "line 2: this is not valid Unicode"),
        (b"a\n" * 9000 + b"\xe9\n", "line 9001: this is not valid Unicode"),
        (b"PK\x03\x04\x14\x00\x06\x00", "line 1: this is binary data"),
        (gzip.compress(b"a\nb\n", mtime=0)[:-6], "damaged or incomplete gzip"),
        (b'[{"prompt": "a"},\n{"prompt": "b"}', "line 2: .*ends inside an array"),
        (b'[{"prompt": "a"}\n{"prompt": "b"}]', "line 2: this is not valid JSON"),
        (b'{"prompt": "a", "max_tokens": 1, "max_completion_tokens": 2}', "line 1: .* differ"),
        (b'{"messages": [], "multi_modal_data": {"image": "data:"}}', 'line 1: "multi_modal_data" needs'),
        (b"id,prompt\n1,a\n2,b, and c\n", "line 3: this row has 3 cells, and the header.* has 2"),
        (b'id,prompt\n1,"a\n2,b\n', "line 2: this is not valid CSV"),
        (b"id,prompt,prompt\n1,a,b\n", "more than one column named 'prompt'"),
        (b"id,question,answer\n1,a,b\n", "--prompt-field; .* columns 'id', 'question', 'answer'"),
        (b'{"id": 1, "question": "a"}', "--prompt-field; the fields are 'id', 'question'"),
        (b"id,prompt\n", "no prompts .* below its header"),
        (b"\n \n", "no prompts"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, data, cause):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, data)


def test_a_csv_with_a_line_break_in_quotes_has_two_prompts(tmp_path):
    data = b'prompt\n"one,\nand ""more"""\ntwo\n'
    assert read(tmp_path, data, "prompts.csv") == [{"prompt": 'one,\nand "more"'}, {"prompt": "two"}]


@pytest.mark.parametrize("name", ["prompts.csv", "prompts.txt", "prompts"])
@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_tables_dialect_changes_nothing(tmp_path, name, delimiter, quoting):
    awkward, long = ' a,b;c\td|e\n\n"f"', "x" * 200_000
    rows = [["id", "Prompt", "Max tokens"], ["007", awkward, 3], ["", "", ""], ["8", long, ""]]
    data = table(rows, delimiter=delimiter, quoting=quoting).encode("utf-8-sig")
    assert read(tmp_path, data, name) == [
        {"id": "007", "prompt": awkward, "max_tokens": 3},
        {"id": "8", "prompt": long},
    ]


@pytest.mark.parametrize(
    ("option", "cell", "value"),
    [
        ("temperature", "0,5", 0.5),
        ("temperature", "1.000", 1.0),
        ("max_tokens", "12.0", 12),
        ("max_tokens", "1.000", "1.000"),
        ("ignore_eos", "TRUE", True),
        ("stop", "12", "12"),
        ("stop", '["a", "b"]', ["a", "b"]),
        ("logit_bias", '{"13": -5}', {"13": -5}),
    ],
)
def test_a_cell_becomes_its_options_type_unless_that_would_be_a_guess(tmp_path, option, cell, value):
    (fields,) = read(tmp_path, table([["prompt", option], ["1", cell]], delimiter=";").encode())
    assert (fields, type(fields[option])) == ({"prompt": "1", option: value}, type(value))


def test_a_csv_with_no_header_does_not_lose_its_first_prompt(tmp_path):
    with pytest.raises(ValueError, match="--prompt-field; the first row names the columns 'one'"):
        read(tmp_path, b"one\ntwo\n", "prompts.csv")


def test_text_with_commas_stays_text(tmp_path):
    lines = ["Answer this one for me, question, please", "a,b"]
    assert read(tmp_path, "\n".join(lines).encode()) == [{"prompt": line} for line in lines]


@pytest.mark.parametrize("name", ["prompts.jsonl.gz", "prompts"])
def test_gzip_is_known_by_its_content(tmp_path, name):
    assert read(tmp_path, gzip.compress(LINES.encode("utf-16")), name) == RECORDS


def test_with_a_prompt_field_the_other_fields_are_data(tmp_path):
    chat = [{"role": "user", "content": "b"}]
    records = [{"q": "a", "seed": "x", "expected": "1"}, {"q": chat, "prompt": "c", "priority": 2}]
    (path := tmp_path / "set.json").write_text(json.dumps(records))
    first, second = read_prompts(path, Format.AUTO, ("expected",), "q")
    assert (first.fields, first.extra) == ({"prompt": "a", "expected": "1"}, {"seed": "x"})
    assert (second.fields, second.extra) == ({"messages": chat}, {"prompt": "c", "priority": 2})
    with pytest.raises(ValueError, match="'Q', but the fields are 'q', 'seed', 'expected'"):
        read_prompts(path, Format.AUTO, prompt_field="Q")


def test_max_completion_tokens_is_max_tokens(tmp_path):
    assert read(tmp_path, b'{"prompt": "a", "max_completion_tokens": 3}') == [
        {"prompt": "a", "max_tokens": 3}
    ]


@pytest.mark.parametrize(
    "field",
    [{"stop_regex": "a"}, {"best_of": 2}, {"guided_regex": "a"}, {"top_logprobs": 2}, {"echo": True}],
)
def test_an_option_that_would_do_nothing_is_refused_by_name(tmp_path, field):
    with pytest.raises(ValueError, match=f"line 1: {next(iter(field))} is not"):
        read(tmp_path, json.dumps({"prompt": "a", **field}).encode())


def test_a_data_sets_usual_columns_and_neutral_values_are_data(tmp_path):
    record = {"prompt": "a", "reasoning": "b", "documents": ["c"], "best_of": 1}
    assert read(tmp_path, json.dumps(record).encode()) == [record]


def test_json_may_be_cut_into_pieces_anywhere(tmp_path, monkeypatch):
    records = [*RECORDS, {"prompt": "\\ " * 30, "ignore_eos": False, "score": -1.5e-7}]
    for size in range(1, 40):
        monkeypatch.setattr("hybridserve.tools.batch.prompt_files._PIECE", size)
        assert read(tmp_path, json.dumps(records).encode(), "prompts.json") == records


def test_an_array_on_one_line_is_not_held_in_memory(tmp_path):
    (path := tmp_path / "prompts.json").write_text(json.dumps([{"prompt": "x" * 2000}] * 4000))
    tracemalloc.start()
    try:
        with PromptFile(path, Format.AUTO) as file:
            rows = sum(1 for _ in file)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert rows == 4000 and peak < path.stat().st_size / 8


def test_editing_a_file_does_not_change_a_job_that_has_opened_it(tmp_path):
    (path := tmp_path / "prompts.txt").write_text("a\n")
    with PromptFile(path, Format.AUTO) as file:
        path.write_text("b\nc\n")
        assert [entry.fields for entry in file] == [{"prompt": "a"}]
