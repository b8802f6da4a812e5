"""Runs `hybridserve serve` in a process of its own."""

import contextlib
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def started(arguments: list[str], messages: Path) -> Iterator[tuple[subprocess.Popen[bytes], str]]:
    """Yields the server's process and its URL, on a free loopback port. Its output goes to `messages`."""
    with messages.open("wb") as sink:
        command = [sys.executable, "-m", "hybridserve", "serve", *arguments, "--port=0", "--no-access-log"]
        server = subprocess.Popen(command, stdout=sink, stderr=sink)
    try:
        while not (found := re.search(r"Serving .* at (http://\S+)\n", messages.read_text())):
            if server.poll() is not None:
                sys.exit(f"The server did not start:\n{messages.read_text()}")
            time.sleep(0.1)
        yield server, found[1]
    finally:
        server.kill()
        server.wait()


def resident_bytes(server: subprocess.Popen[bytes]) -> int:
    return 1024 * int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(server.pid)]))
