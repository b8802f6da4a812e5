"""Real processes, joined by jax.distributed on loopback."""

import collections
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.engines import options_for
from tests.recorded import MODELS

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("hosts")]

ROOT = Path(__file__).parents[2]
LOST_WITHIN_SECONDS = 120
ON_RANKS = options_for("qwen3_5_moe+mtp2@2x2ep")
UNCOMPILED = options_for("qwen3_5_moe@1x2")


class Host:
    def __init__(self, options, log):
        # Each host must work out its own share of simulated devices.
        environment = {name: value for name, value in os.environ.items() if name != "JAX_NUM_CPU_DEVICES"}
        self._log = log
        with log.open("w") as errors:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "tests.runner.host_script", json.dumps(options)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                cwd=ROOT,
                env=environment | {"JAX_PLATFORMS": "cpu"},
            )

    def hear(self):
        for line in self.process.stdout:
            if line.startswith("said "):
                return json.loads(line.removeprefix("said "))
        pytest.fail(self._log.read_text())

    def ask(self, order):
        print(order, file=self.process.stdin, flush=True)
        return self.hear()

    def assert_exits(self, code, words=""):
        assert self.process.wait(LOST_WITHIN_SECONDS) == code, self._log.read_text()
        assert words in self._log.read_text()


@pytest.fixture
def start(tmp_path):
    hosts = []

    def two_hosts(options, *, initialised=False, **on_follower):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        meeting = {"nnodes": 2, "master_addr": "127.0.0.1", "master_port": port}
        meeting = {"initialise_first": f"127.0.0.1:{port}"} if initialised else meeting
        for rank, own in enumerate([{}, on_follower]):
            every = options | meeting | {"node_rank": rank, "kv_cache_memory_bytes": 16 << 20} | own
            hosts.append(Host(every, tmp_path / f"{rank}.log"))
        return hosts

    yield two_hosts
    for host in hosts:
        with host.process:
            host.process.kill()


def test_two_hosts_give_the_recorded_answers_until_the_follower_is_killed_in_a_step(start):
    leader, follower = start(ON_RANKS)
    leader.hear()
    answered = leader.ask("answer")
    assert answered["cached"][0] < 190 < answered["cached"][1]
    assert all(rank["draft_tokens"] for rank in answered["ranks"])

    follower.process.send_signal(signal.SIGSTOP)
    assert leader.ask("get stuck") == "stepping"
    follower.process.kill()
    leader.assert_exits(1, "Host 1 was lost")


def test_killing_an_idle_leader_ends_the_follower(start):
    leader, follower = start(UNCOMPILED)
    leader.hear()
    leader.process.kill()
    follower.assert_exits(1, "Host 0 was lost")


def test_hosts_read_their_own_slices_fit_the_least_memory_and_end_at_close(start):
    leader, follower = start(UNCOMPILED, kv_cache_memory_bytes=1 << 20)
    read = [leader.hear()]
    assert 0 < leader.ask("measure pools") <= 1 << 20
    leader.ask("close")
    follower.assert_exits(0)
    assert "only one engine" in leader.ask("start again")
    leader.process.stdin.close()
    leader.assert_exits(0)

    for reads in *read, follower.hear():
        shares = collections.Counter()
        for name, share in reads:
            shares[name] += share
        divided = [name for name in shares if "experts." in name or "q_proj" in name or "qkv" in name]
        assert divided
        assert [shares[name] for name in divided] == pytest.approx([0.5] * len(divided))


def test_a_job_that_the_caller_initialised_ends_cleanly_without_close(start):
    leader, follower = start(UNCOMPILED, initialised=True)
    leader.process.stdin.close()
    leader.assert_exits(0)
    follower.assert_exits(0, "Host 1 of 2 is following")


def test_a_mismatch_is_refused_on_every_host(start):
    for host in start(UNCOMPILED, block_size=32):
        host.assert_exits(1, "ValueError: Hosts 0 and 1 differ in block_size: 16 and 32.")


def test_one_hosts_missing_file_is_an_error_on_every_host(start, tmp_path):
    shutil.copy(Path(MODELS["qwen3_5_moe"], "config.json"), tmp_path)
    leader, follower = start(UNCOMPILED, model=str(tmp_path))
    leader.assert_exits(1, f"ValueError: Host 1 could not start: {tmp_path} holds no safetensors files.")
    follower.assert_exits(1, f"ValueError: {tmp_path} holds no safetensors files.")
