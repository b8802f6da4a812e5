"""How clients reach the server: from web pages (CORS), over TLS, by a Unix socket, and behind a proxy."""

import datetime
import ipaddress
import socket
import ssl
import tempfile
from pathlib import Path

import httpx
import openai
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from hybridserve import AsyncLLM
from hybridserve.server import address, tls
from hybridserve.server.lifecycle import running
from hybridserve.server.options import ServerOptions
from hybridserve.server.service import Service
from tests.engines import engine, on_worker_of
from tests.server.talk import COMPLETIONS, PROMPT, assert_error

pytestmark = on_worker_of("recall")
PAGE, STRANGER = "https://chat.example", "https://other.example"
ALLOW = "access-control-allow-origin"
BODY = PROMPT | {"max_tokens": 2}


def served(**options):
    return running(engine("recall", front=AsyncLLM), served_model_name="model", **options)


def client(root, **options):
    return httpx.Client(base_url=root, timeout=300, trust_env=False, **{"verify": False} | options)


def preflight(http, origin, method="POST", headers="authorization, content-type, x-stainless-os"):
    asked = {"Access-Control-Request-Method": method, "Access-Control-Request-Headers": headers}
    return http.options(COMPLETIONS, headers={"Origin": origin, **asked})


def test_cors_is_off_by_default():
    with served() as root, client(root) as http:
        assert not preflight(http, PAGE).is_success
        assert ALLOW not in http.get("/v1/models", headers={"Origin": PAGE}).headers


def test_an_allowed_page_needs_no_key_to_ask_and_can_read_replies_and_refusals():
    with served(allowed_origins=[PAGE], api_key=["key"]) as root, client(root) as http:
        asked = preflight(http, PAGE)
        assert (asked.status_code, asked.headers[ALLOW]) == (200, PAGE)
        assert "authorization" in asked.headers["access-control-allow-headers"]
        assert not preflight(http, STRANGER).is_success

        keyed = {"Origin": PAGE, "Authorization": "Bearer key"}
        replies = [
            http.post(COMPLETIONS, json=BODY | {"stream": True}, headers=keyed),
            http.post(COMPLETIONS, json=BODY, headers={"Origin": PAGE}),
            http.post(COMPLETIONS, json=BODY | {"n": 0}, headers=keyed),
            http.post(COMPLETIONS, content="{}", headers=keyed | {"Content-Type": "text/plain"}),
            http.get("/nowhere", headers=keyed),
        ]
        assert [reply.status_code for reply in replies] == [200, 401, 400, 415, 404]
        assert all(reply.headers[ALLOW] == PAGE for reply in replies)
        to_stranger = http.post(
            COMPLETIONS, json=BODY | {"stream": True}, headers=keyed | {"Origin": STRANGER}
        )
        assert ALLOW not in to_stranger.headers


def test_the_guards_against_pages_hold_for_all_but_the_allowed_ones():
    with served(allowed_origins=[f"{PAGE}:443"]) as root, client(root) as http:
        for origin, same_host, untyped in (PAGE, 200, 200), (STRANGER, 403, 415):
            behind_its_name = {"Origin": origin, "Host": origin.removeprefix("https://")}
            assert http.get("/v1/models", headers=behind_its_name).status_code == same_host
            assert http.post("/reset_prefix_cache", headers={"Origin": origin}).status_code == untyped


def test_methods_headers_and_credentials_are_as_given():
    options = {"allowed_methods": ["get"], "allowed_headers": ["Authorization"], "allow_credentials": True}
    with served(allowed_origins=["*"], **options) as root, client(root) as http:
        assert (
            preflight(http, PAGE, "GET", "authorization").headers["access-control-allow-credentials"]
            == "true"
        )
        assert not preflight(http, PAGE, "POST", "authorization").is_success
        assert not preflight(http, PAGE, "GET", "x-other").is_success
        assert_error(http.post("/reset_prefix_cache", headers={"Origin": PAGE}), 415)


def test_routes_answer_with_a_proxys_prefix_and_without():
    with served(root_path="/llm/", api_key=["key"]) as root, client(root) as http:
        assert http.get("/llm/health").status_code == 200
        statuses = [
            http.get(f"{prefix}/v1/models", headers={"Authorization": "Bearer key"}).status_code
            for prefix in ("", "/llm", "/llms")
        ]
        assert statuses == [200, 200, 404] and http.get("/llm/v1/models").status_code == 401


def test_a_unix_socket_replaces_a_dead_one_but_no_live_one_and_is_removed():
    with tempfile.TemporaryDirectory() as folder:  # pytest's paths are too long for a socket
        path = f"{folder}/socket"
        with socket.socket(socket.AF_UNIX) as dead:
            dead.bind(path)
        with served(uds=path), client("http://localhost", transport=httpx.HTTPTransport(uds=path)) as http:
            with pytest.raises(OSError, match="in use"), address.bound(ServerOptions(uds=path)):
                pass
            assert http.post(COMPLETIONS, json=BODY, headers={"Origin": PAGE}).status_code == 200
        assert not Path(path).exists()
        loading = address.bound(ServerOptions(uds=path))  # which does not listen yet
        with loading, pytest.raises(OSError, match="in use"), address.bound(ServerOptions(uds=path)):
            pass
        Path(path).write_text("precious")
        with pytest.raises(ValueError, match="is not a socket"), address.bound(ServerOptions(uds=path)):
            pass


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """The paths of self-signed certificates and their keys. The client's key has the password "open"."""
    folder, now = tmp_path_factory.mktemp("pem"), datetime.datetime.now(datetime.UTC)
    hour, loopback = datetime.timedelta(hours=1), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    protections = {
        "server": serialization.NoEncryption(),
        "client": serialization.BestAvailableEncryption(b"open"),
    }
    for owner, protection in protections.items():
        key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string(f"CN={owner}")
        builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - hour, now + hour)
        certificate = builder.add_extension(x509.SubjectAlternativeName([loopback]), False).sign(
            key, hashes.SHA256()
        )
        (folder / f"{owner}.crt").write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
        private = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, protection)
        (folder / f"{owner}.key").write_bytes(private)
    return {path.name: str(path) for path in folder.iterdir()}


def trusting(pem):
    return ssl.create_default_context(cafile=pem["server.crt"])


def test_the_openai_client_streams_over_tls_and_plain_http_gets_nothing(pem):
    with served(ssl_certfile=pem["server.crt"], ssl_keyfile=pem["server.key"]) as root:
        assert root.startswith("https://")
        with openai.OpenAI(
            base_url=f"{root}/v1",
            api_key="unused",
            http_client=openai.DefaultHttpxClient(verify=trusting(pem), trust_env=False),
        ) as secure:
            chunks = list(secure.completions.create(model="model", **BODY, stream=True))
        assert chunks[-1].choices[0].finish_reason == "length"
        with client(root.replace("https", "http")) as plain, pytest.raises(httpx.TransportError):
            plain.get("/health")


def test_an_idle_tls_client_does_not_hold_up_the_servers_exit(pem, monkeypatch):
    cut_off = []
    monkeypatch.setattr(Service, "interrupt", lambda service: cut_off.append(service))
    files = {"ssl_certfile": pem["server.crt"], "ssl_keyfile": pem["server.key"]}
    with client("", verify=trusting(pem)) as idle, served(**files, shutdown_timeout=25) as root:
        assert idle.get(f"{root}/health").status_code == 200
    assert not cut_off


def test_a_client_certificate_can_be_required(pem):
    files = {"ssl_certfile": pem["server.crt"], "ssl_keyfile": pem["server.key"]}
    with served(**files, ssl_ca_certs=pem["client.crt"], ssl_cert_reqs=2) as root:
        with client(root, verify=trusting(pem)) as anonymous, pytest.raises(httpx.TransportError):
            anonymous.get("/health")
        (context := trusting(pem)).load_cert_chain(pem["client.crt"], pem["client.key"], "open")
        with client(root, verify=context) as known:
            assert known.get("/health").status_code == 200


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"keyfile": "server.key"}, "ssl_keyfile is a setting of TLS, so it needs ssl_certfile"),
        ({"certfile": ""}, "ssl_certfile must not be empty"),
        ({"certfile": "server.crt", "keyfile": "absent"}, "Cannot read ssl_keyfile absent: No such file"),
        ({"certfile": "server.key", "keyfile": "server.crt"}, "holds no certificate"),
        ({"certfile": "server.crt"}, "holds no private key"),
        ({"certfile": "client.crt", "keyfile": "server.key"}, "key values mismatch"),
        ({"certfile": "client.crt", "keyfile": "client.key"}, "is encrypted"),
        (
            {"certfile": "client.crt", "keyfile": "client.key", "keyfile_password": "shut"},
            "password is wrong",
        ),
        ({"certfile": "server.crt", "keyfile": "server.key", "cert_reqs": 2}, "needs ssl_ca_certs"),
        (
            {"certfile": "server.crt", "keyfile": "server.key", "ca_certs": "server.key"},
            "ssl_ca_certs .* holds no",
        ),
        ({"certfile": "server.crt", "keyfile": "server.key", "ciphers": "ROT13"}, "names no cipher"),
    ],
)
def test_a_bad_tls_setting_is_named(pem, given, words):
    with pytest.raises(ValueError, match=words):
        tls.ssl_context(
            ServerOptions(**{f"ssl_{name}": pem.get(value, value) for name, value in given.items()})
        )
