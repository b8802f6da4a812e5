"""A recorded trace reads the same however it was saved, and a bad one is refused with its place."""

import bz2
import gzip
import json
import lzma
import shutil
import sys
import tarfile

import pytest
import zstandard

from hybridserve.tools.bench.replay.recorded import read_trace
from tests.tools.replay.recordings import agents, conversation, lines, mooncake, write

AGENTS = agents(12)
LINE = mooncake(0, 600, [1, 2])


@pytest.fixture
def expected(tmp_path):
    return read_trace(write(tmp_path / "plain.jsonl", AGENTS), users=3).arrivals


@pytest.fixture
def folder(tmp_path):
    """A file for each conversation, among what else gathers in a folder."""
    (folder := tmp_path / "traces" / "day").mkdir(parents=True)
    for number, record in enumerate(AGENTS):
        (folder / f"trace_{number}.json").write_text(json.dumps(record, indent=2))
    (folder / "README.md").write_text("# Traces")
    (folder / "._trace_1.json").write_bytes(b"\0\5\26\7")
    (folder / "trace_3.json.gz").write_bytes(gzip.compress((folder / "trace_3.json").read_bytes()))
    (folder / "trace_3.json").unlink()
    return folder.parent


def test_a_folder_is_read_in_the_order_of_its_names_and_says_what_it_skips(folder, expected, caplog):
    assert read_trace(folder, users=3).arrivals == expected
    assert "Skipping day/README.md" in caplog.text


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_an_archive_reads_as_its_folder(kind, folder, expected, tmp_path):
    shutil.move(shutil.make_archive(str(tmp_path / "packed"), kind, folder), tmp_path / "download")
    assert read_trace(tmp_path / "download", users=3).arrivals == expected


@pytest.mark.parametrize("compress", [gzip.compress, lzma.compress, bz2.compress, zstandard.compress])
def test_a_compressed_log_is_read_whole_and_refused_if_cut_short(compress, expected, tmp_path):
    packed = compress(lines(AGENTS[:5]).encode()) + compress(lines(AGENTS[5:]).encode())
    (path := tmp_path / "log").write_bytes(packed)
    assert read_trace(path, users=3).arrivals == expected
    path.write_bytes(packed[:-20])
    with pytest.raises(ValueError, match=r"Cannot unpack .*log"):
        read_trace(path)


def test_zstandard_without_its_package_says_what_to_install(tmp_path, monkeypatch):
    (path := tmp_path / "log.zst").write_bytes(zstandard.compress(lines(AGENTS).encode()))
    monkeypatch.setitem(sys.modules, "zstandard", None)
    with pytest.raises(ValueError, match="pip install zstandard"):
        read_trace(path)


@pytest.mark.parametrize(
    "content",
    [
        lines(AGENTS).replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lines(AGENTS).encode("utf-16"),
        b"".join(lines([record]).encode("utf-8-sig") for record in AGENTS),
        json.dumps(AGENTS, indent=1).encode(),
        json.dumps(json.loads(json.dumps(AGENTS), parse_int=float)).encode(),
        lines(AGENTS).replace('"out"', '"café"').encode("latin-1"),
    ],
    ids=["windows", "powershell", "joined", "list", "floats", "latin-1"],
)
def test_text_reads_the_same_as_other_tools_write_it(content, expected, tmp_path):
    (path := tmp_path / "saved.json").write_bytes(content)
    assert read_trace(path, users=3).arrivals == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", " holds no requests"),
        (lines([conversation()]), " holds no requests"),
        ("7z\0\4\0\1", " is neither JSON nor packed"),
        ("timestamp,input_length\n", ", line 1, column 1: this is not valid JSON"),
        (lines([LINE]) * 2 + '{"timestamp": 1, \n', ", line 3: the file ends in the middle"),
        ("[" + lines([LINE]), ", line 1: the file ends in the middle"),
        ('{"timestamp": 1\n' + lines([LINE]), ", line 2, column 1: .* The record starts on line 1"),
        ('{"a":' * 100_000, ", line 1: this JSON is nested too deeply"),
        (lines([LINE, 7]), ", line 2: a JSON object is needed here, not 7"),
        (lines([LINE, {"prompt": "Hi"}]), ", line 2: this is neither a conversation"),
        (lines([LINE, {"timestamp": 1}]), ', line 2: "hash_ids" is missing'),
        (lines([LINE | {"timestamp": "noon"}]), ', line 1: "timestamp" must be a number'),
        (lines([LINE | {"timestamp": float("nan")}]), ', line 1: "timestamp" must be a number'),
        (lines([LINE | {"hash_ids": "1 2"}]), ', line 1: "hash_ids" must be a list'),
        (lines([LINE | {"hash_ids": [1, None]}]), ', line 1: "hash_ids" must hold .*, not None'),
        (lines([LINE | {"input_length": 32}]), ', line 1: an "input_length" of 32 needs 1 hashes of 512'),
        (lines([conversation([1], block_size=0)]), ', line 1: "block_size" must be an integer'),
        (lines([conversation([1], hash_id_scope="day")]), ', line 1: "hash_id_scope" must be one of'),
        (json.dumps(conversation([1], [1, []]), indent=1), ', line 14: request 2: "hash_ids" must hold'),
        (lines([LINE, conversation([1])]), ", line 2 has a conversation .*, line 1 has a Mooncake request"),
        (lines([conversation([1]), conversation([1], block_size=16)]), ", line 2 has .* blocks of 16"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_is_refused_with_its_line_and_the_cause(text, words, tmp_path):
    (path := tmp_path / "bad.jsonl").write_text(text)
    with pytest.raises(ValueError, match=rf"bad\.jsonl{words}"):
        read_trace(path)


def test_a_bad_file_in_an_archive_is_named(tmp_path):
    with tarfile.open(tmp_path / "all.tgz", "w:gz") as tar:
        tar.add(write(tmp_path / "a.json", [conversation([1])]), "day/a.json")
        tar.add(write(tmp_path / "b.json", [{"requests": [{"t": 0}]}]), "day/b.json")
    with pytest.raises(ValueError, match=r'all\.tgz/day/b\.json, line 1: request 1: "hash_ids" is missing'):
        read_trace(tmp_path / "all.tgz")
