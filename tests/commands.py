"""Runs a command through its real entry point, in this process and on the shared executor."""

import io
import sys

import pytest

from hybridserve.cli import main
from hybridserve.setup import startup
from tests.engines import shared_executor


def shared_executor_for(folder, config, options):
    executor, executor.sizes = shared_executor("recall+mtp1" if options.speculation else "recall", "float32")
    return executor


@pytest.fixture
def command(monkeypatch, capsys):
    """Returns the exit code, standard output and standard error."""

    def run(*arguments, stdin="", shared=True):
        monkeypatch.setattr(sys, "argv", ["hybridserve", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        if shared:
            monkeypatch.setattr(startup, "build_executor", shared_executor_for)
        with pytest.raises(SystemExit) as exit_:
            main()
        return exit_.value.code, *capsys.readouterr()

    return run
