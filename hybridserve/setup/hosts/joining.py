"""Joins the other hosts: through jax.distributed first, and then by links of our own."""

import os

import jax
from jax._src import clusters, distributed  # JAX has no public way to its store, or to a rank before devices

from hybridserve.options import EngineOptions
from hybridserve.runner.hosts.job import Job, Link
from hybridserve.setup.devices import bind_cpu_collectives
from hybridserve.setup.hosts import admission, tls
from hybridserve.setup.hosts.key import HostKey, load_key
from hybridserve.utils.console import log

_JOIN_SECONDS = 300
_INVITATION = "hybridserve/invitation"

_joined: list[Job] = []
"""At most one, since a process can join jax.distributed only once."""


def job_for(options: EngineOptions) -> Job:
    """This process's job. The first call joins the other hosts, and later ones get the same job."""
    sharded = options.tensor_parallel_size * options.data_parallel_size > 1
    if not (options.many_hosts or (sharded and jax.distributed.is_initialized())):
        return Job()
    if not _joined:
        key = load_key()
        if not jax.distributed.is_initialized():
            _initialize(options, key)
        elif not tls.is_set_up():
            log.warning(
                "This script started jax.distributed itself. Unless it gave JAX certificates, anyone who "
                "reaches the coordinator's port can join or stop the job. To have that port secured, leave "
                "the call out, and give distributed or nnodes instead."
            )
        _joined.append(_linked(options, key))
    if _joined[0].stage != "starting":
        raise ValueError("A process can start only one engine that spans hosts; run the job again.")
    return _joined[0]


def _initialize(options: EngineOptions, key: HostKey) -> None:
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    if options.distributed:
        _secure(*_find_cluster(), key)
        jax.distributed.initialize(initialization_timeout=_JOIN_SECONDS)
        return
    host, port = options.master_addr.strip("[]"), options.master_port
    if options.node_rank == 0:
        _require_free(host, port)
    local = admission.loopback_address(host)
    address = _address(local or host, port)
    log.info(f"Host {options.node_rank} of {options.nnodes} is waiting for the others at {address}.")
    _secure(address, options.node_rank, key)
    jax.distributed.initialize(
        address,
        options.nnodes,
        options.node_rank,
        cluster_detection_method="deactivate",
        initialization_timeout=_JOIN_SECONDS,
        coordinator_bind_address=address if local else None,
    )


def _find_cluster() -> tuple[str, int]:
    """Host 0's address and this host's rank, as `jax.distributed.initialize` will find them."""
    address, _, rank, _ = clusters.ClusterEnv.auto_detect_unset_distributed_params(
        os.environ.get("JAX_COORDINATOR_ADDRESS"), None, None, None, None, _JOIN_SECONDS
    )
    if address is None or rank is None:
        raise ValueError(
            "distributed is set, but JAX found no cluster; give nnodes, node_rank and master_addr instead."
        )
    return address, rank


def _secure(address: str, rank: int, key: HostKey) -> None:
    """Sets up mutual TLS for JAX's coordinator, unless the user has given JAX certificates."""
    if tls.is_set_up():
        return
    credentials = tls.credentials_of(key)
    if rank == 0:
        log.info(f"Only hosts that have a copy of {key.path} can join.")
    else:
        tls.require_same_key(address, key, credentials, _JOIN_SECONDS)
    tls.set_up(credentials)  # last, or a second try with the right key would take these for a user's own


def _require_free(host: str, port: int) -> None:
    """Refuses a port that is in use, where JAX would crash or share it with another job."""
    try:
        admission.listen(host, port).close()
    except OSError as error:
        raise OSError(
            f"Cannot listen on port {port} ({error.strerror}); choose another master_port."
        ) from None


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _linked(options: EngineOptions, key: HostKey) -> Job:
    state = distributed.global_state
    job = Job(state.process_id, state.num_processes)
    if job.size > 1:
        assert state.coordinator_address is not None
        host = state.coordinator_address.rpartition(":")[0].strip("[]")
        try:
            _invite(job, host, key) if job.leads else _accept_invitation(job, host, key)
        except (OSError, jax.errors.JaxRuntimeError) as error:
            job.abort(f"Host {job.rank} could not reach the others: {error}")
        # Collectives are matched by a hash of the program, which would cover the Python stack that traced it.
        jax.config.update("jax_traceback_in_locations_limit", 0)
        bind_cpu_collectives(next(iter(job.links.values())).local_address)
    if options.nnodes > 1 and (options.nnodes, options.node_rank) != (job.size, job.rank):
        with job.starting():
            raise ValueError(
                f"nnodes is {options.nnodes} and node_rank is {options.node_rank}, but jax.distributed "
                f"has made this host {job.rank} of {job.size}."
            )
    return job


def _invite(job: Job, host: str, key: HostKey) -> None:
    store = distributed.global_state.client
    assert store is not None
    with admission.listen(host) as listener:
        invitation = admission.Invitation.to(listener)
        store.key_value_set(_INVITATION, invitation.write(key))
        for rank, sock in admission.admit(listener, invitation, key, job.size, _JOIN_SECONDS):
            job.links[rank] = Link(sock, rank, job.abort)
    store.key_value_delete(_INVITATION)


def _accept_invitation(job: Job, host: str, key: HostKey) -> None:
    store = distributed.global_state.client
    assert store is not None
    text = store.blocking_key_value_get(_INVITATION, 1000 * _JOIN_SECONDS)
    if (invitation := admission.Invitation.read(text, key)) is None:
        job.abort(key.mismatch(host))
    job.links[0] = Link(admission.knock(host, invitation, key, job.rank, _JOIN_SECONDS), 0, job.abort)
