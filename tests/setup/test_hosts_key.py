"""The host key, and who is let in with it. Both ends are in this process, on loopback."""

import contextlib
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from jax._src.lib import _jax

from hybridserve.setup.hosts import admission, tls
from hybridserve.setup.hosts.admission import Invitation, admit, knock
from hybridserve.setup.hosts.key import HostKey, load_key

HOST, PATIENCE = "127.0.0.1", 60
KEY, OTHER_KEY = HostKey(Path("ours"), b"k" * 32), HostKey(Path("theirs"), b"x" * 32)


@pytest.fixture
def key_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    return tmp_path / "config" / "hybridserve" / "host-key"


@pytest.fixture
def listener():
    with admission.listen("localhost") as sock:
        assert sock.getsockname()[0] == HOST
        yield sock


@pytest.fixture
def threads():
    with ThreadPoolExecutor(8) as pool:
        yield pool


@contextlib.contextmanager
def coordinator(key=None):
    """JAX's own."""
    with admission.listen(HOST) as free:
        address = f"{HOST}:{free.getsockname()[1]}"
    names = "mtls_cert_file", "mtls_key_file", "mtls_ca_file"
    files = dict(zip(names, tls.credentials_of(key), strict=True)) if key else {}
    service = _jax.get_distributed_runtime_service(address, 2, **files)
    try:
        yield address
    finally:
        service.shutdown()


def test_hosts_that_share_a_home_and_start_together_get_one_private_key(key_file, threads):
    assert len(set(threads.map(lambda _: load_key().sign("a"), range(8)))) == 1
    assert list(key_file.parent.iterdir()) == [key_file]
    assert [path.stat().st_mode & 0o777 for path in (key_file, key_file.parent)] == [0o600, 0o700]


def test_a_pasted_key_is_the_same_key_whatever_its_line_ends_in(key_file):
    before = load_key().sign("a")
    key_file.write_bytes(key_file.read_bytes().strip() + b"\r\n")
    assert load_key().sign("a") == before


def test_a_key_that_is_shared_or_short_or_cannot_be_made_is_refused(key_file, monkeypatch):
    load_key()
    key_file.chmod(0o644)
    with pytest.raises(ValueError, match="chmod 600"):
        load_key()
    key_file.chmod(0o600)
    key_file.write_text("")
    with pytest.raises(ValueError, match="under 32 characters"):
        load_key()
    monkeypatch.setenv("XDG_CONFIG_HOME", str(key_file))
    with pytest.raises(ValueError, match="set XDG_CONFIG_HOME"):
        load_key()


def test_a_follower_learns_at_once_whether_host_0_has_its_key():
    with coordinator(KEY) as address:
        tls.require_same_key(address, KEY, tls.credentials_of(KEY), PATIENCE)
        with pytest.raises(ValueError, match=r"another host key.*over theirs"):
            tls.require_same_key(address, OTHER_KEY, tls.credentials_of(OTHER_KEY), PATIENCE)
    with pytest.raises(TimeoutError, match="Host 0 was not reached"):
        tls.require_same_key(address, KEY, tls.credentials_of(KEY), 0)
    with coordinator() as address, pytest.raises(ValueError, match="upgrade every host"):
        tls.require_same_key(address, KEY, tls.credentials_of(KEY), PATIENCE)


@pytest.mark.parametrize("key", [KEY, OTHER_KEY, None], ids=["same", "other", "none"])
def test_the_coordinator_talks_only_to_a_client_with_its_key(key):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    if key:
        context.load_cert_chain(*tls.credentials_of(key)[:2])
    heard = b""
    with (
        coordinator(KEY) as address,
        socket.create_connection((HOST, int(address.split(":")[1])), PATIENCE) as sock,
        contextlib.suppress(ssl.SSLError, ConnectionError),
        context.wrap_socket(sock) as secured,
    ):
        heard = secured.recv(1)  # an HTTP/2 server speaks first
    assert bool(heard) == (key is KEY)


def test_an_invitation_is_believed_only_if_the_key_signed_it(listener):
    invitation = Invitation.to(listener)
    text = invitation.write(KEY)
    assert Invitation.read(text, KEY) == invitation
    assert Invitation.read(text, OTHER_KEY) is None
    assert Invitation.read(text.replace(f"[{invitation.port},", "[1,"), KEY) is None
    assert Invitation.read("é", KEY) is None


def test_the_invitation_admits_nobody_without_the_key_and_strangers_delay_no_follower(
    listener, threads, monkeypatch
):
    monkeypatch.setattr(admission, "_SPARE_VISITORS", 0)
    invitation, address = Invitation.to(listener), listener.getsockname()
    socket.create_connection(address).close()
    silent = [socket.create_connection(address, PATIENCE) for _ in range(4)]
    admitting = threads.submit(list, admit(listener, invitation, KEY, 2, PATIENCE))
    of_another_job = Invitation.to(listener)
    for attempt in (invitation, OTHER_KEY, 1), (invitation, KEY, 7), (of_another_job, KEY, 1):
        with pytest.raises(ConnectionError, match="did not admit"):
            knock(HOST, *attempt, PATIENCE)
    assert [len(silent[0].recv(100)), len(silent[0].recv(100))] == [32, 0], "the oldest must make room"
    with knock(HOST, invitation, KEY, 1, PATIENCE) as follower:
        ((rank, admitted),) = admitting.result()
        with admitted:
            assert (rank, admitted.getpeername()) == (1, follower.getsockname())
    for stranger in silent[1:]:
        with stranger, stranger.makefile("rb") as stream:
            assert len(stream.read()) == 32
    silent[0].close()
    with pytest.raises(TimeoutError, match="Host 1 did not join"):
        next(admit(listener, invitation, KEY, 2, 0))


def test_a_follower_obeys_no_leader_that_lacks_the_key(listener, threads):
    knocking = threads.submit(knock, HOST, Invitation.to(listener), KEY, 1, PATIENCE)
    with listener.accept()[0] as leader:
        leader.sendall(bytes(64))
        with pytest.raises(ConnectionError, match="does not have the host key"):
            knocking.result()
