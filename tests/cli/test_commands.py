"""The commands, through their real entry point."""

import json
import re

import pytest

from hybridserve.cache.coordinator import Coordinator
from tests import commands
from tests.engines import on_worker_of
from tests.recorded import MODELS, cases

pytestmark = on_worker_of("recall")
CASE = cases("recall")[0]
command = commands.command


def test_demo_answers_right_and_reuses_more_each_turn(command):
    code, out, _ = command("demo")
    reused = [int(count) for count in re.findall(r"\[(\d+) of", out)]
    assert code == 0
    assert re.findall(r"It is (\w+ \d+)", out) == ["heron 907", "yak 236", "otter 482", "puffin 564"]
    assert reused[0] == 0 and reused == sorted(set(reused))


def test_generate_takes_every_kind_of_line_in_one_batch(command, tmp_path):
    lines = [
        {"messages": CASE["messages"], "id": "a"},
        {"prompt_token_ids": CASE["prompt_token_ids"], "max_tokens": 3, "logprobs": 0},
        {"prompt": "Notes:", "logit_bias": {"20": 100}, "max_tokens": 2},
    ]
    output = tmp_path / "out.jsonl"
    code, _, _ = command(
        "generate", "demo", "--temperature", 0, "-o", output, stdin="\n".join(map(json.dumps, lines))
    )
    chat, raw, biased = map(json.loads, output.read_text().splitlines())
    assert code == 0
    assert (chat["outputs"][0]["text"], chat["extra"]) == (CASE["text"], {"id": "a"})
    assert raw["outputs"][0]["cumulative_logprob"] == pytest.approx(sum(CASE["logprobs"][:3]), abs=1e-3)
    assert biased["outputs"][0]["text"] == ".."


def test_generate_takes_prompts_as_arguments(command):
    code, out, _ = command("generate", "demo", "one", "two", "--chat", "--max-tokens", 2, "--seed", 1)
    prompts = [json.loads(line)["prompt"] for line in out.splitlines()]
    assert (code, prompts) == (
        0,
        [f"<|im_start|>user\n{p}<|im_end|>\n<|im_start|>assistant\n<think>\n" for p in ("one", "two")],
    )


def test_chat_keeps_its_history_until_reset(command):
    said = (
        "What is the code for zebra?\n\nWhat is the code for rabbit?\n/reset\nWhat is the code for puffin?\n"
    )
    code, out, errors = command(
        "chat", "demo", "--system", CASE["messages"][0]["content"], "--temperature", 0, stdin=said
    )
    first, second, third = map(int, re.findall(r"of (\d+) prompt tokens", errors))
    assert (code, re.findall(r"It is (\w+ \d+)", out)) == (0, ["zebra 120", "rabbit 779", "puffin 507"])
    assert first == third < second


def test_commands_say_which_tier_served(command, tmp_path):
    flags = "--max-tokens", 2, "--hicache-storage", tmp_path
    assert "prompt tokens reused;" in command("chat", "demo", *flags, stdin="Hello.")[2]
    assert "prompt tokens reused from storage" in command("chat", "demo", *flags, stdin="Hello.")[2]
    assert (
        json.loads(command("generate", "demo", "Hello.", "--chat", *flags)[1])["cache"]["tier"] == "storage"
    )


def test_bench_times_cold_prefill_with_no_help_from_a_tier(command, monkeypatch, tmp_path):
    monkeypatch.setattr(Coordinator, "restore", lambda *_, **__: 1 / 0)
    flags = "--input-len", 64, "--batch-size", 1, "--repeats", 1, "--hicache-storage", tmp_path
    assert command("bench", "demo", *flags)[0] == 0 and list(tmp_path.glob("*/*.entry"))


def test_bench_reuses_all_that_was_seen(command):
    code, out, _ = command("bench", "demo", "--input-len", 64, "--batch-size", 2, "--repeats", 1, "--json")
    figures = json.loads(out)
    assert (code, list(figures["decode_tokens_per_second"])) == (0, ["2"])
    assert figures["hit_rate"] == figures["best_possible_hit_rate"] > 0.5


@pytest.mark.slow
def test_bench_reports_what_speculation_gains(command):
    flags = "--input-len", 64, "--batch-size", 1, "--repeats", 1, "--speculative-config", '{"method": "mtp"}'
    code, out, _ = command("bench", "demo", *flags, "--prompt", "What is the code for yak?", "--json")
    gain = json.loads(out)["speculation"]["1"]
    assert (code, gain["acceptance_rate"]) == (0, 1)
    assert gain["speed_up"] * gain["step_cost"] == pytest.approx(2)
    assert "breaks even" in command("bench", "demo", *flags)[1]


def test_results_never_overwrite_their_prompts(command, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("Notes:")
    code, _, errors = command("generate", "demo", "-i", prompts, "-o", prompts)
    assert (code, prompts.read_text()) == (2, "Notes:")
    assert "overwrite" in errors


def test_doctor_checks_each_op_and_fails_on_a_fault(command, monkeypatch):
    code, out, _ = command("doctor", MODELS["llama"], "--hicache-size", 1e6)
    assert (code, re.findall(r"(\w+) +xla +matches", out)) == (
        0,
        ["page_write", "paged_attention", *["matvec"] * 3, "gated_matmul"],
    )
    monkeypatch.setattr("hybridserve.setup.kernel_checks.problem_with", lambda *_: "it is wrong")
    code, out, _ = command("doctor", "demo")
    assert (code, "matches" in out) == (1, False)
    assert len(set(re.findall(r"(\w+) +xla +FAILED: it is wrong", out))) == 6


@pytest.mark.parametrize(
    ("arguments", "stdin", "cause"),
    [
        (["generate", "demo", ""], "", "prompt 1: The prompt is empty."),
        (["generate", "demo"], "\n\n" + "1" * 2000, "line 3: The prompt has 2,000 tokens"),
        (["generate", "demo"], '{"prompt_token_ids": [999]}', "line 1: The token id 999"),
        (["generate", "demo"], '{"prompt": "a", "top_p": 2}', "line 1: top_p must be"),
        (["generate", "demo", "a", "-o", "/no/such/file"], "", "Cannot write"),
        (["generate", "demo", "-i", "/no/such/file"], "", "Cannot read"),
        (["generate", "demo", "a", "-o", "out.jsonl.gz"], "", "cannot end in .gz"),
        (["generate", "demo", "a", "--resume"], "", "--resume needs --output"),
        (["generate", "demo", "a", "--prompt-field", "q"], "", "--prompt-field is for a file"),
        (["generate", "./nowhere", "a"], "", "no folder"),
        (["chat", "demo", "--speculative-config", "mtp"], "", "speculative_config must be a dict or JSON"),
        (["chat", "demo", "--dtype", "int3"], "", "dtype must be one of"),
    ],
)
def test_bad_input_gets_one_sentence_and_no_traceback(command, arguments, stdin, cause):
    code, out, errors = command(*arguments, stdin=stdin)
    assert (code, out) == (2, "")
    assert errors.splitlines()[-1].startswith("hybridserve: error: ") and cause in errors.splitlines()[-1]
    assert "Traceback" not in errors
