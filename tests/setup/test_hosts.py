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
import safetensors.numpy

from tests.engines import options_for
from tests.recorded import MODELS

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("hosts")]

ROOT = Path(__file__).parents[2]
LOST_WITHIN_SECONDS = 120
ON_RANKS = options_for("qwen3_5_moe+mtp2@2x2ep")
UNCOMPILED = options_for("qwen3_5_moe@1x2")
PLAIN_JAX = """
import sys, jax
jax.distributed.initialize(sys.argv[1], 2, 1, cluster_detection_method="deactivate", initialization_timeout=2)
print("joined", flush=True)
"""


class Host:
    def __init__(self, options, log, **variables):
        # Each host must work out its own share of simulated devices.
        environment = {name: value for name, value in os.environ.items() if name != "JAX_NUM_CPU_DEVICES"}
        self._log = log
        with log.open("w") as errors:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "tests.setup.host_script", json.dumps(options)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                cwd=ROOT,
                env=environment | {"JAX_PLATFORMS": "cpu"} | variables,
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


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@pytest.fixture
def start_one(tmp_path):
    hosts = []

    def one_host(options, **variables):
        options = {"kv_cache_memory_bytes": 16 << 20} | options
        hosts.append(Host(options, tmp_path / f"{len(hosts)}.log", **variables))
        return hosts[-1]

    yield one_host
    for host in hosts:
        with host.process:
            host.process.kill()


@pytest.fixture
def start(start_one):
    def two_hosts(options, *, initialised=False, **on_follower):
        port = free_port()
        meeting = {"nnodes": 2, "master_addr": "127.0.0.1", "master_port": port}
        meeting = {"initialise_first": f"127.0.0.1:{port}"} if initialised else meeting
        return [
            start_one(options | meeting | {"node_rank": rank} | extra)
            for rank, extra in enumerate([{}, on_follower])
        ]

    return two_hosts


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


def test_the_leader_calls_no_program_until_every_host_has_it(start, tmp_path):
    options = UNCOMPILED | {"language_model_only": True, "gate": str(tmp_path)}
    leader, follower = start(options, gate=str(tmp_path / "gate"))
    leader.hear()
    assert not leader.ask("decode buckets used")
    (tmp_path / "written").write_text("ARGMAX")
    (tmp_path / "written").rename(tmp_path / "gate")
    (failure,) = leader.ask("failed compilations")
    assert failure.startswith("Host 1 could not compile sample")
    assert leader.ask("decode buckets used")
    leader.process.stdin.close()
    leader.assert_exits(0, "on host 1, RuntimeError('out of memory')")
    follower.assert_exits(0, "FAILED to compile")


@pytest.mark.exhaustive
def test_two_hosts_apply_an_adapter_and_refuse_to_sleep(start):
    leader, _ = start(options_for("qwen3_5_moe@2x2ep") | {"enable_lora": True})
    leader.hear()
    assert "several hosts cannot sleep" in leader.ask("adapt")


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
    leader.assert_exits(0, "This script started jax.distributed itself")
    follower.assert_exits(0, "Host 1 of 2 is following")


def test_only_a_host_with_the_same_key_joins_and_the_others_do_the_job_no_harm(start_one, tmp_path):
    port, elsewhere = free_port(), tmp_path / "another-home"
    options = UNCOMPILED | {"nnodes": 2, "master_port": port}
    leader = start_one(options)
    leader.process.stdin.close()  # it then ends as soon as the engine has started
    stranger = start_one(options | {"node_rank": 1}, XDG_CONFIG_HOME=str(elsewhere))
    assert stranger.hear() == [], "a host with another key joined, and loaded weights"
    stranger.assert_exits(1, f"over {elsewhere}/hybridserve/host-key on this host")

    command = [sys.executable, "-c", PLAIN_JAX, f"127.0.0.1:{port}"]
    plain = subprocess.run(command, capture_output=True, text=True, timeout=LOST_WITHIN_SECONDS, check=False)
    assert "joined" not in plain.stdout
    assert "DEADLINE_EXCEEDED" in plain.stderr

    shutil.copy(Path(os.environ["XDG_CONFIG_HOME"], "hybridserve", "host-key"), elsewhere / "hybridserve")
    follower = start_one(options | {"node_rank": 1}, XDG_CONFIG_HOME=str(elsewhere))
    leader.assert_exits(0)
    follower.assert_exits(0, "Host 1 of 2 is following")


def test_a_fine_tune_on_one_host_is_refused_on_every_host(start, tmp_path):
    tuned = shutil.copytree(MODELS["qwen3_5_moe"], tmp_path / "tuned")
    for path in tuned.glob("*.safetensors"):
        tensors = safetensors.numpy.load_file(path)
        safetensors.numpy.save_file({n: -x if "q_proj" in n else x for n, x in tensors.items()}, path)
    hosts = start(UNCOMPILED, model=str(tuned))
    hosts[0].process.stdin.close()
    for host in hosts:
        host.assert_exits(1, "ValueError: Hosts 0 and 1 hold different weights: ")


def test_a_mismatch_is_refused_on_every_host(start):
    for host in start(UNCOMPILED, block_size=32):
        host.assert_exits(1, "ValueError: Hosts 0 and 1 differ in block_size: null and 32.")


def test_one_hosts_missing_file_is_an_error_on_every_host(start, tmp_path):
    shutil.copy(Path(MODELS["qwen3_5_moe"], "config.json"), tmp_path)
    leader, follower = start(UNCOMPILED, model=str(tmp_path))
    leader.assert_exits(1, f"ValueError: Host 1 could not start: {tmp_path} holds no safetensors files.")
    follower.assert_exits(1, f"ValueError: {tmp_path} holds no safetensors files.")
