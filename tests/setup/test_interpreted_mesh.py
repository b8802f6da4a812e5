"""Interpreted kernels on the devices that the engine simulates by itself, which are no more than it needs."""

import json
import os
import subprocess
import sys

import pytest

from tests.recorded import FIXTURES

PROGRAM = """
import json, sys
from hybridserve import LLM, SamplingParams
sizes = {"max_num_seqs": 1, "max_num_batched_tokens": 16, "kv_cache_memory_bytes": 1 << 20}
with LLM(sys.argv[1], dtype="float32", kernels="tpu", tensor_parallel_size=2, **sizes) as llm:
    prompt = {"prompt_token_ids": json.loads(sys.argv[2])}
    print(llm.generate(prompt, SamplingParams(temperature=0, max_tokens=1))[0].outputs[0].token_ids)
"""


@pytest.mark.slow
def test_two_devices_on_two_cores_leave_the_interpreter_a_thread():
    folder = FIXTURES / "quantised" / "awq"
    expected = json.loads((folder / "expected.json").read_text())[0]
    environment = {k: v for k, v in os.environ.items() if k not in ("JAX_NUM_CPU_DEVICES", "PJRT_NPROC")}
    ended = subprocess.run(
        [sys.executable, "-c", PROGRAM, folder, str(expected["prompt_token_ids"])],
        env=environment | {"NPROC": "2"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert ended.stdout.strip() == str(expected["token_ids"][:1]), ended.stderr
