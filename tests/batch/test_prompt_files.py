"""Prompt files as people save them give the clean file's prompts, or an error with the line and cause."""

import json

import pytest

from hybridserve.batch.prompt_files import Format, read_prompts

RECORDS = [{"prompt": "héron\u2028🦊"}, {"prompt": " two", "max_tokens": 3, "id": 7}]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def read(tmp_path, data, name="prompts", form=Format.AUTO):
    (tmp_path / name).write_bytes(data)
    return [entry.fields for entry in read_prompts(tmp_path / name, form)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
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
        ("a".encode("utf-16-le"), "no byte order mark"),
        (b"\n \n", "no prompts"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, data, cause):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, data)
