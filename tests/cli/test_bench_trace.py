"""`hybridserve bench --trace`, at Qwen3.5-4B's sizes."""

import json
import re

import pytest

from hybridserve.cli import bench
from tests import commands
from tests.tools.replay.recordings import conversation, mooncake, write

command = commands.command
GIB = 1 << 30
TURNS = [range(200 + 10 * turn) for turn in range(4)]
"""A conversation that grows to 14,720 tokens, whose pages take 460 MiB."""


@pytest.fixture
def recording(tmp_path):
    return write(tmp_path / "agents.jsonl", [conversation(*TURNS)] * 6)


@pytest.fixture
def report(command):
    def run(*flags):
        code, out, errors = command("bench", "--json", "--trace", *flags)
        assert code == 0, errors
        return json.loads(out)[0]

    return run


def test_with_ample_memory_only_new_tokens_are_prefilled(report, recording):
    result = report(recording, "--users", 6, "--kv-cache-memory-bytes", 20 * GIB)
    assert (result["requests"], result["users"], result["cache_bytes"]) == (24, 6, {"given": 20 * GIB})
    assert result["ours"] == result["lru"] == result["clairvoyant"] == {"given": 6 * 64 * 230}


def test_a_size_may_have_a_suffix(report, recording):
    for text, nbytes in ("3G", 3 * GIB), ("1.5GiB", 3 * GIB // 2), ("2g", 2 * 10**9), ("900MB", 900 * 10**6):
        assert report(recording, "--kv-cache-memory-bytes", text)["cache_bytes"] == {"given": nbytes}


def test_the_size_that_a_refusal_suggests_can_be_pasted(command, report, recording):
    errors = command("bench", "--trace", recording, "--kv-cache-memory-bytes", 56)[2]
    least = re.search(r"to (\S+) or more", errors)[1]
    assert report(recording, "--kv-cache-memory-bytes", least)["cache_bytes"] == {"given": int(least)}


def test_a_small_cache_serves_one_user_but_not_six(report, recording):
    one, six = (report(recording, "--users", users, "--kv-cache-memory-bytes", GIB) for users in (1, 6))
    assert one["ours"]["given"] == one["new_tokens"]
    assert six["new_tokens"] < six["clairvoyant"]["given"] <= six["ours"]["given"] <= six["prompt_tokens"]
    assert six["lru"]["given"] == six["prompt_tokens"]


def test_a_host_tier_helps_as_far_as_its_size_allows(report, recording):
    flags = recording, "--kv-cache-memory-bytes", GIB, "--hicache-size"
    small, large = report(*flags, 0.1), report(*flags, 10_000)  # more than this machine has
    assert small["restored"]["given"] == 0 < large["restored"]["given"]
    assert small["ours"]["given"] > large["ours"]["given"] == large["lru"]["given"] == large["new_tokens"]
    assert report(*flags[:-1], "--hicache-ratio", 3)["host_bytes"] == {"given": 3 * GIB}


def test_states_take_room_in_the_host_tier(report, tmp_path):
    """The pages of these conversations take 0.2 GB, and a state for each takes 2 GB."""
    path = write(tmp_path / "short.jsonl", [conversation([1], [1, 2])] * 40)
    flags = path, "--users", 40, "--kv-cache-memory-bytes", GIB // 4, "--hicache-size"
    small, large = report(*flags, 0.5), report(*flags, 20)
    assert small["ours"]["given"] > small["lru"]["given"] == large["ours"]["given"] == large["new_tokens"]


def test_the_model_and_its_options_give_the_sizes(report, recording):
    tokens = 6 * 64 * 220
    plain, fp8 = report(recording), report(recording, "--kv-cache-dtype", "fp8")
    assert plain["working_set_bytes"] - fp8["working_set_bytes"] == tokens * 16384
    assert report(recording, "qwen3.5-0.8b")["working_set_bytes"] < fp8["working_set_bytes"]


def test_a_cache_larger_than_the_engine_can_use_is_reported(report, recording, caplog):
    report(recording, "--kv-cache-memory-bytes", 100 * GIB + 1)
    assert "uses at most" not in caplog.text
    report(recording, "--kv-cache-memory-bytes", 100_000 * GIB)
    assert "uses at most" in caplog.text


def test_a_mooncake_turn_resumes_at_the_last_whole_block_of_the_one_before(report, tmp_path):
    path = write(tmp_path / "chat.jsonl", [mooncake(0, 1100, [0, 1, 2]), mooncake(1, 1700, [0, 1, 3, 4])])
    result = report(path, "--kv-cache-memory-bytes", GIB)
    assert result["ours"]["given"] == result["new_tokens"] == 1100 + 1700 - 1024


def test_a_trace_that_reuses_nothing_is_replayed_with_the_least_cache(report, tmp_path):
    assert report(write(tmp_path / "one.json", [conversation([1, 2])]))["ours"] == {"least": 128}


def test_a_plot_varies_the_cache_or_else_the_host_tier_behind_a_given_one(report, recording, tmp_path):
    flags = recording, "--kv-cache-memory-bytes", GIB, "--plot", (plot := tmp_path / "plot.svg")
    sizes = list(report(*flags)["cache_bytes"].values())
    assert GIB in sizes and len(sizes) > 3 and sizes == sorted(sizes)
    assert all(words in plot.read_text() for words in ("agents.jsonl, 6 users", "Cache, GiB", "LRU"))
    assert all(words in plot.read_text() for words in ("(log scale)", "Chosen: 1.0 GiB"))
    result = report(*flags, "--enable-hierarchical-cache")
    assert {*result["cache_bytes"].values()} == {GIB} and {0, 2 * GIB} < {*result["host_bytes"].values()}
    assert "Host tier, GiB, behind a device cache of 1.0 GiB" in plot.read_text()


def test_the_table_has_a_row_for_each_trace_and_size(command, recording, tmp_path):
    other = write(tmp_path / "chat.jsonl", [mooncake(0, 600, [0, 1])])
    flags = "--trace", recording, "--trace", other, "--kv-cache-memory-bytes", 20 * GIB
    assert command("bench", *flags)[1].splitlines()[-4:] == [
        "| Trace | Cache | hybridserve | LRU | Clairvoyant |",
        "| --- | ---: | ---: | ---: | ---: |",
        "| agents.jsonl, 6 users | 20.0 GiB | 1.00 | 1.00 | 1.00 |",
        "| chat.jsonl | 20.0 GiB | 1.00 | 1.00 | 1.00 |",
    ]


def test_a_generated_trace_has_its_own_default_length_and_three_sizes(report, monkeypatch):
    monkeypatch.setattr(bench, "TRACE_REQUESTS", 400)
    result = report("best-of-n")
    assert (result["requests"], [*result["ours"]]) == (400, ["a tenth", "a half", "ample"])
    assert result["new_tokens"] == result["lru"]["ample"] < result["ours"]["ample"] < result["prompt_tokens"]


def test_what_would_be_ignored_or_fail_later_is_refused_before_any_replay(command, recording, caplog):
    for flags, words in [
        (("--users", 2), "--users needs --trace"),
        (("--trace", "chat"), "an archive, or one of chats"),
        (("--trace", "chats", "--repeats", 1), "--repeats cannot go with --trace"),
        (("--trace", "chats", "--no-enable-prefix-caching"), "--no-enable-prefix-caching cannot go with"),
        (("--trace", "chats", "--users", 2), "--users is for a recorded trace"),
        (("--trace", "chats", "--num-requests", 1), "raise --num-requests"),
        (("--trace", "all", "--num-requests", 100), "cannot hold the longest of them"),
        (("--trace", recording, "--num-requests", 5), "--num-requests is for a generated trace"),
        (("--trace", recording, "--hicache-storage", "folder"), "--hicache-storage cannot go with"),
        (("--trace", recording, "--kv-cache-memory-bytes", 56), "A cache of 56 bytes cannot hold"),
        (("--trace", recording, "--kv-cache-memory-bytes", "3 gigs"), "one of the suffixes k, m, g"),
        (("--trace", recording, "--plot", "plot.txt"), "must be one of .svg"),
        (("--trace", recording, "--plot", recording / "plot.svg"), "a folder that exists"),
    ]:
        code, _, errors = command("bench", *flags)
        assert code == 2 and words in errors
    assert "Replaying" not in caplog.text
