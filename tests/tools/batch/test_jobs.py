"""A job keeps what it has finished, goes on from there, and never mixes two jobs' rows."""

import fcntl
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time

import pytest
from safetensors.numpy import load_file, save_file
from tqdm import tqdm

from hybridserve.engine.thread import EngineThread
from hybridserve.models.checkpoint.files import DEMO_FOLDER
from hybridserve.text.input_processor import InputProcessor
from tests import commands
from tests.engines import MAX_REQUESTS, on_worker_of
from tests.recorded import FIXTURES, cases

pytestmark = on_worker_of("recall")
command = commands.command
SAMPLE = FIXTURES / "batch"
GREEDY = "--temperature", 0, "--dtype", "float32"


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def notes(count, most_tokens=3):
    """Of uneven lengths, so that they finish out of order."""
    draws = random.Random(0)
    return [
        {"prompt": f"Notes: otter {row}.", "max_tokens": draws.randint(1, most_tokens), "ignore_eos": True}
        for row in range(count)
    ]


def rows_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def replies(rows):
    return [(row["index"], row["prompt"], [reply["token_ids"] for reply in row["outputs"]]) for row in rows]


def keep_rows(path, count):
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:count]))


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def job(command, tmp_path, output):
    """Runs `generate` on these records, into `output`."""

    def run(records, *flags, model="demo"):
        return command("generate", model, "-i", write(tmp_path / "in.jsonl", records), "-o", output, *flags)

    return run


def test_a_stopped_job_keeps_its_rows_and_resumes_to_the_same_samples(job, output, monkeypatch):
    records, flags, updates = notes(100), ("--temperature", 2, "--seed", 5), iter(range(1, 101))

    def interrupt_at_row_52(bar, *_):
        if getattr(bar, "total", None) == 100 and next(updates) == 52:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(tqdm, "update", interrupt_at_row_52)
        assert job(records, *flags)[0] == 130
    kept = output.read_text()
    assert [row["index"] for row in rows_in(output)] == list(range(52))

    code, _, errors = job(records, *flags)
    assert (code, output.read_text()) == (2, kept)
    assert "52 of the 100 rows" in errors and "--resume" in errors

    assert job(records, *flags, "--resume")[0] == 0 and output.read_text().startswith(kept)
    resumed = rows_in(output)
    assert job(records, *flags)[0] == 0
    assert replies(resumed) == replies(rows_in(output))
    assert [row["prompt"] for row in resumed] == [record["prompt"] for record in records]


def test_a_row_that_is_too_long_gets_an_error_and_the_others_their_answers(job, output):
    records = [*notes(1), {"prompt": "1" * 2000, "id": 7}, {"prompt": "a", "top_p": 2}, *notes(2)]
    assert job(records)[0] == 1
    rows = rows_in(output)
    assert ["outputs" in row for row in rows] == [True, False, False, True, True]
    assert "2,000 tokens" in rows[1]["error"]["message"] and rows[1]["extra"] == {"id": 7}
    assert "top_p must be" in rows[2]["error"]["message"]
    keep_rows(output, 4)
    assert (job(records, "--resume")[0], len(rows_in(output))) == (1, 5)


def test_a_fault_of_form_in_the_last_row_stops_the_job_before_it_starts(job, output):
    code, _, errors = job([*notes(3), {"question": "a"}], model="./never-opened")
    assert (code, output.exists()) == (2, False) and "line 4" in errors


def test_the_sample_of_format_1_resumes_to_transformers_tokens(command, output):
    shutil.copy(SAMPLE / "stopped.jsonl", output)
    whole = output.read_text().rpartition("\n")[0]
    code, _, _ = command(
        "generate", "demo", "-i", SAMPLE / "prompts.jsonl", "-o", output, *GREEDY, "--resume"
    )
    assert code == 0 and output.read_text().startswith(whole)
    assert [row["outputs"][0]["token_ids"] for row in rows_in(output)] == [
        case["token_ids"] for case in cases("recall")[:3]
    ]


def test_a_job_cut_at_any_byte_resumes(job, output):
    job(records := notes(2), *GREEDY)
    whole, expected = output.read_bytes(), replies(rows_in(output))
    first = whole.index(b"\n")
    for size in 0, 5, first - 1, first, first + 1, first + 20, len(whole) - 1, len(whole):
        output.write_bytes(whole[:size])
        assert job(records, *GREEDY, "--resume")[0] == 0
        assert replies(rows_in(output)) == expected


def test_resume_names_what_differs_and_leaves_the_file_alone(job, output):
    job(records := notes(3), "--top-k", 5)
    keep_rows(output, 2)
    kept = output.read_text()
    for other, flags, words in [
        (notes(4), ("--top-k", 5), "other prompts (3 rows, and now there are 4)"),
        (records[::-1], ("--top-k", 5), "other prompts"),
        (records, (), "--top-k (5, and now it is the default)"),
        (records, ("--top-k", 5, "--chat"), "--chat"),
        (records, ("--top-k", 5, "--seed", 1), "--seed"),
        (records, ("--top-k", 5, "--quantization", "int8"), "--quantization"),
    ]:
        code, _, errors = job(other, *flags, "--resume")
        assert (code, output.read_text()) == (2, kept) and words in errors
    assert job(records, "--top-k", 5, "--no-enable-prefix-caching", "--max-num-seqs", 2, "--resume")[0] == 0


def test_resume_knows_a_model_by_its_content_and_not_by_its_path(job, output, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    job(records := notes(2))
    copy = shutil.copytree(DEMO_FOLDER, tmp_path / "copy")
    keep_rows(output, 1)
    assert job(records, "--resume", model=copy)[0] == 0

    tensors = load_file(copy / "model.safetensors")
    save_file(tensors | {min(tensors): -tensors[min(tensors)]}, copy / "model.safetensors")
    keep_rows(output, 1)
    code, _, errors = job(records, "--resume", model=copy)
    assert (code, len(rows_in(output))) == (2, 1) and "another model" in errors


def test_a_job_resumes_only_with_the_same_overrides_however_they_are_written(job, output):
    records, flags = notes(2), ("--resume", "--hf-overrides")
    assert job(records, *flags, '{"eos_token_id": 2, "max_position_embeddings": 9000}')[0] == 0
    keep_rows(output, 1)
    assert "another --hf-overrides" in job(records, "--resume")[2]
    assert job(records, *flags, '{"max_position_embeddings":9000,"eos_token_id":2}')[0] == 0


def test_rows_are_never_named_for_weights_that_replaced_the_loaded_ones(job, output, tmp_path, monkeypatch):
    copy, start = shutil.copytree(DEMO_FOLDER, tmp_path / "copy"), EngineThread.__init__

    def replace_weights_once_loaded(self, engine):
        start(self, engine)
        shutil.copy(DEMO_FOLDER / "model.safetensors", copy / "next").replace(copy / "model.safetensors")

    monkeypatch.setattr(EngineThread, "__init__", replace_weights_once_loaded)
    code, _, errors = job(notes(2), model=copy)
    assert (code, output.exists()) == (2, False) and "changed while it was being read" in errors


@pytest.mark.parametrize("flags", [(), ("--resume",)])
@pytest.mark.parametrize("text", ["my notes", '{"prompt": "a"}\n', '{"index": 0, "prompt": "a"}'])
def test_a_file_that_is_not_an_output_is_never_overwritten(job, output, text, flags):
    output.write_text(text)
    code, _, errors = job(notes(2), *flags)
    assert (code, output.read_text()) == (2, text) and "not an output of generate" in errors


def test_an_output_with_a_row_missing_or_of_a_later_format_is_refused(job, output):
    job(records := notes(3))
    first, _, third = rows_in(output)
    write(output, [first, third])
    assert "line 2: this is not the job's next row" in job(records, "--resume")[2]
    write(output, [first | {"job": {"format": 2}}])
    assert "has the format 2" in job(records, "--resume")[2]


def test_rows_from_standard_output_are_not_resumed_and_not_overwritten_if_partial(command, job, output):
    output.write_text(command("generate", "demo", "a", "b", "--max-tokens", 1)[1])
    assert "does not say what job made it" in job(notes(3), "--resume")[2]
    assert "may be partial" in job(notes(3))[2]
    assert job(notes(2))[0] == 0


def test_a_finished_output_outlives_a_job_that_writes_no_row(job, output):
    job(notes(2))
    kept = output.read_text()
    assert (job([{"prompt": ""}])[0], output.read_text()) == (2, kept)


def test_two_jobs_cannot_write_to_one_file(job, output):
    with output.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        code, _, errors = job(notes(2), "--resume")
    assert code == 2 and "Another job" in errors


def test_rows_in_memory_are_bounded_even_behind_a_long_reply(job, output, monkeypatch):
    submit, submitted, ahead = EngineThread.submit, [], []

    def counted(self, requests, listener):
        submitted.append(len(requests))
        ahead.append(sum(submitted) - (output.read_text().count("\n") if output.exists() else 0))
        return submit(self, requests, listener)

    monkeypatch.setattr(EngineThread, "submit", counted)
    assert job([{"prompt": "a", "max_tokens": 150, "ignore_eos": True}, *notes(99, most_tokens=1)])[0] == 0
    assert max(submitted) <= 4 * MAX_REQUESTS and max(ahead) <= 16 * MAX_REQUESTS


def test_a_prompt_that_is_repeated_gets_other_samples_unless_it_has_a_seed(job, output):
    record = {"prompt": "a", "max_tokens": 8, "ignore_eos": True}
    job([record, record, record | {"seed": 3}, record | {"seed": 3}], "--seed", 1, "--temperature", 100)
    first, second, third, fourth = (row["outputs"][0]["token_ids"] for row in rows_in(output))
    assert first != second and third == fourth


def test_what_no_flag_or_row_sets_is_the_checkpoints(job, output, tmp_path):
    copy = shutil.copytree(DEMO_FOLDER, tmp_path / "copy")
    (copy / "generation_config.json").write_text('{"top_k": 1}')
    case = cases("recall")[0]
    job([{"messages": case["messages"], "temperature": 100, "max_tokens": 8}], model=copy)
    assert rows_in(output)[0]["outputs"][0]["token_ids"] == case["token_ids"][:8]


def test_chat_does_not_drop_a_rows_images(job, monkeypatch):
    from_chat, seen = InputProcessor.from_chat, []

    def noted(self, request_id, messages, *rest, **more):
        seen.append(messages[0]["content"])
        return from_chat(self, request_id, messages, *rest, **more)

    monkeypatch.setattr(InputProcessor, "from_chat", noted)
    code, _, _ = job([{"prompt": "What?", "multi_modal_data": {"image": "data:,"}}], "--chat")
    assert seen == [[{"type": "image", "image": "data:,"}, {"type": "text", "text": "What?"}]]
    assert code == 2  # this model takes no images


@pytest.mark.slow
def test_a_job_killed_at_random_moments_has_an_unbroken_runs_rows_and_tokens(command, job, output, tmp_path):
    records, draws = notes(600, most_tokens=12), random.Random(13)
    job(records, *GREEDY)
    expected, broken = replies(rows_in(output)), tmp_path / "broken.jsonl"
    arguments = ["generate", "demo", "-i", tmp_path / "in.jsonl", "-o", broken, *GREEDY, "--resume"]
    small = ["--max-num-seqs", 4, "--max-num-batched-tokens", 16]  # few programs to compile

    def written():
        return broken.read_bytes().count(b"\n") if broken.exists() else 0

    for _ in range(3):
        target, process = (
            written() + draws.randint(1, 100),
            subprocess.Popen(
                [sys.executable, "-m", "hybridserve", *map(str, arguments + small)],
                env=os.environ | {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"},
            ),
        )
        try:
            while written() < target and process.poll() is None:
                time.sleep(0.002)
            time.sleep(draws.uniform(0, 0.02))
        finally:
            process.kill()
        assert process.wait() == -signal.SIGKILL and target <= written() < len(records)
    assert command(*arguments)[0] == 0
    assert replies(rows_in(broken)) == expected


def test_rows_start_by_priority_and_one_is_refused_without_the_policy(job, output):
    records = [{"prompt": "Notes: otter", "max_tokens": 1, "priority": priority} for priority in (0, -1)]
    job(records, "--scheduling-policy", "priority", "--max-num-seqs", 1)
    assert [row["num_cached_tokens"] > 0 for row in rows_in(output)] == [True, False]
    output.unlink()
    job(records)
    first, second = rows_in(output)
    assert "error" not in first and "priority scheduling is not enabled" in second["error"]["message"]
