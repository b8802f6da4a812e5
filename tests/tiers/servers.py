"""Real stores on loopback. Each context manager yields a location, which can also stop and start its server.

Those that need environment variables set them while they last, so child processes inherit them.
"""

import contextlib
import importlib.util
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from unittest import mock

HOST = "127.0.0.1"
PASSWORD = "puffin-564-password"
S3_KEY, S3_SECRET, S3_TOKEN = "TESTKEYID564", "test-secret-564", "test-token-564"

# One request at a time, since moto fails a read or a write of an object that another thread replaces.
_S3_SERVER = """
import sys, threading
from moto.server import create_backend_app
from werkzeug.serving import run_simple
app, lock = create_backend_app("s3"), threading.Lock()
def serve(*request):
    with lock:
        return list(app(*request))
run_simple(sys.argv[1], int(sys.argv[2]), serve, threaded=True)
"""

# Mooncake's transfer engine listens on every interface, and has no setting against it.
_BIND_TO_LOOPBACK = """
#include <arpa/inet.h>
#include <sys/syscall.h>
#include <unistd.h>
int bind(int fd, const struct sockaddr *address, socklen_t length) {
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
    if (address->sa_family == AF_INET) {
        v4 = *(const struct sockaddr_in *)address;
        if (v4.sin_addr.s_addr == INADDR_ANY) inet_pton(AF_INET, "127.0.0.1", &v4.sin_addr);
        address = (const struct sockaddr *)&v4;
    } else if (address->sa_family == AF_INET6) {
        v6 = *(const struct sockaddr_in6 *)address;
        if (IN6_IS_ADDR_UNSPECIFIED(&v6.sin6_addr)) inet_pton(AF_INET6, "::ffff:127.0.0.1", &v6.sin6_addr);
        address = (const struct sockaddr *)&v6;
    }
    return syscall(SYS_bind, fd, address, length);
}
"""


class Server:
    """A process that can be stopped, and started again on the same port."""

    def __init__(self, command, port, folder):
        self.command, self.port, self.folder = list(map(str, command)), port, folder
        self.process = None

    def start(self):
        log = Path(self.folder) / f"{self.port}.log"
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                self.command, cwd=self.folder, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        deadline = time.monotonic() + 120
        while not _listening(self.port):
            assert self.process.poll() is None and time.monotonic() < deadline, log.read_text()[-2000:]
            time.sleep(0.02)

    @contextlib.contextmanager
    def silent(self):
        """It takes connections, and answers nothing."""
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()


class Location(str):
    """`stop` kills its servers, so what they held is gone after `start`."""

    def __new__(cls, url, *servers, prepare=lambda: None):
        self = super().__new__(cls, url)
        self.servers, self.port, self._prepare = servers, servers[0].port, prepare
        return self

    def __reduce__(self):
        return str, (str(self),)  # options are copied, and processes cannot be

    def start(self):
        for server in self.servers:
            server.start()
        self._prepare()

    def stop(self):
        for server in reversed(self.servers):
            server.stop()


@contextlib.contextmanager
def folder():
    with tempfile.TemporaryDirectory() as path:
        yield path


@contextlib.contextmanager
def redis(*arguments):
    """Any arguments go to redis-server."""
    beside = [Path(sys.executable).parent, Path(__file__).parents[2] / ".venv" / "bin"]
    program = shutil.which("redis-server", path=os.pathsep.join([*os.get_exec_path(), *map(str, beside)]))
    assert program, "There is no redis-server: run scripts/install-test-servers."
    port = free_port()
    command = [program, "--bind", HOST, "--port", port, "--requirepass", PASSWORD, "--save", "", *arguments]
    with folder() as own:
        yield from _running(Location(f"redis://:{PASSWORD}@{HOST}:{port}/0", Server(command, port, own)))


@contextlib.contextmanager
def s3():
    port = free_port()
    endpoint = f"http://{HOST}:{port}"
    variables = {
        name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "FSSPEC_"))
    }
    variables |= {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": S3_KEY,
        "AWS_SECRET_ACCESS_KEY": S3_SECRET,
        "AWS_SESSION_TOKEN": S3_TOKEN,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        **dict.fromkeys(("no_proxy", "NO_PROXY"), "*"),
    }

    def make_bucket():
        request = urllib.request.Request(f"{endpoint}/cache", method="PUT")
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120).close()

    with folder() as own, mock.patch.dict(os.environ, variables, clear=True):
        server = Server([sys.executable, "-c", _S3_SERVER, HOST, port], port, own)
        yield from _running(Location("s3://cache/prefix", server, prepare=make_bucket))


@contextlib.contextmanager
def mooncake(memory="512MB"):
    """A master, and unless `memory` is None a node that lends that much, so entries outlive their writer."""
    package = importlib.util.find_spec("mooncake")
    assert package, "mooncake-transfer-engine-non-cuda is not installed."
    programs = Path(package.origin).parent
    port, node_port = free_port(), free_port()
    master = [programs / "mooncake_master", f"--rpc_address={HOST}", f"--rpc_port={port}"]
    master += [f"--metrics_host={HOST}", f"--metrics_port={free_port()}", "--enable_metric_reporting=false"]
    node = [programs / "mooncake_client", f"--host={HOST}", f"--port={node_port}", "--protocol=tcp"]
    node += [f"--master_server_address={HOST}:{port}", "--metadata_server=P2PHANDSHAKE"]
    node += [f"--global_segment_size={memory}"]
    with folder() as own:
        library = f"{own}/loopback.so"
        compiler = ["cc", "-shared", "-fPIC", "-x", "c", "-o", library, "-"]
        subprocess.run(compiler, input=_BIND_TO_LOOPBACK, text=True, check=True)
        servers = [Server(master, port, own), Server(node, node_port, own)][: 1 + bool(memory)]
        with mock.patch.dict(os.environ, LD_PRELOAD=library, MC_TCP_BIND_ADDRESS=HOST):
            yield from _running(Location(f"mooncake://{HOST}:{port}", *servers))


STORES = {"folder": folder, "s3": s3, "redis": redis, "mooncake": mooncake}


def free_port():
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


def _listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def _running(location):
    try:
        location.start()
        yield location
    finally:
        location.stop()
