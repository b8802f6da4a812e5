"""Type checkers and editors see the options that `EngineOptions` declares."""

import dataclasses
import inspect
import re
import subprocess
import sys
from pathlib import Path
from typing import get_args

import jax.numpy as jnp
import pytest

from hybridserve import LLM, AsyncLLM
from hybridserve.cli.serve import foreign_flags
from hybridserve.options import EngineOptions, ReasoningParser, ToolCallParser
from hybridserve.text.parsers import formats

CALLS = {
    '"demo", max_num_seqs=4, dtype="float32", speculative_config={"method": "mtp"}': None,
    'model=Path("folder"), hicache_storage=Path("store"), gpu_memory_utilization=1': None,
    '"demo", max_num_seq=4': "call-arg",
    '"demo", max_num_seqs="4"': "arg-type",
    '"demo", dtype="float8"': "arg-type",
}
"""Arguments, and the error that mypy must find in them."""


def test_mypy_flags_a_misspelt_name_and_a_wrong_type(tmp_path):
    expected = {f"{name}({call})": error for name in ("LLM", "AsyncLLM") for call, error in CALLS.items()}
    expected["from hybridserve import SamplingParam"] = "attr-defined"
    lines = ["from pathlib import Path", "from hybridserve import LLM, AsyncLLM", *expected]
    (script := tmp_path / "script.py").write_text("\n".join(lines))
    # Without the dependencies' types, which take most of the time, and which no option has.
    flags = ["--no-site-packages", "--follow-imports=silent", f"--cache-dir={tmp_path}"]
    run = subprocess.run(
        [sys.executable, "-m", "mypy", *flags, script], cwd=Path(__file__).parents[1], capture_output=True
    )
    errors = re.findall(r"script\.py:(\d+): error: .*\[(\S+)\]", run.stdout.decode())
    found = {lines[int(number) - 1]: error for number, error in errors}
    assert found == {line: error for line, error in expected.items() if error}, run.stderr.decode()


@pytest.mark.parametrize("front_end", [LLM, AsyncLLM])
def test_help_and_notebooks_list_every_option_with_its_default(front_end):
    model, *keywords = inspect.signature(front_end).parameters.values()
    assert (model.name, model.kind) == ("model", model.POSITIONAL_OR_KEYWORD)
    defaults = dataclasses.asdict(EngineOptions()) | {"devices": None, "mesh": None}
    assert {keyword.name: keyword.default for keyword in keywords} == defaults


def test_the_parser_options_offer_exactly_the_parsers_that_exist():
    assert set(get_args(ReasoningParser)) == {"auto", "none", *formats._REASONING}
    assert set(get_args(ToolCallParser)) == {"auto", "none", *formats._CALLS}


def test_a_removed_option_is_not_mistaken_for_its_nearest_in_spelling():
    with pytest.raises(ValueError, match=r"^state_memory_fraction is gone, .*; leave it out\.$"):
        EngineOptions.from_keywords({"state_memory_fraction": 0.25})
    with pytest.raises(ValueError, match=r"^--state-memory-fraction is gone, .*; leave it out\.$"):
        foreign_flags.translate(["demo", "--state-memory-fraction", "0.25"], {})


def test_a_dtype_may_be_one_of_jaxs_or_numpys():
    options = EngineOptions(dtype=jnp.bfloat16, kv_cache_dtype=jnp.dtype("float16"))
    assert (options.dtype, options.kv_cache_dtype) == ("bfloat16", "float16")
