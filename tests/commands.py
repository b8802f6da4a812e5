"""Runs a command through its real entry point, in this process and on shared programs."""

import io
import sys

import pytest

from hybridserve.cli import main
from hybridserve.runner.executor import Executor
from tests.engines import shared_programs

START_ENGINES = "demo", "generate", "chat", "bench"


@pytest.fixture
def command(monkeypatch, capsys):
    """Returns the exit code, standard output and standard error. An engine's dtype defaults to float32."""

    def run(name, *arguments, stdin=""):
        dtype = ["--dtype=float32"] * (name in START_ENGINES and "--trace" not in arguments)
        monkeypatch.setattr(sys, "argv", ["hybridserve", name, *dtype, *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        with shared_programs("recall"), pytest.raises(SystemExit) as exit_:
            main()
        return exit_.value.code, *capsys.readouterr()

    return run


def record_lifetimes(monkeypatch):
    """Returns a list that gains "build" as each executor is made, and "close" as it is closed."""
    events, build, close = [], Executor.__init__, Executor.close
    monkeypatch.setattr(Executor, "__init__", lambda *args: events.append("build") or build(*args))
    monkeypatch.setattr(Executor, "close", lambda *args: events.append("close") or close(*args))
    return events
