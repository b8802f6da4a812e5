"""Fetching from a hub, which here is a mock on loopback that answers as Hugging Face's does."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest
from huggingface_hub import constants

from hybridserve import LLM
from hybridserve.evals.settings import ModelFiles
from hybridserve.models.checkpoint.files import DEMO_FOLDER, find_checkpoint, read_model_config
from hybridserve.options import EngineOptions
from hybridserve.setup.model import abstract_model
from hybridserve.setup.startup import find_tokenizer
from hybridserve.tools.batch.model_identity import ModelIdentity
from hybridserve.tools.convert import convert
from tests import commands
from tests.engines import engine, on_worker_of
from tests.recorded import MODELS, cases, replay

command = commands.command

COMMIT, EARLIER = "0123456789" * 4, "abcdef0123" * 4
COMMITS = {"main": COMMIT, COMMIT: COMMIT, "v1": EARLIER, "refs/pr/1": EARLIER, EARLIER: EARLIER}
TRAVELLING = {
    "additional_chat_templates/tool_use.jinja": b"{{ tools }}",
    "chat_template.json": b'{"chat_template": "{{ messages }}"}',
    "vocab.json": b"{}",
    "merges.txt": b"#version: 0.2",
    "LICENSE": b"Free.",
}
OTHERS = {"checkpoint-500/model.safetensors": b"", "checkpoint-500/config.json": b"{}"}
FILES = {path.name: path.read_bytes() for path in Path(MODELS["llama"]).iterdir()} | TRAVELLING | OTHERS
TREES = {COMMIT: FILES, EARLIER: {path.name: path.read_bytes() for path in DEMO_FOLDER.iterdir()}}
"""Every repository has these two commits, which hold different models."""
REFUSALS = {
    "gated": (401, {"X-Error-Code": "GatedRepo"}),
    "unapproved": (403, {"X-Error-Code": "GatedRepo"}),
    "narrow-token": (403, {"X-Error-Message": "Please enable access to public gated repositories"}),
    "private": (401, {"X-Error-Message": "Invalid username or password."}),
    "anothers": (404, {"X-Error-Code": "RepoNotFound"}),
    "expired-token": (401, {"X-Error-Message": "Invalid credentials in Authorization header"}),
}
LISTED = "gated", "unapproved", "narrow-token"
"""Anyone can list these, and only their files are refused."""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        is_api, name = path.startswith("/api/"), path.partition("/org/")[2].partition("/")[0]
        revision = re.search(r"/(?:revision|tree|resolve)/([^/]+)", path)
        commit = COMMITS.get(unquote(revision[1]) if revision else "main")
        if name in REFUSALS and not (is_api and name in LISTED):
            self.answer(*REFUSALS[name])
        elif commit is None:
            self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        elif "/tree/" in path:
            files = TREES[commit].items()
            tree = [{"type": "file", "path": n, "size": len(c), "oid": digest(c)} for n, c in files]
            self.answer(200, {}, json.dumps(tree).encode())
        elif is_api:
            self.answer(200, {}, json.dumps({"id": f"org/{name}", "sha": commit}).encode())
        else:
            content = TREES[commit][path.partition(f"/{commit}/")[2]]
            self.answer(200, {"X-Repo-Commit": commit, "ETag": digest(content)}, content)

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, headers, content=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(content))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content * (self.command == "GET"))

    def log_message(self, *_):
        pass


def digest(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield
        server.shutdown()


@pytest.mark.parametrize("name", REFUSALS)
def test_a_gated_or_private_repository_says_to_log_in(name):
    with pytest.raises(ValueError, match=r"log in with `hf auth login`, or set HF_TOKEN") as refusal:
        LLM(f"org/{name}")
    assert ("is gated" in str(refusal.value)) == (name in ("gated", "unapproved"))


def test_repeated_fetches_of_a_model_show_one_progress_bar(capsys):
    for weights in False, True, False, True:
        find_checkpoint("org/repeated", weights=weights)
    assert len(re.findall(r"Fetching \d+ files: +0%", capsys.readouterr().err)) == 1


def test_templates_and_vocabularies_are_fetched_and_converted_and_other_folders_are_not(tmp_path):
    folder = find_checkpoint("org/open", weights=True)
    assert {name for name in TRAVELLING | OTHERS if (folder / name).exists()} == TRAVELLING.keys() - {
        "LICENSE"
    }
    convert("org/open", str(tmp_path / "out"))
    assert {name: (tmp_path / "out" / name).read_bytes() for name in TRAVELLING} == TRAVELLING


@on_worker_of("recall")
@pytest.mark.parametrize("tokenizer", [None, "org/open"])
def test_a_revision_gives_its_own_weights_tokenizer_and_template(tokenizer, tmp_path):
    llm = engine("recall", model="org/open", revision="v1", tokenizer=tokenizer)
    replay(llm, cases("recall")[:1])
    assert llm.get_tokenizer().chat_template == (DEMO_FOLDER / "chat_template.jinja").read_text()
    assert [path.name for path in tmp_path.glob("cache/*/snapshots/*")] == [EARLIER]


@pytest.mark.parametrize("revision", ["v1", "refs/pr/1", EARLIER])
def test_a_revision_that_was_fetched_opens_offline_and_no_other_stands_in(revision, monkeypatch):
    folder = find_checkpoint("org/open", weights=True, revision=revision)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_checkpoint("org/open", weights=True, revision=revision) == folder
    with pytest.raises(ValueError, match="could not be fetched from the hub at revision 'v2'"):
        find_checkpoint("org/open", weights=True, revision="v2")


@pytest.mark.parametrize(
    ("model", "revision", "words"),
    [
        ("org/open", "v2", "org/open has no revision 'v2'"),
        ("org/open", "", "revision must be a string that names"),
        ("org/open", 1, "revision must be a string that names"),
        ("org/open", "../v1", "revision must be a string that names"),
        (MODELS["llama"], "v1", "only for a model on the hub"),
    ],
)
def test_a_revision_that_cannot_be_had_is_refused(model, revision, words):
    with pytest.raises(ValueError, match=words):
        LLM(model, revision=revision)


def test_another_repositorys_tokenizer_comes_from_its_main_branch_with_no_weights(tmp_path):
    folder = find_tokenizer("org/open", tmp_path, EngineOptions(revision="v1", tokenizer="org/other"))
    assert folder.name == COMMIT and not list(folder.glob("*.safetensors"))


def test_a_draft_model_has_its_own_revision():
    def drafter(**keys):
        drafting = {"method": "draft_model", "model": "org/draft", **keys}
        options = EngineOptions(revision="v1", speculative_config=drafting)
        return abstract_model(read_model_config(DEMO_FOLDER), options).drafter

    assert drafter(revision="v1")
    with pytest.raises(ValueError, match="In the draft model org/draft: Its vocabulary has 256 tokens"):
        drafter()


def test_plan_convert_jobs_and_evaluations_follow_the_revision(command, tmp_path):
    assert command("plan", "org/open", "--revision", "v1")[1] == command("plan", "demo")[1].replace(
        "demo", "org/open"
    )
    assert command("convert", "org/open", tmp_path / "out", "--revision", "v1")[0] == 0
    assert read_model_config(tmp_path / "out") == read_model_config(DEMO_FOLDER)
    pinned, local = ("org/open", EngineOptions(revision="v1")), ("demo", EngineOptions())
    assert ModelIdentity(*pinned).digest() == ModelIdentity(*local).digest()
    assert ModelFiles(*pinned).digest == ModelFiles(*local).digest
