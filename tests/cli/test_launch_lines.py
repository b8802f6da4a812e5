"""`hybridserve serve --dry-run`: the other engines' flags, --config files, and what is checked early."""

import importlib.metadata
import shlex
import subprocess
import sys

import pytest
import typer.main
import yaml

from hybridserve.cli import app, main
from hybridserve.cli.serve import foreign_flags
from hybridserve.cli.serve.known_flags import KnownFlags
from hybridserve.utils.console import log
from hybridserve.utils.foreign_flags import FOREIGN, RENAMED, Takes

SERVE = typer.main.get_command(app).commands["serve"]
OURS = {flag: not each.is_flag for each in SERVE.params[1:] for flag in (*each.opts, *each.secondary_opts)}
NO_EFFECT = "These flags have no effect here: "


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Returns the exit code, standard output and standard error. It runs in an empty folder."""
    monkeypatch.chdir(tmp_path)
    for name in "VLLM_API_KEY", "HF_TOKEN", "HF_HUB_CACHE":
        monkeypatch.setenv(name, "")  # so that it is put back, whatever the command sets
        monkeypatch.delenv(name)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["hybridserve", *shlex.split(line)])
        with pytest.raises(SystemExit) as exit_:
            main()
        return exit_.value.code, *capsys.readouterr()

    level = log.level
    yield run
    log.setLevel(level)


@pytest.fixture
def options(run):
    """Returns what a line that is accepted comes to."""

    def options(line):
        code, printed, errors = run(f"serve --dry-run {line}")
        assert code == 0, errors
        return yaml.safe_load(printed)

    return options


@pytest.fixture
def refusal(run):
    def refusal(line):
        code, printed, errors = run(f"serve --dry-run {line}")
        assert (code, printed) == (2, "") and "hunter2" not in errors
        return errors

    return refusal


@pytest.mark.parametrize(
    ("line", "listed"),
    [
        ("--enforce-eager demo --attention-backend FLASHINFER", "--enforce-eager, --attention-backend"),
        (
            "--no-enable-chunked-prefill --disable-log-requests demo",
            "--no-enable-chunked-prefill, --disable-log",
        ),
        ("-O3 demo", "-O"),
        ("-O 3 demo", "-O"),
        (
            "-cc.mode 3 -cc.custom_ops+ all,-rms_norm demo -cc.pass_config.fuse=true",
            "-cc.mode, -cc.custom_ops+",
        ),
        ("--compilation_config '{}' demo", "--compilation_config"),
        ("demo --cudagraph-capture-sizes 1 2 4 --swap-space 16", "--cudagraph-capture-sizes, --swap-space"),
        ("demo --load-format fastsafetensors --block-size 528", "--load-format, --block-size"),
        ("demo --chunked-prefill-size -1 --page-size 1", "--chunked-prefill-size, --page-size"),
        ("demo --cpu-offload-gb 0.0 --no-enable-lmcache -pp 1", "--cpu-offload-gb, --no-enable-lmcache, -pp"),
        ("demo --disable-sleep-mode --tokenizer-revision main", "--disable-sleep-mode, --tokenizer-revision"),
        (
            "demo --max-cpu-loras 4 --allowed-local-media-path ''",
            "--max-cpu-loras, --allowed-local-media-path",
        ),
        (
            """demo --structured-outputs-config '{"backend": "xgrammar"}'""",
            "--structured-outputs-config.backend",
        ),
    ],
)
def test_a_flag_with_no_effect_takes_its_values_and_is_listed_in_one_line(options, caplog, line, listed):
    assert options(line) == {"model": "demo"}
    (message,) = caplog.messages
    assert message.startswith(NO_EFFECT + listed)


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("--max-model-len auto", {"max-model-len": -1}),
        ("--max-model-len -1 --context-length AUTO", {"max-model-len": -1}),
        (
            "--gpu-memory-util 0.7 --kv-cache-memory 1k",
            {"gpu-memory-utilization": 0.7, "kv-cache-memory-bytes": 1000},
        ),
        ("--disable-prefix-caching --no-disable-uvicorn-access-log", {"enable-prefix-caching": False}),
        ("--tp 4 --ep 4", {"tensor-parallel-size": 4, "enable-expert-parallel": True}),
        ("--ep-size 1 --load-format dummy", {"load-format": "dummy"}),
        ("-tp 2 -n 2 -r 1 --headless", {"tensor-parallel-size": 2, "nnodes": 2, "node-rank": 1}),
        (
            "--sampling-defaults openai --disable-multimodal",
            {"generation-config": "vllm", "language-model-only": True},
        ),
        ("--log-level WARNING --uvicorn-log-level warning", {"log-level": "warning", "access-log": False}),
        ("--structured-outputs-config.reasoning_parser qwen3", {"reasoning-parser": "qwen3"}),
        ("""--limit-mm-per-prompt '{"image": {"count": 2, "width": 9}, "video": 0}'""", {"max-images": 2}),
        (
            """-sc '{"method": "mtp", "moe_backend": "triton"}' --spec-tokens 2""",
            {"speculative-config": {"method": "mtp", "num_speculative_tokens": 2}},
        ),
        (
            "--speculative-algo NEXTN --speculative-num-steps 2 --speculative-num-draft-tokens 2",
            {"speculative-config": {"method": "mtp", "num_speculative_tokens": 2}},
        ),
        (
            "--override-generation-config.top_k 5 --default-chat-template-kwargs.enable_thinking false",
            {
                "override-generation-config": {"top_k": 5},
                "default-chat-template-kwargs": {"enable_thinking": False},
            },
        ),
        (
            """--allowed-origins '["https://a.example"]' --allowed-methods GET POST""",
            {"allowed-origins": ["https://a.example"], "allowed-methods": ["GET", "POST"]},
        ),
    ],
)
def test_another_engines_spelling_sets_our_option(options, line, wanted):
    assert options(f"demo {line}") == {"model": "demo", **wanted}


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--lora-target-modules q_proj", "--lora-target-modules is refused: a LoRA"),
        ("--no-disable-lmcache", "--no-disable-lmcache is refused"),
        ("--cpu-offload-gb 6", "--cpu-offload-gb is refused except as 0: weights are not offloaded"),
        ("--kv-transfer-config.kv_role kv_both", "--kv-transfer-config.kv_role is refused"),
        ("--admin-api-key hunter2", "--admin-api-key is refused"),
        ("--model-checksum", "--model-checksum is refused"),
        ("--headless", "--headless is refused"),
        ("--revision a --tokenizer-revision b", "--tokenizer-revision is refused"),
        (
            """-sc '{"method": "mtp", "rejection_sample_method": "synthetic"}'""",
            "rejection_sample_method is refused",
        ),
        ("--structured-outputs-config.colour red", "no option --structured-outputs-config.colour"),
        ("--load-format gguf", "load_format must be one of"),
        ("--tool-parser-plugin mine.py --tool-call-parser mine", "tool_call_parser must be one of"),
        ("--attention-backend --enforce-eager", "--attention-backend needs a value"),
        ("--enforce-eager=1", "--enforce-eager takes no value"),
        ("--no-attention-backend", "no option --no-attention-backend"),
        ("--port.x 1", "no option --port.x here."),
        ("--max-num 5", "no option --max-num here."),
        ("--max-model-len -2", "max_model_len must be an integer that is at least 1"),
        ("--ssl-keyfile-password hunter2 --ssl-keyfile-password b", "conflicts"),
        ("--api-key a -hunter2", "must be written --api-key=VALUE"),
        ("--api-key a --prot 1", "the nearest is --port"),
        ("--api-key=a hunter2", "the extra word after --api-key"),
        ("--ssl-keyfile-password my hunter2", "the extra word after --ssl-keyfile-password"),
        ("'--api-key hunter2'", "--api-key and its value must be two arguments"),
        ("--chat-template https://user:hunter2@host/t.jinja", "chat template https://host/t.jinja"),
        ("""--kv-transfer-config '{"a": "hunter2"}' --kv-transfer-config {}""", "conflicts"),
        ("--chat-template-content-format openai", "refused except as auto or string"),
        ("--allowed-origins '*' --allowed-methods GET,POST", "must be * or one name"),
        ("--allowed-origins https://a.example/", "no path, slash"),
        ("--allowed-origins '[*]'", "must be a JSON list"),
        ("--api-key", "--api-key needs a value"),
        ("--root-path llm", "starts with /"),
        ("--chat-template chatml", "Cannot read the chat template chatml"),
        ("--generation-config nowhere", "auto, vllm or a folder"),
        ("--generation-config .", "generation_config.json"),
        ("--override-generation-config.top_p 2", "In override_generation_config, top_p"),
        ("--override-generation-config.max_tokens 2", "did you mean 'max_new_tokens'"),
        ("--ssl-certfile missing.pem", "Cannot read ssl_certfile missing.pem"),
        ("--hicache-storage redis://:hunter2/@host", "percent-encoded"),
        ("--uds nowhere/socket", "there is no folder nowhere"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(refusal, line, words):
    assert words in refusal(f"demo {line}")


@pytest.mark.parametrize(
    ("flag", "nearest"),
    [
        ("--prot", "--port"),
        ("--gpu-memory-utilisation", "--gpu-memory-utilization"),
        ("--enforce-egaer", "--enforce-eager"),
        ("--enable-teleportation", None),
        ("--colour", None),
        ("--max-tokens", None),
    ],
)
def test_a_flag_is_suggested_only_when_it_is_near(refusal, flag, nearest):
    assert refusal(f"demo {flag}=hunter2").endswith(
        f"; the nearest is {nearest}.\n" if nearest else "here.\n"
    )


def test_every_entry_of_the_table_does_what_its_section_says():
    for name, flag in FOREIGN.items():
        values = {Takes.NOTHING: [], Takes.ONE: ["7"], Takes.SEVERAL: ["7", "8"]}[flag.takes]
        if flag.refusal:
            with pytest.raises(ValueError, match=f"^{name} is refused"):
                foreign_flags.translate(["demo", name, *values], OURS)
        for accepted in [[value] for value in flag.neutral] or [values] * (not flag.refusal):
            assert foreign_flags.translate(["demo", name, *accepted], OURS) == ["--", "demo"], name
        assert name not in OURS or (flag.neutral and not flag.refusal), f"{name} is ours now"
    known = KnownFlags(OURS)
    for name, ours in RENAMED.items():
        assert name not in OURS and known.find(name.split()[0]) and known.find(ours.split()[0])


def test_a_plug_in_is_never_run(options, tmp_path, caplog):
    (tmp_path / "plugin.py").write_text("raise SystemExit(9)")
    line = "demo --reasoning-parser-plugin plugin.py --reasoning-parser nano_v3"
    assert options(line)["reasoning-parser"] == "nano_v3" and "No plug-in" in caplog.text


def test_a_dry_run_shows_no_secret_and_cannot_be_served_without_them(run, refusal, tmp_path, caplog):
    line = (
        "s3://user:hunter2@bucket/model --api-key hunter2 --hf-token hunter2 --otlp-traces-endpoint hunter2"
    )
    _, printed, errors = run(f"serve {line} --hicache-storage ftp://key:hunter2@host/cache --dry-run")
    shown = {"model": "s3://bucket/model", "hicache-storage": "ftp://host/cache"}
    assert yaml.safe_load(printed) == {**shown, "api-key": None, "hf-token": None}
    assert "hunter2" not in printed + errors + caplog.text
    (tmp_path / "printed.yaml").write_text(printed)
    assert "api-key has no value" in refusal("--config printed.yaml")


def test_a_dry_run_reads_no_model_binds_no_port_and_imports_no_jax():
    program = (
        "import socket, sys; sys.modules['jax'] = socket.socket.bind = socket.socket.connect = None; "
        "from hybridserve.cli import main; main()"
    )
    line = ["serve", "org/absent", "--dry-run", "--hicache-storage-backend=file", "--chat-template={{ 1 }}"]
    done = subprocess.run([sys.executable, "-c", program, *line], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert yaml.safe_load(done.stdout)["model"] == "org/absent"


def test_the_hubs_client_gets_the_folder_and_the_token(tmp_path):
    program = (
        "from hybridserve.cli import app; app(standalone_mode=False); "
        "from huggingface_hub import constants, get_token; print(constants.HF_HUB_CACHE, get_token())"
    )
    line = ["serve", "org/absent", "--dry-run", "--download-dir", str(tmp_path), "--hf-token", "made-up"]
    done = subprocess.run([sys.executable, "-c", program, *line], capture_output=True, text=True)
    assert done.stdout.splitlines()[-1] == f"{tmp_path} made-up", done.stderr


def test_adapters_are_named_as_in_vllm_or_sglang(options, refusal):
    expected = {"model": "demo", "enable-lora": True, "max-loras": 2, "lora-modules": ["a=x", "b=y"]}
    assert options("demo --enable-lora --max-loras 2 --lora-modules a=x b=y") == expected
    assert options("--model-path demo --lora-paths a=x b=y --max-loras-per-batch 2") == expected
    assert "must be NAME=FOLDER" in refusal("demo --lora-modules x")


@pytest.mark.parametrize("line", ["--version", "serve --version", "serve demo --enable-lmcache --version"])
def test_the_version_is_the_packages(run, line):
    assert run(line)[:2] == (0, importlib.metadata.version("hybridserve") + "\n")


CONFIG = """
model: org/a
port: 9000
tensor_parallel_size: 2
max-model-len: 32K
served-model-name: [3.10, "no"]
revision: 0123
enforce-eager: true
disable-radix-cache: yes
enable-lmcache: false
quantization: null
pipeline-parallel-size: 1
speculative-config:
  method: ngram
  prompt_lookup_max: 3
allowed-origins: '["*"]'
override-generation-config: {min_p: 5e-2}
"""
FROM_CONFIG = {
    "model": "org/a",
    "port": 9000,
    "tensor-parallel-size": 2,
    "max-model-len": 32768,
    "served-model-name": ["3.10", "no"],
    "revision": "0123",
    "enable-prefix-caching": False,
    "speculative-config": {"method": "ngram", "prompt_lookup_max": 3},
    "allowed-origins": ["*"],
    "override-generation-config": {"min_p": 0.05},
}


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_config_file_gives_flags_as_they_would_be_typed(options, tmp_path, encoding, newline):
    (tmp_path / "serve.yaml").write_text(CONFIG, encoding, newline=newline)
    assert options("--config serve.yaml") == FROM_CONFIG


def test_what_a_dry_run_prints_is_a_config_file(run, options, tmp_path):
    (tmp_path / "serve.yaml").write_text(CONFIG)
    (tmp_path / "printed.yaml").write_text(run("serve --config=serve.yaml --dry-run")[1])
    assert options("--config printed.yaml") == FROM_CONFIG


@pytest.mark.parametrize(
    ("line", "changed"),
    [
        (
            "org/b --tp 4 --served-model-name c",
            {"model": "org/b", "tensor-parallel-size": 4, "served-model-name": ["c"]},
        ),
        (
            "--enable-prefix-caching --allowed-origins '[]'",
            {"enable-prefix-caching": None, "allowed-origins": None},
        ),
        ("""-sc '{"method": "mtp"}'""", {"speculative-config": {"method": "mtp"}}),
        ("-sc.prompt_lookup_max 4", {"speculative-config": {"method": "ngram", "prompt_lookup_max": 4}}),
    ],
)
def test_the_command_line_wins_over_the_file_under_any_name(options, tmp_path, line, changed):
    (tmp_path / "serve.yaml").write_text(CONFIG)
    wanted = {name: value for name, value in (FROM_CONFIG | changed).items() if value is not None}
    assert options(f"{line} --config serve.yaml") == wanted


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "Cannot read --config serve.yaml"),
        (b"port: 1\napi-key: hunter2: x", "not valid YAML, on line 2"),
        (b"api-key: !hunter2! x", "not valid YAML, on line 1"),
        (b"- port", "must hold flags and their values"),
        (b"host: caf\xe9", "not text in UTF-8"),
        (b"api-key:\nport: 1", "api-key has no value"),
        (b"api-key: ${VLLM_API_KEY}", "a variable that was not expanded"),
        (b"api-key: []", "--api-key needs a value"),
        (b"api-key: [hunter2, null]", "an item of api-key has no value"),
        (b"prot: 1", "In serve.yaml: There is no option --prot here; the nearest is --port"),
        (b"port: 1\nport: 2", "--port 1 conflicts with --port 2"),
        (b"enforce-eager: perhaps", "must be true or false"),
        (b"enable-lmcache: true", "--enable-lmcache is refused"),
        (b"config: serve.yaml", "cannot name another file"),
        (b"hf-overrides: {a: !!python/name:os.getcwd ''}", "not valid YAML"),
    ],
)
def test_a_bad_config_file_gets_one_clear_error(refusal, tmp_path, text, words):
    if text:
        (tmp_path / "serve.yaml").write_bytes(text)
    assert words in refusal("demo --config serve.yaml")
