"""`hybridserve serve`: launch lines, and the process."""

import contextlib
import json
import re
import shlex
import signal
import socket
import subprocess
import sys

import pytest

from hybridserve import async_llm
from hybridserve.cli import main
from hybridserve.server import address, lifecycle
from tests.engines import fp8_copy, on_worker_of, random_tokens
from tests.server.talk import COMPLETIONS, PROMPT, answer, assert_completes_a_tool_loop, assert_error, events
from tests.servers import connected

pytestmark = on_worker_of("recall")
VLLM_LINE = """demo --tensor-parallel-size 1 --max-model-len 10000 --reasoning-parser qwen3
    --enable-prefix-caching --kv-cache-dtype bfloat16
    --speculative-config '{"method":"mtp","num_speculative_tokens":1}'
    --served-model-name NAME --enable-auto-tool-choice --tool-call-parser qwen3_coder"""
SGLANG_LINE = """--model-path {model} --trust-remote-code --tp-size 8 --mem-fraction-static 0.8
    --speculative-algo NEXTN --enable-hierarchical-cache --hicache-size 8"""
BACKEND, EXTRA = "--hicache-storage-backend", "--hicache-storage-backend-extra-config"
REDIS = "redis://:hunter2@127.0.0.1:1"


@pytest.fixture
def launch(monkeypatch, capsys):
    """Returns the exit code, standard error, and the settings that would have been served."""
    settings = {}
    monkeypatch.delenv("VLLM_API_KEY", raising=False)

    class Unloaded:
        def __init__(self, model, **options):
            settings.update(options, model=model)

        def __enter__(self):
            return self

        def __exit__(self, *_):
            pass

    def run(line, *, port=0, engine_lives=True):
        def serve(llm, sock, options):
            settings.update(vars(options), bound=sock.getsockname()[0])
            return engine_lives

        settings.clear()
        monkeypatch.setattr(async_llm, "AsyncLLM", Unloaded)
        monkeypatch.setattr(lifecycle, "serve", serve)
        monkeypatch.setattr(sys, "argv", ["hybridserve", "serve", f"--port={port}", *shlex.split(line)])
        with pytest.raises(SystemExit) as exit_:
            main()
        for name in settings.keys() & {"speculative_config", "hf_overrides"}:
            settings[name] = json.loads(settings[name])
        return exit_.value.code, capsys.readouterr().err, dict(settings)

    return run


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("demo", {"bound": "127.0.0.1", "served_model_name": ["demo"], "api_key": None}),
        (VLLM_LINE, {"max_model_len": 10000, "kv_cache_dtype": "bfloat16", "served_model_name": ["NAME"]}),
        (
            "--model-path demo --tp-size 1 --mem-fraction-static 0.8 --context-length 262144 "
            "--speculative-algo NEXTN --host localhost",
            {"gpu_memory_utilization": 0.8, "max_model_len": 262144, "speculative_config": {"method": "mtp"}},
        ),
        (
            "--model=demo --speculative-algorithm NEXTN --speculative-num-steps 3 --speculative-eagle-topk 1 "
            "--speculative-num-draft-tokens 4",
            {"speculative_config": {"method": "mtp", "num_speculative_tokens": 3}},
        ),
        (
            "demo --speculative-config.method ngram --speculative_config.prompt_lookup_max=3",
            {"speculative_config": {"method": "ngram", "prompt_lookup_max": 3}},
        ),
        (
            "demo --disable-radix-cache --max-running-requests 3 --chunked-prefill-size 64 --page-size 32",
            {
                "enable_prefix_caching": False,
                "max_num_seqs": 3,
                "max_num_batched_tokens": 64,
                "block_size": 32,
            },
        ),
        (
            "-tp 1 demo --max_model_len=32K --context-length 32768 --dtype half --random-seed 7 -pp 1",
            {"model": "demo", "max_model_len": 32768, "dtype": "float16", "seed": 7},
        ),
        (
            """demo --allowed-media-domains a.example b.example:81 --limit-mm-per-prompt '{"image": 3}'""",
            {"allowed_media_domains": ["a.example", "b.example:81"], "max_images": 3},
        ),
        (
            "demo --language-model-only --limit-mm-per-prompt.image 0 --limit-mm-per-prompt.video 0",
            {"language_model_only": True, "max_images": 0},
        ),
        (
            """org/a --revision v1 --tokenizer-path org/b --tokenizer-mode auto --speculative-algo STANDALONE
                --speculative-draft-model org/c --speculative-draft-model-revision 123""",
            {
                "revision": "v1",
                "tokenizer": "org/b",
                "speculative_config": {"method": "draft_model", "model": "org/c", "revision": "123"},
            },
        ),
        (
            """demo --json-model-override-args '{"text_config": {"head_dim": 8}}' --rope-theta 500
                --hf_overrides.text_config.rope_parameters.rope_type=yarn""",
            {
                "hf_overrides": {
                    "text_config": {"head_dim": 8, "rope_parameters": {"rope_type": "yarn"}},
                    "rope_theta": 500,
                }
            },
        ),
        ("demo --dp-size 2 -q fp8", {"data_parallel_size": 2, "quantization": "fp8"}),
        (
            "demo --tp 2 --nccl-init-addr [::1]:5000",
            {"tensor_parallel_size": 2, "master_addr": "[::1]", "master_port": 5000},
        ),
        (
            "demo --served-model-name a_b c --api-key=--x_y --enable-metrics --tool-call-parser qwen25",
            {"served_model_name": ["a_b", "c"], "api_key": ["--x_y"], "tool_call_parser": "qwen25"},
        ),
        (
            "demo --enable-hierarchical-cache --hicache-ratio 1.5 --hicache-write-policy write_through "
            f"--hicache-storage-prefetch-policy timeout {BACKEND} file --hicache-storage /prefixes",
            {"enable_hierarchical_cache": True, "hicache_ratio": 1.5, "hicache_storage": "/prefixes"},
        ),
        (f"demo --hicache-storage {REDIS} {BACKEND} redis", {"hicache_storage": REDIS}),
        (
            f"""demo {BACKEND} mooncake {EXTRA} '{{"master_server_address": "127.0.0.1:1",
                "protocol": "tcp", "device_name": "", "global_segment_size": "4gb"}}'""",
            {"hicache_storage": "mooncake://127.0.0.1:1?protocol=tcp&segment_size=4gb"},
        ),
    ],
)
def test_both_engines_launch_lines_work(launch, line, wanted):
    code, errors, settings = launch(line)
    assert code == 0, errors
    assert {name: settings[name] for name in wanted} == wanted


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", ["needs a MODEL"]),
        ("--served-model-name a demo", ["before --served-model-name"]),
        ("demo --dist-init-addr leader", ["--dist-init-addr must be HOST:PORT"]),
        ("demo --allowed-media-domains *.example", ["HOST or HOST:PORT", "*.example"]),
        ("""demo --limit-mm-per-prompt '{"video": 1}'""", ["--limit-mm-per-prompt.video is refused"]),
        ("demo --hf-overrides yarn", ["--hf-overrides must be a JSON object"]),
        ("""demo --hf-overrides '{"rope_theta": 1}' --rope-theta 2""", ["conflicts with --rope-theta 2"]),
        ("demo -pp 2", ["-pp is refused except as 1"]),
        ("demo --max-modle-len 5", ["--max-modle-len", "nearest is --max-model-len"]),
        ("demo --max-model-len", ["needs a value"]),
        ("demo --model other", ["demo conflicts with --model other"]),
        ("demo --max-model-len 5 --context-length 6", ["--max-model-len 5", "--context-length 6"]),
        ("demo --enable-prefix-caching --disable-radix-cache", ["conflicts"]),
        ("""demo --speculative-algo NEXTN -sc '{"method": "ngram"}'""", ["conflicts"]),
        ("demo --speculative-algo NEXTN --speculative-eagle-topk 4", ["except as 1", "a chain"]),
        ("demo --speculative-num-steps 2", ["needs --speculative-algorithm"]),
        ("demo --tool-call-parser mistral", ["qwen3_coder", "mistral"]),
        ("demo --api-key ''", ["api_key must not be empty"]),
        *((f"demo --api-key '{key}'", ["was not expanded"]) for key in ("$KEY", "$(key)", "${KEY:-x}")),
        (
            "demo --enable-lmcache --max-logprobs 5",
            ["--enable-lmcache is refused", "--max-logprobs is refused"],
        ),
        (f"demo {BACKEND} hf3fs", ["file, mooncake", "hf3fs"]),
        (f"demo {BACKEND} mooncake", ["--hicache-storage mooncake://"]),
        (f"demo {BACKEND} file --hicache-storage {REDIS}", ["file conflicts", "redis://127.0.0.1:1"]),
        (f"demo --hicache-storage {REDIS}/0 --hicache_storage={REDIS}/1", [":1/0 conflicts", ":1/1"]),
        (f"demo --enable-hierarchical-cache {REDIS}", ["demo conflicts"]),
        (f"demo {BACKEND} {REDIS}", ["must be one of"]),
        (f"demo {BACKEND} file {EXTRA} {{}}", ["only with"]),
        (f"demo {BACKEND} mooncake {EXTRA} {{{REDIS}", ["master_server_address"]),
        (f"demo {EXTRA} {{{REDIS} {EXTRA} {{}}", ["conflicts"]),
        (f"""demo {BACKEND} mooncake {EXTRA} '{{"master_server_address": "a", "tenant": 1}}'""", ["tenant"]),
    ],
)
def test_what_we_lack_is_refused_by_name_before_the_model_loads(launch, line, words):
    code, errors, settings = launch(line)
    assert (code, settings) == (2, {})
    assert all(word in errors for word in words), errors
    assert "hunter2" not in errors


def test_the_file_back_end_has_a_folder_of_its_own(launch, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert launch(f"demo {BACKEND} file")[2]["hicache_storage"] == str(tmp_path / "hybridserve" / "prefixes")


def test_the_key_comes_from_vllms_variable_unless_a_flag_gives_one(launch, monkeypatch, caplog):
    monkeypatch.setenv("VLLM_API_KEY", "hunter2")
    assert launch("demo")[2]["api_key"] == ["hunter2"]
    assert "VLLM_API_KEY" in caplog.text and "hunter2" not in caplog.text
    assert launch("demo --api-key other")[2]["api_key"] == ["other"]
    monkeypatch.setenv("VLLM_API_KEY", " ")
    code, errors, settings = launch("demo")
    assert (code, settings) == (2, {}) and "VLLM_API_KEY must not be empty" in errors


def test_the_default_name_lacks_the_login_of_the_models_url(launch):
    settings = launch("s3://user:hunter2@bucket/model")[2]
    assert settings["served_model_name"] == ["s3://bucket/model"] and "hunter2" in settings["model"]


def test_trusting_remote_code_is_said_to_change_nothing(launch, caplog):
    assert launch("demo --trust-remote-code")[0] == 0
    assert "no checkpoint's code" in caplog.text


def test_a_port_is_taken_from_the_moment_that_a_model_starts_loading(launch):
    with address.bind("127.0.0.1", 0) as loading:
        code, errors, settings = launch("demo", port=loading.getsockname()[1])
    assert (code, settings) == (2, {}) and "--port" in errors


def test_a_port_can_be_used_again_at_once():
    with address.bind("127.0.0.1", 0) as first:
        address.listen(first)
        with socket.create_connection(place := first.getsockname()):
            first.accept()[0].close()
    with address.bind(*place) as second:
        address.listen(second)


def test_the_engines_death_is_a_failing_exit(launch):
    assert launch("demo", engine_lives=False)[0] == 1


@contextlib.contextmanager
def launched(line, prelude="pass"):
    program = f"{prelude}; from hybridserve.cli import main; main()"
    command = [sys.executable, "-c", program, "serve", *shlex.split(line), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            root = next(found[0] for logged in process.stderr if (found := re.search(r"http://\S+", logged)))
            with connected(root) as url:
                yield process, url
        finally:
            process.kill()


@pytest.mark.slow
def test_the_vllm_line_serves_tool_loops_and_drains_on_sigterm():
    with launched(VLLM_LINE) as (process, url):
        for stream in False, True:
            assert_completes_a_tool_loop(url.client, "NAME", stream=stream)
        body = PROMPT | {"max_tokens": 300, "ignore_eos": True, "stream": True}
        with url.http.stream("POST", COMPLETIONS, json=body) as response:
            process.send_signal(signal.SIGTERM)
            assert events(response.read().decode())[-1]["choices"][0]["finish_reason"] == "length"
        assert process.wait(timeout=120) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "forcing",
    ["", pytest.param("--speculative-config.draft_cache sidecar", marks=pytest.mark.exhaustive)],
    ids=["packed", "sidecar"],
)
def test_the_sglang_line_serves_a_sharded_hybrid_with_drafts_and_a_host_tier(forcing):
    model = fp8_copy()[0]
    config = json.loads((model / "config.json").read_text())
    assert "mtp_num_hidden_layers" in config["text_config"].keys() - config.keys()
    body = {"prompt": random_tokens(12, seed=0), "max_tokens": 6, "temperature": 0, "return_token_ids": True}
    with launched(f"{SGLANG_LINE.format(model=model)} {forcing}") as (process, url):
        assert url.http.get("/health").status_code == 200
        (cold,) = answer(url, COMPLETIONS, body)["choices"]
        url.http.post("/reset_prefix_cache").raise_for_status()
        (restored,) = answer(url, COMPLETIONS, body)["choices"]
        assert len(cold["token_ids"]) == 6 and restored["token_ids"] == cold["token_ids"]
        url.wait_for(**{"request_success_total{length}": 2})
        metrics = url.metrics()
        assert metrics["prefix_cache_tier_hits_total{host}"] == 11
        assert metrics["host_tier_budget_bytes"] == 8e9 and metrics["spec_decode_num_draft_tokens_total"]
        assert ("pool_size{draft}" in metrics) == bool(forcing)
        process.send_signal(signal.SIGTERM)
        assert process.wait(timeout=120) == 0


@pytest.mark.slow
def test_the_process_fails_when_its_engine_dies():
    with launched("demo", "from hybridserve.engine.core import Engine; Engine.step = None") as (process, url):
        assert_error(url.http.post(COMPLETIONS, json=PROMPT), 503, "engine has stopped")
        assert process.wait(timeout=120) == 1
        assert "Traceback" in process.stderr.read()
