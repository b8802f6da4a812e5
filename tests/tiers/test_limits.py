"""A container's memory, and a shutdown's time."""

import contextlib
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from hybridserve import AsyncLLM
from hybridserve.server import address, lifecycle
from hybridserve.server.options import ServerOptions
from hybridserve.tiers import writer
from hybridserve.tiers.host import FLAG
from hybridserve.tools.plan.fit import find_config
from hybridserve.utils import host_memory
from tests.engines import engine, on_worker_of
from tests.servers import wait_until

pytestmark = on_worker_of("recall")


@pytest.mark.parametrize(
    ("groups", "files", "limit"),
    [
        ("0::/", {"memory.max": "1000"}, 1000),
        (
            "0::/pod/own",
            {"pod/memory.max": "2000", "pod/own/memory.max": "max", "other/memory.max": "1"},
            2000,
        ),
        ("5:cpu:/a\n4:memory:/docker/id", {"memory/memory.limit_in_bytes": "3000"}, 3000),
        ("4:memory:/", {"memory/memory.limit_in_bytes": "9223372036854771712"}, None),
        ("0::/", {"memory.max": "max"}, None),
    ],
)
def test_host_memory_is_the_least_that_any_enclosing_cgroup_allows(
    groups, files, limit, tmp_path, monkeypatch
):
    monkeypatch.setattr(host_memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host_memory, "_PROCESS_CGROUPS", tmp_path / "own")
    physical = host_memory.host_bytes()
    for name, content in (files | {"own": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert host_memory.host_bytes() == (limit or physical)


@pytest.mark.parametrize(("signals", "shutdown_timeout"), [(1, 0), (2, 300)])
def test_a_slow_store_holds_up_a_server_only_until_its_deadline_or_a_second_signal(
    signals, shutdown_timeout, tmp_path, monkeypatch, caplog
):
    caplog.set_level("INFO", "hybridserve")
    monkeypatch.setattr(writer, "QUIET_SECONDS", 0)
    monkeypatch.setattr(lifecycle, "_GRACE_SECONDS", 0.1)
    llm, answers = engine("recall", hicache_storage=tmp_path, front=AsyncLLM), threading.Event()
    llm._engine.tiers.store.put = lambda *_: answers.wait(3)
    llm._engine.tiers.writer.submit(["0" * 64], {"0" * 64: FLAG})

    def send_signals():
        wait_until(lambda: signal.getsignal(signal.SIGTERM) != signal.SIG_IGN)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
        if signals == 2:
            wait_until(lambda: "Waiting for" in caplog.text)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)

    options = ServerOptions(served_model_name=["m"], access_log=False, shutdown_timeout=shutdown_timeout)
    with contextlib.ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.SIG_IGN))
        stack.callback(answers.set)
        stack.enter_context(ThreadPoolExecutor(1)).submit(send_signals)
        with llm:
            assert lifecycle.serve(llm, stack.enter_context(address.bind("127.0.0.1", 0)), options)
    assert "with 1 prefixes unwritten" in caplog.text


def test_plan_lists_the_presets_when_a_bare_name_is_not_found():
    with mock.patch("huggingface_hub.snapshot_download", side_effect=OSError("404")):
        with pytest.raises(ValueError, match=r"not a folder.*qwen3\.5-0\.8b, qwen3\.5-4b"):
            find_config("qwen3.5-8b")
        with pytest.raises(ValueError, match=r"check its name\.$"):
            find_config("owner/name")
