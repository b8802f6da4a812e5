"""What joins hosts, without a second process."""

import dataclasses
import queue
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import pytest
from jax._src.clusters import ClusterEnv
from typer.testing import CliRunner

from hybridserve.cli import app
from hybridserve.models.checkpoint.files import DEMO_FOLDER, read_model_config
from hybridserve.models.sharding import Layout
from hybridserve.options import EngineOptions
from hybridserve.pallas_kernels.common.dispatch import KernelChoice, Kernels
from hybridserve.pallas_kernels.common.op import Backend
from hybridserve.runner.hosts import job as job_module
from hybridserve.runner.hosts.job import Job, Link
from hybridserve.runner.hosts.lockstep import decoded, encoded
from hybridserve.runner.model_runner import ProgramCall
from hybridserve.runner.packing import Buckets, Sizes
from hybridserve.setup.devices import claim_mesh
from hybridserve.setup.hosts import admission, joining, tls
from hybridserve.setup.hosts.agreement import agree_on_devices, agree_on_settings
from hybridserve.setup.hosts.joining import job_for

PATIENCE = 60
TWO_HOSTS = {"nnodes": 2, "tensor_parallel_size": 2}


@pytest.fixture
def ends():
    with admission.listen("127.0.0.1") as listener, socket.create_connection(listener.getsockname()) as near:
        far, _ = listener.accept()
        with far:
            yield near, far


@pytest.fixture
def initialize(monkeypatch):
    """JAX's own would look for a cluster."""
    monkeypatch.setattr(joining, "_joined", [])
    monkeypatch.setattr(jax.config, "update", mock.Mock())
    monkeypatch.setattr(tls, "require_same_key", mock.Mock())
    monkeypatch.setattr(
        ClusterEnv, "auto_detect_unset_distributed_params", mock.Mock(return_value=[None] * 4)
    )
    with mock.patch.object(jax.distributed, "initialize") as mocked:
        yield mocked


def test_calls_arrive_whole_and_in_order_though_nobody_reads_while_they_are_sent(ends):
    failures = []
    masks = np.arange(-5, 2**21 - 5, dtype=np.int32).reshape(2, 4, -1).swapaxes(0, 1)
    calls = [
        ProgramCall("sample", (4, True), optional=masks),
        ProgramCall("add_request", (), masks[0, 0], optional=masks[1, 0]),
        ProgramCall("new"),
        ProgramCall("commit", (), np.zeros((0, 3), np.int32)),
    ]
    sender = Link(ends[0], 1, failures.append)
    for call in calls:
        sender.send(encoded(call))
    sender.say_goodbye()
    receiver = Link(ends[1], 0, failures.append)
    np.testing.assert_equal([decoded(message) for message in iter(receiver.receive, None)], calls)
    receiver.say_goodbye()
    sender.close()
    receiver.close()
    assert not failures


def test_an_idle_host_keeps_talking_and_a_silent_one_is_lost(ends, monkeypatch):
    assert job_module.BEAT_SECONDS * 10 < job_module.SILENCE_SECONDS < 100
    monkeypatch.setattr(job_module, "BEAT_SECONDS", 0.01)
    monkeypatch.setattr(job_module, "SILENCE_SECONDS", 0.1)
    failures = queue.SimpleQueue()
    Link(ends[0], 3, failures.put)
    ends[1].settimeout(PATIENCE)
    assert b"beat" in ends[1].recv(100)
    assert failures.get(timeout=PATIENCE).startswith("Host 3 was lost: it has been silent")


def test_a_failure_reaches_the_other_host_in_its_own_words(ends):
    failures = queue.SimpleQueue()
    Link(ends[0], 0, failures.put)
    Link(ends[1], 1, lambda _: None).report_failure("Host 2 was lost.")
    assert failures.get(timeout=PATIENCE) == "Host 2 was lost."


def test_hosts_take_the_smallest_sizes_and_refuse_different_kernels(ends, monkeypatch):
    monkeypatch.setattr(jax.distributed, "shutdown", mock.Mock())
    jobs, sizes = [Job(0, 2), Job(1, 2)], Sizes(9, 16, 5, 64, Buckets(4, 64, 1, 1, 0))
    for job, end in zip(jobs, ends, strict=True):
        job.links[1 - job.rank] = Link(end, 1 - job.rank, print)

    def agree(job, backend):
        kernels = Kernels((KernelChoice(SimpleNamespace(name="attention"), 8, Backend(backend)),))
        buckets = dataclasses.replace(sizes.buckets, max_rows=4 << job.rank, max_tokens=64 << job.rank)
        local = dataclasses.replace(sizes, num_pages=9 + job.rank, num_slots=6 - job.rank, buckets=buckets)
        return agree_on_devices(job, jax.devices()[0], local, kernels)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(agree, jobs, ["gpu", "gpu"])) == [sizes, sizes]
        for outcome in [pool.submit(agree, jobs[0], "gpu"), pool.submit(agree, jobs[1], "xla")]:
            with pytest.raises(ValueError, match="Hosts 0 and 1 differ in the kernel for attention"):
                outcome.result()


@pytest.mark.parametrize("other", [{"revision": "v2"}, {"hf_overrides": {"rope_theta": 2}}])
def test_hosts_need_the_same_revision_and_overrides_but_not_the_same_tokenizer_path(ends, monkeypatch, other):
    monkeypatch.setattr(jax.distributed, "shutdown", mock.Mock())
    jobs, config = [Job(0, 2), Job(1, 2)], read_model_config(DEMO_FOLDER)
    for job, end in zip(jobs, ends, strict=True):
        job.links[1 - job.rank] = Link(end, 1 - job.rank, print)
    first = {"revision": "v1", "tokenizer": "here", "hf_overrides": {"head_dim": 8, "rope_theta": 1}}
    alike = first | {"tokenizer": "there", "hf_overrides": '{"rope_theta": 1, "head_dim": 8}'}

    def agree(job, options):
        agree_on_settings(job, config, EngineOptions(**options))

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(agree, jobs, [first, alike]))
        for outcome in [pool.submit(agree, jobs[0], first), pool.submit(agree, jobs[1], first | other)]:
            with pytest.raises(ValueError, match=f"Hosts 0 and 1 differ in {min(other)}"):
                outcome.result()


def test_a_mesh_must_use_every_device_of_the_job():
    devices = jax.device_count()
    with pytest.raises(ValueError, match=f"must be all {devices} devices"):
        claim_mesh(Layout(tensor=2 * devices), 0.9, hosts=2)


def test_only_distributed_lets_jax_look_for_a_cluster(initialize):
    job_for(EngineOptions(tensor_parallel_size=2))
    initialize.assert_not_called()

    detect = ClusterEnv.auto_detect_unset_distributed_params
    detect.assert_not_called()

    with pytest.raises(ValueError, match="JAX found no cluster; give nnodes"):
        job_for(EngineOptions(distributed=True))
    detect.return_value, initialize.side_effect = ("127.0.0.1:7", 4, 3, None), InterruptedError
    with pytest.raises(InterruptedError):
        job_for(EngineOptions(distributed=True))
    initialize.assert_called_once_with(initialization_timeout=300)
    assert tls.require_same_key.call_args.args[0] == "127.0.0.1:7"
    jax.config.update.assert_any_call("jax_mtls_ca_file", mock.ANY)

    with pytest.raises(InterruptedError):
        job_for(EngineOptions(**TWO_HOSTS, node_rank=1, master_addr="::1", master_port=5))
    assert initialize.call_args.args == ("[::1]:5", 2, 1)
    assert initialize.call_args.kwargs["cluster_detection_method"] == "deactivate"
    assert initialize.call_args.kwargs["coordinator_bind_address"] == "[::1]:5"


def test_a_users_own_certificates_are_left_alone(initialize, monkeypatch):
    monkeypatch.setattr(type(jax.config), "jax_mtls_cert_file", "own.pem")
    initialize.side_effect = InterruptedError
    with pytest.raises(InterruptedError):
        job_for(EngineOptions(**TWO_HOSTS, node_rank=1))
    assert not any("mtls" in call.args[0] for call in jax.config.update.call_args_list)
    tls.require_same_key.assert_not_called()


def test_a_taken_port_is_refused_before_jax_tries_it(initialize):
    with admission.listen("127.0.0.1") as taken, pytest.raises(OSError, match="another master_port"):
        job_for(EngineOptions(**TWO_HOSTS, master_port=taken.getsockname()[1]))
    initialize.assert_not_called()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"node_rank": 1}, "With nnodes=1, node_rank must be"),
        ({"nnodes": 2}, "2 hosts .* cannot share evenly"),
        (TWO_HOSTS | {"distributed": True}, "nnodes must not be set"),
        ({"master_addr": "127.0.0.1:5000"}, "with no port"),
        ({"master_port": 0}, "master_port must be"),
    ],
)
def test_bad_host_options_are_refused(options, words):
    with pytest.raises(ValueError, match=words):
        EngineOptions(**options)


@pytest.mark.parametrize(
    "command", ["audit", "eval", "doctor", 'bench --speculative-config {"method":"mtp"}']
)
def test_commands_that_need_one_host_refuse_more_by_name(command, initialize):
    result = CliRunner().invoke(app, [*command.split(), "demo", "--distributed"])
    assert "takes no --distributed" in str(result.exception)
