"""Fetching from a hub, which here is a mock on loopback that answers as Hugging Face's does."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

from hybridserve import LLM
from hybridserve.models.checkpoint.files import find_checkpoint
from hybridserve.tools.convert import convert
from tests.recorded import MODELS

COMMIT = "0123456789" * 4
TRAVELLING = {
    "additional_chat_templates/tool_use.jinja": b"{{ tools }}",
    "chat_template.json": b'{"chat_template": "{{ messages }}"}',
    "vocab.json": b"{}",
    "merges.txt": b"#version: 0.2",
    "LICENSE": b"Free.",
}
OTHERS = {"checkpoint-500/model.safetensors": b"", "checkpoint-500/config.json": b"{}"}
FILES = {path.name: path.read_bytes() for path in Path(MODELS["llama"]).iterdir()} | TRAVELLING | OTHERS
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
        if name in REFUSALS and not (is_api and name in LISTED):
            self.answer(*REFUSALS[name])
        elif "/tree/" in path:
            tree = [{"type": "file", "path": n, "size": len(c), "oid": digest(c)} for n, c in FILES.items()]
            self.answer(200, {}, json.dumps(tree).encode())
        elif is_api:
            self.answer(200, {}, json.dumps({"id": f"org/{name}", "sha": COMMIT}).encode())
        else:
            content = FILES[path.partition(f"/{COMMIT}/")[2]]
            self.answer(200, {"X-Repo-Commit": COMMIT, "ETag": digest(content)}, content)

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
