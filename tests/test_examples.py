"""Runs each file of examples/, and each program in the guide for researchers."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.tuned import Compiles

EXAMPLES = Path(__file__).parent.parent / "examples"
GUIDE = re.findall(
    r"```python\n(.*?)```", (EXAMPLES.parent / "docs/guides/research.md").read_text(), re.DOTALL
)
pytestmark = pytest.mark.slow


def run(name):
    done = subprocess.run([sys.executable, EXAMPLES / name], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_grpo_learns_with_no_compile_after_its_first_step():
    steps = runpy.run_path(str(EXAMPLES / "grpo.py"))["train"]()
    with Compiles() as at_first:
        first = next(steps)
    with Compiles() as later:
        rewards, gaps = zip(first, *steps, strict=True)
    assert at_first.count > later.count == 0
    assert rewards[0] < 0.2
    assert min(rewards[-3:]) > 0.8
    assert max(gaps) < 1e-4


def test_each_adapter_is_a_model_with_a_reply_of_its_own():
    replies = dict(line.split(": ", 1) for line in run("two_adapters.py").stdout.splitlines())
    assert list(replies) == ["demo", "first", "second"]
    assert len(set(replies.values())) == 3


def test_the_chex_tests_pass():
    assert "Ran 3 tests" in run("test_model_and_op.py").stderr


@pytest.mark.parametrize("program", GUIDE, ids=range(len(GUIDE)))
def test_a_program_of_the_guide_is_short_and_runs(program, capsys):
    assert len(program.splitlines()) < 20
    exec(program, names := {})
    if "llm" in names:
        names["llm"].close()
    assert capsys.readouterr().out
