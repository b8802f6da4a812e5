"""Runs a command through its real entry point, in this process and on the shared runner."""

import io
import sys

import pytest

from hybridserve.cli import main
from hybridserve.setup import startup
from tests.engines import shared_runner


def shared_runner_for(folder, config, options):
    runner, runner.sizes = shared_runner("recall+mtp1" if options.speculation else "recall", "float32")
    return runner


@pytest.fixture
def command(monkeypatch, capsys):
    """Returns the exit code, standard output and standard error."""

    def run(*arguments, stdin="", shared=True):
        monkeypatch.setattr(sys, "argv", ["hybridserve", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        if shared:
            monkeypatch.setattr(startup, "build_runner", shared_runner_for)
        with pytest.raises(SystemExit) as exit_:
            main()
        return exit_.value.code, *capsys.readouterr()

    return run
