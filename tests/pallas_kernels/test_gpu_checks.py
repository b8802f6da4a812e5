"""The start-up check runs every branch that a GPU's kernel takes in a bucket of the engine."""

import functools
import importlib
import inspect
import sys
from pathlib import Path

import jax
import pytest

from hybridserve import pallas_kernels
from hybridserve.pallas_kernels.common.examples import ExampleRow, Scenario
from hybridserve.pallas_kernels.common.op import Backend
from hybridserve.pallas_kernels.common.shapes import AttentionShape, ConvShape, RecurrentShape
from hybridserve.runner.packing import Buckets
from hybridserve.setup.kernel_checks import checks_of
from hybridserve.tools.plan.chips import CHIPS
from tests.pallas_kernels.cases import FAMILY, PAGE, QWEN, delta_inputs, takes

OUR_FOLDER = str(Path(pallas_kernels.__file__).parent)
TOOL = 4
"""An id that no debugger or coverage tool uses."""


def branches(op, gpu, shape, scenario):
    """The jumps in our code while the kernel is traced for a chip."""
    run, taken = importlib.import_module(f"{pallas_kernels.__name__}.{op.name}.gpu").run, set()
    target = {"gpu": gpu} if "gpu" in inspect.signature(run).parameters else {}
    arguments, monitoring = op.example(shape, scenario.widened(shape.window, op.serves)), sys.monitoring

    def note(code, source, target):
        if not code.co_filename.startswith(OUR_FOLDER):
            return monitoring.DISABLE
        return taken.add((code.co_filename, code.co_qualname, source, target))

    monitoring.use_tool_id(TOOL, __name__)
    monitoring.register_callback(TOOL, monitoring.events.BRANCH, note)
    monitoring.set_events(TOOL, monitoring.events.BRANCH)
    try:
        jax.eval_shape(functools.partial(run, interpret=False, **target), *arguments)
    finally:
        monitoring.set_events(TOOL, 0)
        monitoring.free_tool_id(TOOL)
    return taken


def cases():
    """Qwen3.5-4B's, with and without drafts."""
    for window in 1, 4:
        shapes = (
            AttentionShape(16, 4, 256, 16, "bfloat16", "bfloat16", window, **QWEN),
            RecurrentShape(16, 32, 128, 128, "bfloat16", window, page=PAGE),
            ConvShape(delta_inputs(16, 32), 4, "bfloat16", window, page=PAGE),
        )
        for op in FAMILY:
            if {"decode", "window"} & set(op.serves):
                for name in ("h100", "rtx3090") if op.name == "paged_attention" else ("h100",):
                    gpu, label = CHIPS[name].gpu, f"{op.name}-{window}-{name}"
                    yield from (pytest.param(op, gpu, s, id=label) for s in shapes if takes(op, s))


@pytest.mark.slow
@pytest.mark.parametrize(("op", "gpu", "shape"), list(cases()))
def test_no_bucket_takes_a_branch_that_the_check_does_not(op, gpu, shape):
    checked = set().union(
        *(branches(op, gpu, *check) for check in checks_of(op, Backend("gpu", gpu=gpu), shape))
    )
    buckets = Buckets(max_rows=256, max_tokens=256, few=True)
    for bucket in *map(buckets.decoding, (1, 16, 256)), *map(buckets.mixed, (64, 256)):
        rows = ExampleRow("decode", 1, 9), *[ExampleRow("prefill", 9)] * (not bucket.decode_only)
        step = Scenario(rows, bucket.tokens, bucket.rows)
        if bucket.decode_only and shape.window > 1 and "window" not in op.serves:
            continue
        assert branches(op, gpu, shape, step) <= checked, bucket
